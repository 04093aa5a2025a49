"""The dtype in which the gradients of weights are sent and added.

Under autocast a matmul leaves addends in bfloat16, and the cheapest plan would add those up before the cast to the
weight's float32. Each addition would then round, which on one device happens once.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial

import torch

from shardfn._dtensor_core.lowering.partition import Partitioned, without_dead_steps
from shardfn._dtensor_core.lowering.steps import Apply, Lowering, Nested, Reshard, Slot, Step


def _outline(shape: Sequence[int]) -> Hashable:
    """A gradient may be transposed or lack dims of size 1 when it is reduced."""
    return tuple(sorted(size for size in shape if size > 1))


def _weight_dtypes(program: Partitioned, is_stacked: bool) -> dict[Hashable, torch.dtype]:
    """By each weight's outline, or by that of one layer if it `is_stacked`."""
    read = {slot for step in program.steps if step.origin.phase == "forward" for slot in step.reads}
    weights = [slot.aval for slot in program.inputs if slot in read and slot.aval.dtype.is_floating_point]
    weights.sort(key=lambda aval: aval.dtype.itemsize)
    return {outline: aval.dtype for aval in weights if (outline := _outline(aval.shape[1 if is_stacked else 0 :]))}


def _activations(steps: Sequence[Step], inputs: set[Slot], read_later: Iterable[Slot] = ()) -> set[Slot]:
    """What a matmul goes on to read. A gradient gets that far only by way of its weight or of an optimiser's state."""
    found = set(read_later)
    for step in reversed(steps):
        updated = {_outline(slot.aval.shape) for slot in step.reads if slot in inputs}
        if step.flops or not found.isdisjoint(step.makes):
            found.update(slot for slot in step.reads if step.flops or _outline(slot.aval.shape) not in updated)
    return found


class _Casts(Lowering):
    def cast(self, source: Slot, target: Slot, step: Step) -> Slot:
        dtype = target.aval.dtype
        self.steps.append(Apply((source,), (target,), step.origin, "cast", lambda _: lambda block: block.to(dtype)))
        return target


def with_gradient_dtype(program: Partitioned, reduce_dtype: torch.dtype | None) -> Partitioned:
    """Gradients are reduced in `reduce_dtype`, or else in one at least as wide as their weight's."""
    weights = _weight_dtypes(program, is_stacked=False)
    in_bodies = _weight_dtypes(program, is_stacked=True) | weights
    steps = _with_recast_bodies(program.steps, in_bodies, reduce_dtype)
    return _recast(program._replace(steps=steps), weights, reduce_dtype, set(program.inputs), ())


def _with_recast_bodies(
    steps: Sequence[Step], weights: Mapping[Hashable, torch.dtype], reduce_dtype: torch.dtype | None
) -> list[Step]:
    def recast(carries: int, body: Partitioned) -> Partitioned:
        read = _activations(body.steps, set())
        read_next_trip = [new for old, new in zip(body.inputs[:carries], body.outputs) if new and old in read]
        body = body._replace(steps=_with_recast_bodies(body.steps, weights, reduce_dtype))
        return _recast(body, weights, reduce_dtype, set(), read_next_trip)

    return [s.with_bodies(partial(recast, s.region.carries)) if isinstance(s, Nested) else s for s in steps]


def _recast(
    program: Partitioned,
    weights: Mapping[Hashable, torch.dtype],
    reduce_dtype: torch.dtype | None,
    inputs: set[Slot],
    read_later: Iterable[Slot],
) -> Partitioned:
    def wanted(step: Step) -> torch.dtype | None:
        if not isinstance(step, Reshard) or not (step.move.reduced and step.communicates):
            return None
        own, weight = step.reads[0].aval.dtype, weights.get(_outline(step.reads[0].aval.shape))
        if weight is None or step.origin.phase != "backward" or not own.is_floating_point:
            return None
        dtype = reduce_dtype or max(own, weight, key=lambda dtype: dtype.itemsize)
        return None if dtype == own else dtype

    if not any(map(wanted, program.steps)):
        return program
    activations, lowering = _activations(program.steps, inputs, read_later), _Casts()
    recast: dict[Slot, Slot] = {}
    for step in program.steps:
        dtype = wanted(step)
        if dtype is None or not isinstance(step, Reshard) or step.makes[0] in activations:
            lowering.steps.append(step)
            continue
        (source,), (target,) = step.reads, step.makes
        like = Slot(source.layout, source.aval.dense()._replace(dtype=dtype))
        recast[target] = lowering.move(recast.get(source) or lowering.cast(source, like, step), step.move, step.origin)
        lowering.cast(recast[target], target, step)
    return program._replace(steps=without_dead_steps(lowering.steps, program.outputs))
