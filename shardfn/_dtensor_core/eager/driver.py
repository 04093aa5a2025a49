"""Running one op: a cache look-up, then a small generated program."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfn._dtensor_core import compat, propagator, schemas
from shardfn._dtensor_core.aval import Aval
from shardfn._dtensor_core.backends import backend_of
from shardfn._dtensor_core.cell import Cell, Sharded, aval_of, current, hooks, wrap
from shardfn._dtensor_core.eager.value import (
    Kind,
    Value,
    kind_of,
    program,
    replicated,
    resharded,
    settled,
    unusable,
    value_of,
    whole,
)
from shardfn._dtensor_core.layout import Layout, in_mesh_order
from shardfn._dtensor_core.lower import Lowering, Origin, Slot
from shardfn._dtensor_core.propagator import Call, Hole, ShapesUnknown, extracted, filled, mapped, rules_version
from shardfn._dtensor_core.rule import USER_RULES, op_names
from shardfn._dtensor_core.rules.pointwise import rule_by_family, scales_sums
from shardfn._dtensor_core.strategy import greedy, in_place
from shardfn._dtensor_core.threefry import WORD
from shardfn.errors import ShardingError
from shardfn.mesh import Mesh

MAX_ENTRIES = 1 << 13


class _Entry(NamedTuple):
    run: Callable[..., Any] | None
    """`None` if no rule takes the call, or none can write in place."""
    kinds: Sequence[Kind | None] = ()
    call: Any = None
    settle: Sequence[int] = ()
    """Operands whose pending sums are to be done, and kept, before looking again."""
    single: bool = False


_entries: dict[Any, _Entry] = {}
_open_floats: dict[Any, bool] = {}


def _has_open_floats(op: Any) -> bool:
    """A pointwise op's plan is the same for all finite floats but zero, so a changing learning rate hits the cache."""
    is_open = _open_floats[op] = rule_by_family(op) is not None and not set(op_names(op)) & set(USER_RULES)
    return is_open


def _scan(items: Any, key: list[Any], blocks: list[Any], floats: list[float] | None) -> None:
    for item in items:
        kind = type(item)
        if kind is Sharded.public:
            cell = item._cell
            value = cell.value if cell.link is None else current(cell)
            if type(value) is not Value or not value.blocks:
                raise unusable(value)
            value = value.settled or value
            key.append(value.kind)
            blocks.append(value.blocks)
            if item.requires_grad and item.is_leaf:
                hooks.watch(item)
        elif kind is int:
            key.append(item)
        elif kind is list or kind is tuple:
            key.append((list, len(item)))
            _scan(item, key, blocks, floats)
        elif kind is float and floats is not None:
            key.append((float, scales_sums(item)))
            floats.append(item)
        elif isinstance(item, Tensor):
            key.append(Aval.of(item))
            blocks.append([item])
            if item.requires_grad:
                hooks.watch(item)
        else:
            key.append(propagator.exact(item))


def mesh_of(tensors: Sequence[Tensor], op: Any) -> Mesh:
    first, *others = dict.fromkeys(t._cell.value.mesh for t in tensors if isinstance(t, Sharded))
    if others:
        raise ShardingError(f"{op}: its operands are on two meshes, {first} and {others[0]}. Move one with device_put.")
    return first


def _values(tensors: Sequence[Tensor], op: Any) -> list[Value]:
    mesh = mesh_of(tensors, op)
    values = [value_of(t) if isinstance(t, Sharded) else replicated(t, mesh) for t in tensors]
    return [value.settled or value for value in values]


def _plan(op: Any, args: Any, kwargs: Any, direct: bool, open_floats: bool) -> _Entry:
    template, tensors = extracted((args, kwargs))
    values = _values(tensors, op)
    if propagator.rule_for(op) is None:
        return _Entry(None)
    try:
        call: Call = propagator.describe(op, *template, [value.aval for value in values])
    except ShapesUnknown:
        return _Entry(None)
    layouts = [value.layout for value in values]
    strategy = (in_place if direct else greedy)(call, layouts) if call.has_rule else None
    if strategy is None or (direct and any(call.results[i] != call.operands[w] for i, w in enumerate(call.writes))):
        return _Entry(None)
    wanted = list(zip(layouts, strategy.operands))
    if settle := [i for i, (have, want) in enumerate(wanted) if have.partial and want is have.pending(())]:
        return _Entry(None, settle=settle)
    lowering, mesh = Lowering(), values[0].mesh
    inputs = [Slot(value.layout, value.aval) for value in values]
    operands = [layout and lowering.reshard(slot, layout, Origin()) for slot, layout in zip(inputs, strategy.operands)]
    results = lowering.compute(strategy, operands, Origin(), in_place=direct)
    run = program(mesh, lowering.steps, inputs, results, open_floats=open_floats)
    kinds = [slot and kind_of(mesh, slot.aval, slot.layout) for slot in results]
    return _Entry(run, kinds, call, single=call.returned == Hole(0) and not call.writes and kinds[0] is not None)


