"""The eager `Driver`. Running one op is a cache look-up, then a small generated program."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfn._dtensor_core.guards.events import unwatched
from shardfn._dtensor_core.host import caches, dispatcher, gpus, schemas
from shardfn._dtensor_core.host.origin import Origin
from shardfn._dtensor_core.layout.aval import Aval
from shardfn._dtensor_core.layout.layout import Layout, devices_in, in_mesh_order
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.lowering.calls import Lowering
from shardfn._dtensor_core.lowering.steps import Slot, collectives_in
from shardfn._dtensor_core.rules import propagator
from shardfn._dtensor_core.rules.call import Hole, exact, extracted, filled, mapped
from shardfn._dtensor_core.rules.ops.pointwise import rule_by_family, scales_sums
from shardfn._dtensor_core.rules.propagator import ShapesUnknown
from shardfn._dtensor_core.rules.rule import USER_RULES, op_names
from shardfn._dtensor_core.rules.scalars import is_fused_optimizer
from shardfn._dtensor_core.rules.strategy import greedy, in_place
from shardfn._dtensor_core.rules.threefry import WORD
from shardfn._dtensor_core.runtime.backends import backend_of, comparison
from shardfn._dtensor_core.runtime.ranks import agreement, provenance
from shardfn._dtensor_core.runtime.ranks.peers import strict
from shardfn._dtensor_core.tensor import rank_checks
from shardfn._dtensor_core.tensor.cell import Cell, Sharded, aval_of, current, root_of, wrap
from shardfn._dtensor_core.tensor.eager.value import (
    TwoMeshes,
    Value,
    entering,
    for_all_ranks,
    kind_of,
    program,
    replicated,
    resharded,
    settled,
    unusable,
    value_of,
    whole,
)

_NO_TENSORS = frozenset((int, float, bool, list, tuple, type(None)))
MAX_ENTRIES = 1 << 12
DATA_DEPENDENT = frozenset((torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output))
_DRAW = comparison.Subject.of("a random op", {"the collective": "the broadcast of a random key"})


class EagerPlan(NamedTuple):
    op: Any
    """Held so that its `id`, which is in the key, is not given to another."""
    run: Callable[..., Any] | None = None
    """`None` if no rule takes the call, or none can write in place."""
    kinds: Sequence[Any] = ()
    call: Any = None
    settle: Sequence[int] = ()
    """Operands whose pending sums are to be done, and kept, before looking again."""
    single: bool = False
    stays: bool = False
    """Whether each device computes its block of each result from its own block of the first operand."""
    blockwise: bool = False
    """Whether the program is just the op itself on each block, with any other operand the same on all devices."""
    derive: rank_checks.Derivation | None = None
    """`None` unless there are other ranks to compare with."""
    digest: int | None = None
    """That of `derive`, if the op has no number and no plain operand, so that there is nothing to read or to note."""
    communicates: bool = False


_entries: dict[Any, EagerPlan] = {}
_open_floats: dict[int, bool] = {}
"""By an op's `id`: whether its floats stay out of the key. `_entries` holds the op."""
caches.on_clear(_entries.clear)
caches.on_clear(_open_floats.clear)


def _has_open_floats(op: Any) -> bool:
    """A pointwise op's plan is the same for all finite floats but zero, so a changing learning rate hits the cache."""
    if (rule_by_family(op) is None and not is_fused_optimizer(op)) or set(op_names(op)) & set(USER_RULES):
        return False
    # A default that is a float would shift the places of those that are given.
    return not extracted(schemas.with_defaults(op, (), {}), float)[1]


def _scan(items: Any, key: list[Any], blocks: list[Any], sources: list[Any], floats: list[float] | None) -> None:
    for item in items:
        kind = type(item)
        if kind is Sharded.public or (kind not in _NO_TENSORS and isinstance(item, Sharded)):
            cell = item._cell
            value = cell.value if cell.link is None else current(cell)
            if type(value) is not Value or not value.blocks:
                raise unusable(value)
            value = value.settled or value
            key.append(value.kind)
            blocks.append(value.blocks)
            sources.append(value.provenance)
        elif kind is int:
            key.append(item)
        elif kind is list or kind is tuple:
            key.append((list, len(item)))
            _scan(item, key, blocks, sources, floats)
        elif item is None or kind is bool:
            key.append((kind, item))
        elif kind is float and floats is not None:
            key.append(float if scales_sums(item) else exact(item))
            floats.append(item)
        elif isinstance(item, Tensor):
            key.append((item.shape, item.stride(), item.storage_offset(), item.dtype, item.device, item.layout))
            blocks.append([item])
            sources.append(item)
        else:
            key.append(exact(item))


