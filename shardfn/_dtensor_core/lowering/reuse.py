"""A step writes its result into an operand that is never read again, and so allocates nothing.

That serves pointwise ops, and ops that change a part of a tensor: a write into a large cache then copies none of it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, TypeGuard

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.host import dispatcher, operators
from shardfn._dtensor_core.layout.layout import Axes, Layout
from shardfn._dtensor_core.lowering.partition import storages
from shardfn._dtensor_core.lowering.steps import Apply, Compute, Copy, Pause, Slot, Step, Wait, is_dense, out_variant
from shardfn._dtensor_core.rules.call import Call, filled
from shardfn._dtensor_core.rules.ops.reductions import square_sum

aten: Any = torch.ops.aten

_IN_PLACE: dict[Any, Callable[..., Tensor]] = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.slice_scatter.default: lambda x, source, *where: aten.slice(x, *where).copy_(source),
    aten.select_scatter.default: lambda x, source, *where: aten.select(x, *where).copy_(source),
}


@attrs.define(eq=False)
class Overwrite(Apply):
    """Its result is the memory of its first input."""

    aliases: bool = attrs.field(init=False, default=True)


def _changes_a_part(step: Step) -> bool:
    if isinstance(step, Copy):
        return bool(step.ins)
    if (
        not isinstance(step, Compute)
        or step.stage
        or step.strategy.uses_local
        or step.strategy.call.op not in _IN_PLACE
    ):
        return False
    return all(step.ins) and step.ins[0] not in step.ins[1:] and not step.makes[0].layout.partial


def _overwriting(step: Step) -> Step:
    if not isinstance(step, Compute):
        return Overwrite(step.ins, step.outs, step.origin, "reuse", lambda _: lambda block: block)
    call = step.strategy.call
    kernel = operators.kernel(_IN_PLACE[call.op])

    def write(*blocks: Tensor) -> Tensor:
        if blocks[0].numel():
            kernel(*filled(call.args, blocks), **call.kwargs)
        return blocks[0]

    return Overwrite(step.ins, step.outs, step.origin, f"{call.op} in place", lambda _: write)


@lru_cache(maxsize=1 << 10)
def _takes_out(call: Call) -> bool:
    op = call.op
    return isinstance(op, dispatcher.OpOverload) and torch.Tag.pointwise in op.tags and out_variant(op) is not None


def _can_write(step: Step) -> TypeGuard[Compute]:
    if not isinstance(step, Compute) or not _takes_out(step.strategy.call):
        return False
    return not (step.stage or step.strategy.uses_local or len(step.outs) != 1 or step.aliases)


def reuse_memory(
    steps: Sequence[Step],
    outputs: Sequence[Slot | None],
    donated: Collection[Slot],
    updates: Mapping[Slot, Slot] = MappingProxyType({}),
) -> list[Step]:
    """Scheduled steps that write in place wherever that is safe. Of the inputs, only the `donated` are written.

    So is an input that `updates` maps to its new value, if its memory then holds nothing else along the way.
    """
    while True:
        reused = _reused(steps, outputs, {*donated, *updates})
        owners = storages(reused) if updates else {}
        kept = {old: new for old, new in updates.items() if owners.get(new) is old}
        if len(kept) == len(updates):
            return reused
        updates = kept


@lru_cache(maxsize=1 << 10)
def _spread(layout: Layout) -> Axes:
    """The axes along which there are several blocks."""
    return tuple(axis for axis in layout.axes if axis.size > 1)


def _reused(steps: Sequence[Step], outputs: Sequence[Slot | None], donated: Collection[Slot]) -> list[Step]:
    for at, step in enumerate(steps):
        if isinstance(step, Pause):  # what the backward pass reads must last, since that pass may run twice
            kept = [*step.ins, *outputs, *(slot for later in steps[at + 1 :] for slot in later.reads)]
            return [*_reused(steps[:at], kept, donated), step, *_reused(steps[at + 1 :], outputs, ())]
    owners = storages(steps)
    last: dict[Slot, Step | None] = {}
    writable, whole = set(donated), set(donated)
    for step in steps:
        reads = step.start.reads if isinstance(step, Wait) else step.reads
        for slot in reads:
            last[owners.get(slot, slot)] = step
        if not step.aliases:
            # A rule's own `local` function may return a view of what it was given.
            if isinstance(step, Compute) and step.strategy.uses_local and step.strategy.call.op is not square_sum:
                writable -= {owners.get(slot, slot) for slot in reads}
            else:
                writable.update(step.makes)
                whole.update(step.makes)
        elif step.written:
            whole.update(step.makes)
        elif (source := step.ins[0]) in whole and source:  # a view with every element once, on the same devices
            for slot in step.makes:
                if (
                    slot.bytes == source.bytes
                    and _spread(slot.layout) == _spread(source.layout)
                    and is_dense(slot.aval)
                ):
                    whole.add(slot)
    last.update({owners.get(slot, slot): None for slot in outputs if slot})

    def spare(step: Step) -> int | None:
        (out,) = step.makes
        for index, slot in enumerate(step.ins):
            if not slot or last[owner := owners.get(slot, slot)] is not step:
                continue
            fits = slot in whole and owner in writable and (slot.layout, slot.aval) == (out.layout, out.aval)
            if fits and not [other for other in step.reads if other is not slot and owners.get(other, other) is owner]:
                return index
        return None

    def reusing(step: Step) -> Step:
        if _can_write(step):
            into = spare(step)
            return step if into is None else Compute(step.ins, step.outs, step.origin, step.strategy, None, into)
        return _overwriting(step) if _changes_a_part(step) and spare(step) == 0 else step

    return [step if step.is_view else reusing(step) for step in steps]