def by_rule(op: Any, args: Any, kwargs: Any, direct: bool = False) -> Any:
    """The op's results, or `NotImplemented`. One that writes gives `(new values, what it returns)`.

    With `direct` it writes into the operands' own blocks, if it can without moving them.
    """
    is_open = _open_floats.get(op)
    floats: list[float] | None = [] if is_open or (is_open is None and _has_open_floats(op)) else None
    key, blocks = [op, direct, rules_version[0], torch.get_default_dtype()], []  # type: ignore[var-annotated]
    _scan(args, key, blocks, floats)
    if kwargs:
        key += kwargs
        _scan(kwargs.values(), key, blocks, floats)
    entry = _entries.get(frozen := tuple(key))
    if entry is None:
        if floats and extracted(schemas.with_defaults(op, args, kwargs)[len(args) :], float)[1]:
            _open_floats[op] = False  # a default that is a float would shift the others' places
            return by_rule(op, args, kwargs, direct)
        if len(_entries) >= MAX_ENTRIES:
            del _entries[next(iter(_entries))]
        entry = _entries[frozen] = _plan(op, args, kwargs, direct, bool(floats))
    run, kinds, call, settle, single = entry
    if single:
        return wrap(Cell(Value(kinds[0], run(blocks, floats)[0])))  # type: ignore[arg-type,misc]
    if settle:
        tensors = extracted((args, kwargs))[1]
        for index in settle:
            settled(value_of(tensors[index]))
        return by_rule(op, args, kwargs, direct)
    if run is None:
        return NotImplemented
    made = list(zip(kinds, run(blocks, floats)))
    unneeded = len(call.writes) if direct else 0
    results = [None] * unneeded + [kind and wrap(Cell(Value(kind, held))) for kind, held in made[unneeded:]]
    returned = filled(call.returned, results)
    return (results[: len(call.writes)], returned) if call.writes else returned


def _with_own_strides(block: Tensor, aval: Aval, copy: bool) -> Tensor:
    """Some kernels' results take their strides from the operands', and some kernels insist on them."""
    dense = aval.dense()
    if copy or (block.stride() != aval.stride == dense.stride):
        return dense.empty(aval.device).copy_(block)
    return block


def run_whole(op: Any, args: Any, kwargs: Any) -> Any:
    """Gather the operands and run the op as on one device. Returns what `by_rule` would."""
    template, tensors = extracted((args, kwargs))
    values = [resharded(value, value.layout.gathered()) for value in _values(tensors, op)]
    named = schemas.by_name(op, *template)
    writes = [hole.index for name in schemas.written(op) for hole in extracted(named[name], Hole)[1]]
    mesh, varying = values[0].mesh, in_mesh_order(*(value.aval.varying for value in values))
    backend, outcomes = backend_of(mesh), []
    for point in backend.points(varying):
        held = [value.blocks[backend.index(value.aval.varying, point)] for value in values]
        held = [_with_own_strides(block, value.aval, i in writes) for i, (block, value) in enumerate(zip(held, values))]
        with compat.lazy_bits_honoured():
            local_args, local_kwargs = filled(template, held)
            returned = op(*local_args, **local_kwargs)
            returned = tuple(returned) if isinstance(returned, tuple) else returned
            outcome = ([held[index] for index in writes], returned) if writes else returned
            outcomes.append(extracted(mapped(lambda t: t.resolve_conj().resolve_neg(), outcome, Tensor)))
    if varying and (torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags):
        is_lookup = op_names(op)[1] == "aten::index" and all(t.dtype != torch.bool for t in tensors[1:])
        if not is_lookup:
            whole(
                next(value for value in values if value.aval.varying), f"{op}, whose result's shape depends on values,"
            )

    def collect(*held: Tensor) -> Tensor:
        if held[0].layout != torch.strided:
            return held[0]
        return wrap(
            Cell(Value(kind_of(mesh, Aval.of(held[0], varying), Layout.whole(held[0].shape, varying)), list(held)))
        )

    return filled(outcomes[0][0], list(map(collect, *(results for _, results in outcomes))))


def is_split(tensor: Tensor) -> bool:
    if not isinstance(tensor, Sharded):
        return False
    return any(axis.size > 1 for axis in value_of(tensor).layout.split)


def own_blocks(root: Cell) -> Value:
    """The root's value, made safe to write into."""
    value = root.value.settled or root.value
    if root.shared:
        value, root.shared = resharded(value, value.layout, copy=True), False
    root.value = value
    return value


def assign(root: Cell, source: Tensor) -> None:
    """Overwrite a root, which keeps its layout, with a tensor of its shape, dtype and varying axes."""
    target = own_blocks(root)
    new = _values([wrap(root), source], "copy_")[1]
    layout = target.layout.pending(set(target.layout.partial) & set(new.layout.partial))
    if layout is target.layout:
        for block, update in zip(target.blocks, resharded(new, layout).blocks):
            block.copy_(update)
    else:  # a pending sum that is overwritten is pending no more
        root.value = Value(kind_of(target.mesh, target.aval, layout), resharded(new, layout, copy=True).blocks)


def draw_key(generator: torch.Generator | None) -> Tensor:
    with compat.plain_torch():
        return torch.randint(WORD + 1, (2,), generator=generator, device=generator.device if generator else "cpu").cpu()


def key(generator: torch.Generator | None, mesh: Mesh) -> Tensor:
    """A random op's key. Ranks may have been seeded apart, so all use rank 0's."""
    return lift(backend_of(mesh).first_ranks(draw_key(generator)), mesh)


def gather(tensor: Tensor, what: str) -> Tensor:
    """A plain tensor to read from."""
    if not isinstance(tensor, Sharded):
        return tensor
    return _with_own_strides(whole(value_of(tensor), what), aval_of(tensor), copy=False)


def lift(tensor: Tensor, mesh: Mesh) -> Sharded:
    """A plain tensor as a replicated one that shares its memory."""
    return wrap(Cell(replicated(tensor, mesh)))