def mesh_of(tensors: Sequence[Tensor], op: Any) -> Mesh:
    first, *others = dict.fromkeys(t._cell.value.mesh for t in tensors if isinstance(t, Sharded))
    if others:
        raise TwoMeshes(f"{op}: its operands are on two meshes, {first} and {others[0]}. Move one with device_put.")
    return first


def _values(tensors: Sequence[Tensor], op: Any) -> list[Value]:
    mesh = mesh_of(tensors, op)
    values = [value_of(t) if isinstance(t, Sharded) else replicated(t, mesh) for t in tensors]
    return [value.settled or value for value in values]


def _plan(op: Any, args: Any, kwargs: Any, direct: bool, open_floats: bool) -> EagerPlan:
    (holed, holed_kwargs), tensors = extracted((args, kwargs))
    values = _values(tensors, op)
    if propagator.rule_for(op) is None or any(tensor.layout != torch.strided for tensor in tensors):
        return EagerPlan(op)
    try:
        call = propagator.describe(op, holed, holed_kwargs, [value.aval for value in values])
    except ShapesUnknown:
        return EagerPlan(op)
    layouts = [value.layout for value in values]
    if not call.has_rule:
        return EagerPlan(op)
    strategy = in_place(call, layouts) if direct else greedy(call, layouts, values[0].mesh.hardware)
    if strategy is None or (direct and any(call.results[i] != call.operands[w] for i, w in enumerate(call.writes))):
        return EagerPlan(op)
    wanted = list(zip(layouts, strategy.operands))
    if settle := [i for i, (have, want) in enumerate(wanted) if have.partial and want is have.pending(())]:
        return EagerPlan(op, settle=settle)
    lowering, mesh = Lowering(), values[0].mesh
    inputs = [Slot(value.layout, value.aval) for value in values]
    operands = [lowering.reshard(slot, to, Origin()) if to else None for slot, to in zip(inputs, strategy.operands)]
    results = lowering.compute(strategy, operands, Origin(), in_place=direct)
    run = program(mesh, lowering.steps, inputs, results, open_floats=open_floats)
    kinds = [slot and kind_of(mesh, slot.aval, slot.layout) for slot in results]
    single = call.returned == Hole(0) and not call.writes and kinds[0] is not None
    stays = len(lowering.steps) == 1 and all(
        kind and kind.layout.axes == layouts[0].axes and not kind.layout.partial for kind in kinds
    )
    blockwise = stays and not strategy.uses_local and all(layout.axes in ((), layouts[0].axes) for layout in layouts)
    blockwise &= not mesh.is_outside
    derive = digest = None
    if agreement.peers_on(mesh):
        unread = [at for at, tensor in enumerate(tensors) if not operands[at] and not isinstance(tensor, Sharded)]
        derive = rank_checks.Derivation.of(op, holed, holed_kwargs, unread, open_floats)
        is_simple = not (derive.numbers or derive.unread) and all(isinstance(tensor, Sharded) for tensor in tensors)
        digest = derive.digest if is_simple else None
    communicates = bool(collectives_in(lowering.steps))
    return EagerPlan(op, run, kinds, call, (), single, stays, blockwise, derive, digest, communicates)


def look_up(
    op: Any, args: Any, kwargs: Any, direct: bool
) -> tuple[EagerPlan, list[Any], list[Any], list[float] | None]:
    """The plan for a call, the blocks to run it on, the operands as `EagerPlan.derive` takes them, and the floats."""
    name = id(op)
    is_open = _open_floats.get(name)
    if is_open is None:
        is_open = _has_open_floats(op)
    floats: list[float] | None = [] if is_open else None
    key = [name, direct, torch.get_default_dtype()]
    blocks: list[Any] = []
    sources: list[Any] = []
    _scan(args, key, blocks, sources, floats)
    if kwargs:
        key += kwargs
        _scan(kwargs.values(), key, blocks, sources, floats)
    entry = _entries.get(frozen := tuple(key))
    if entry is None:
        with unwatched():  # under `remat`, what torch runs to find the shapes is no part of the user's function
            entry = _plan(op, args, kwargs, direct, is_open)
        if floats and entry.call and entry.call.factors.rule.local:  # which may have closed over the floats
            _open_floats[name] = False
            return look_up(op, args, kwargs, direct)
        if len(_entries) >= MAX_ENTRIES:
            for old in list(_entries)[: MAX_ENTRIES // 4]:
                _entries.pop(old, None)
            _open_floats.clear()
        _entries[frozen], _open_floats[name] = entry, is_open
    return entry, blocks, sources, floats


def _settle(cell: Cell) -> Value:
    """Do a pending sum, and keep it. A view that is no smaller than its parent has it done there, for all views."""
    value, link = current(cell), cell.link
    if link and value.settled is None and link.parent.value.layout.partial == value.layout.partial:
        parent = link.parent.value
        if parent.settled or math.prod(parent.aval.shape) <= math.prod(value.aval.shape):
            _settle(link.parent)
            if (again := link.replay()).layout is value.layout.pending(()):
                value.settled = again
    return settled(value)


def by_rule(op: Any, args: Any, kwargs: Any, direct: bool = False) -> Any:
    """The op's results, or `NotImplemented`. One that writes gives `(new values, what it returns)`.

    With `direct` it writes into the operands' own blocks, if it can without moving them.
    """
    if strict.blocks:
        rank_checks.check_operands(op, extracted((args, kwargs))[1], schemas.scalars(op, args, kwargs))
    planned, blocks, sources, floats = look_up(op, args, kwargs, direct)
    _, run, kinds, call, settle, single, _, _, derive, digest, communicates = planned
    if run is None:
        if not settle:
            return NotImplemented
        tensors = extracted((args, kwargs))[1]
        for index in settle:
            _settle(tensors[index]._cell)
        return by_rule(op, args, kwargs, direct)
    if digest is not None and not floats:
        source = provenance.combined(digest, *sources)
    else:
        source = derive(sources, floats) if derive else 0
    held = run(blocks, floats, source) if communicates else run(blocks, floats)
    if single:
        return wrap(Cell(Value(kinds[0], held[0], source)))
    written = len(call.writes)
    if direct and derive:
        tensors = args if call.writes == (0,) and isinstance(args[0], Sharded) else extracted((args, kwargs))[1]
        for index in call.writes:
            tensors[index]._cell.value.provenance = provenance.of_result(source, index) if index else source
    if direct and written == len(held):
        return (), None
    results = [
        wrap(Cell(Value(kind, made, provenance.of_result(source, index))))
        if kind and not (direct and index < written)
        else None
        for index, (kind, made) in enumerate(zip(kinds, held))
    ]
    returned = filled(call.returned, results)
    return (results[:written], returned) if written else returned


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
    if varying and not DATA_DEPENDENT.isdisjoint(op.tags):
        deciding = [value for value in values if value.aval.varying]
        if op_names(op)[1] == "aten::index":  # of which only masks decide the shape
            deciding = [value for value in values[1:] if value.aval.varying and value.aval.dtype == torch.bool]
        for value in deciding:
            whole(value, f"{op}, whose result's shape depends on values,")
    source = 0
    if agreement.peers_on(mesh):
        sources = [value.provenance if isinstance(t, Sharded) else t for t, value in zip(tensors, values)]
        source = rank_checks.Derivation.of(op, *template)(sources)
    if mesh.has_outsiders:  # they can learn the results' shapes only by running the op
        for at, value in enumerate(values):
            if isinstance(tensors[at], Sharded):
                copy = for_all_ranks(value)
                values[at] = Value(value.kind, [copy]) if mesh.is_outside else value
    backend, outcomes = backend_of(mesh), []
    for point in backend.points(varying):
        gpu = backend.gpu_at(point)
        held = [gpus.as_operand(gpu, value.blocks[backend.index(value.aval.varying, point)]) for value in values]
        with dispatcher.lazy_bits_honoured(), gpus.acting_on(gpu):
            held = [_with_own_strides(block, values[at].aval, at in writes) for at, block in enumerate(held)]
            local_args, local_kwargs = gpus.all_here(*filled(template, held))
            returned = op(*local_args, **local_kwargs)
            returned = tuple(returned) if isinstance(returned, tuple) else returned
            outcome = ([held[index] for index in writes], returned) if writes else returned
            outcomes.append(extracted(mapped(lambda t: t.resolve_conj().resolve_neg(), outcome, Tensor)))

    def collect(index: int, *held: Tensor) -> Tensor:
        if held[0].layout != torch.strided:
            return held[0].to(backend.named(held[0].device))
        aval = Aval.of(held[0], varying)
        kind = kind_of(mesh, aval._replace(device=backend.named(aval.device)), Layout.whole(held[0].shape, varying))
        return wrap(Cell(Value(kind, list(held), provenance.of_result(source, index))))

    return filled(outcomes[0][0], list(map(collect, itertools.count(), *(results for _, results in outcomes))))


def is_split(tensor: Tensor) -> bool:
    if not isinstance(tensor, Sharded):
        return False
    return any(axis.size > 1 for axis in value_of(tensor).layout.split)


def own_blocks(root: Cell) -> Value:
    """The root's value, made safe to write into."""
    value = root.value.settled or root.value
    if not value.blocks:
        raise unusable(value)
    if root.shared:
        value, root.shared = resharded(value, value.layout, copy=True), False
    if value is not root.value:
        root.value = value
        root.writes += 1  # its views still look at the old blocks
    return value


RESHAPES = {"shardfn::redescribe"} | {
    f"aten::{name}" for name in ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
}
_LOCAL_VIEWS = RESHAPES | {
    f"aten::{name}" for name in ("t", "transpose", "permute", "slice", "select", "split", "split_with_sizes")
}


def is_writable(cell: Cell) -> bool:
    """Whether a write can go straight into the cell's blocks: it is a root, or its blocks lie in the root's.

    The answer decides which collectives follow, so it comes from layouts alone and is the same on every rank.
    """
    root = own_blocks(cell.top())
    for view, link in reversed(list(cell.lineage())):
        family = op_names(link.op)[1]
        if root.layout.partial or view.value.aval.dtype != root.aval.dtype or family not in _LOCAL_VIEWS:
            return False
        if not look_up(link.op, (wrap(link.parent), *link.args), link.kwargs, False)[0].stays:
            return False
        current(view)
    return True


def was_written(cell: Cell) -> None:
    """Finish a write into the blocks of a cell that `is_writable`."""
    for view, link in cell.lineage():
        if op_names(link.op)[1] in RESHAPES and not view.value.mesh.is_outside:
            for block, parent in zip(view.value.blocks, link.parent.value.blocks):
                if block.data_ptr() != parent.data_ptr():  # the parent block's strides forced a copy
                    parent.copy_(block.reshape(parent.shape))
    root = cell.top()
    if root is not cell and (source := cell.value.provenance):
        root.value.provenance = provenance.combined(root.value.provenance, source)
    root.writes += 1


def assign(cell: Cell, source: Tensor) -> None:
    """Overwrite a cell that `is_writable` with a tensor of its shape, dtype and varying axes. It keeps its layout."""
    target = own_blocks(cell) if cell.link is None else cell.value
    new = _values([wrap(cell), source], "copy_")[1]
    layout = target.layout.pending(set(target.layout.partial) & set(new.layout.partial))
    if layout is not target.layout:  # a pending sum that is overwritten is pending no more
        held = resharded(new, layout, copy=True).blocks
        cell.value = Value(kind_of(target.mesh, target.aval, layout), held, new.provenance)
        return
    overlaps = isinstance(source, Sharded) and root_of(source) is cell.top()
    updates = resharded(new, layout, copy=overlaps).blocks
    target.provenance = new.provenance
    if not target.mesh.is_outside:
        for block, update in zip(target.blocks, updates):
            block.copy_(update)


def draw_key(generator: torch.Generator | None, shape: Sequence[int] = (2,)) -> Tensor:
    """A table of keys holds those that as many draws of one would give."""
    with dispatcher.plain_torch():
        return torch.randint(
            WORD + 1, shape, generator=generator, device=generator.device if generator else "cpu"
        ).cpu()


def as_first_rank_drew(drawn: Tensor, mesh: Mesh) -> Tensor:
    """Ranks may have been seeded apart, so all use what the mesh's first one has from its generator."""
    if comparer := comparison.comparer_of(mesh):
        comparer.compare(_DRAW, 0, may_lag=True)
    return backend_of(mesh).first_ranks(drawn)


def key(generator: torch.Generator | None, mesh: Mesh) -> Tensor:
    """A random op's key."""
    shared = as_first_rank_drew(draw_key(generator), mesh)
    return wrap(Cell(replicated(shared, mesh, agreement.new_provenance(mesh))))


def gather(tensor: Tensor, what: str) -> Tensor:
    """A plain tensor to read from."""
    if not isinstance(tensor, Sharded):
        return tensor
    if (value := value_of(tensor)).layout.partial and not value.settled:
        _settle(tensor._cell)
        if devices_in(value.layout.partial) > 1:
            comparison.flush(value.mesh)
    return _with_own_strides(whole(value_of(tensor), what), aval_of(tensor), copy=False)


def lift(tensor: Tensor, mesh: Mesh) -> Sharded:
    """A plain tensor as a replicated one that shares its memory."""
    return wrap(Cell(replicated(tensor, mesh, entering(tensor, mesh))))
