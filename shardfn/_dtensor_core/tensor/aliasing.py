"""Views and writes, for both drivers. See `Cell` for the scheme."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import dispatcher, schemas
from shardfn._dtensor_core.layout.aval import Aval
from shardfn._dtensor_core.layout.layout import without
from shardfn._dtensor_core.rules.ops.primitives import fitted, put_through, redescribe, strided
from shardfn._dtensor_core.rules.rule import Primitive, op_names
from shardfn._dtensor_core.tensor import proofs, stale_views
from shardfn._dtensor_core.tensor.cell import Cell, Link, Sharded, aval_of, root_of, wrap
from shardfn._dtensor_core.tensor.driver import Args, Driver, Kwargs
from shardfn._dtensor_core.tensor.eager import driver as eager
from shardfn._dtensor_core.tensor.surroundings import current_tracer
from shardfn.errors import ShardingError

aten: Any = torch.ops.aten


def current_driver() -> Driver:
    return current_tracer() or eager


def primitive(op: Primitive, *args: Any) -> Any:
    """Run one of the engine's own ops. The caller is below autograd."""
    return proofs.as_one_op(lambda: current_driver().by_rule(op, args, {}), op, args, {})


def alias_of(base: Tensor, cell: Cell) -> Tensor:
    """A tensor for `cell` that autograd accepts as a view of `base`, in or out of inference mode."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return wrap(cell)
    with torch.inference_mode(base.is_inference()):
        return wrap(cell)


def as_view(driver: Driver, result: Any, op: Any, args: Args, kwargs: Kwargs, number: int | None = None) -> Any:
    """Link `result`, which is that of the call, to the call's first argument."""
    if type(result) in (list, tuple):
        return [as_view(driver, item, op, args, kwargs, number) for number, item in enumerate(result)]
    base, cell = args[0], result._cell
    cell.attach(Link(driver, base._cell, op, args[1:], kwargs, number))
    return result if base.is_inference() == result.is_inference() else alias_of(base, cell)


def _primitive_view(op: Primitive, *args: Any) -> Any:
    return as_view(current_driver(), primitive(op, *args), op, args, {})


def _put_piece(base: Tensor, new: Tensor, link: Link, sizes: Any, dim: int) -> Tensor:
    assert link.number is not None
    start = sizes * link.number if isinstance(sizes, int) else sum(sizes[: link.number])
    return aten.slice_scatter(base, new, dim, start, start + new.shape[dim])


def _put_reshaped(base: Tensor, new: Tensor, link: Link, *args: Any) -> Tensor:
    return new.reshape(base.shape)


def _put_by_same_op(base: Tensor, new: Tensor, link: Link, *args: Any) -> Tensor:
    return link.op(new, *args)


_INVERSES: dict[str, Any] = {
    "t": _put_by_same_op,
    "transpose": _put_by_same_op,
    "_conj": _put_by_same_op,
    "_neg_view": _put_by_same_op,
    "split": _put_piece,
    "split_with_sizes": _put_piece,
    "permute": lambda base, new, link, dims: new.permute(sorted(range(len(dims)), key=lambda i: dims[i] % len(dims))),
    "slice": lambda base, new, link, *args: aten.slice_scatter(base, new, *args),
    "select": lambda base, new, link, *args: aten.select_scatter(base, new, *args),
    "view.dtype": lambda base, new, link, dtype: new.contiguous().view(base.dtype),
    "view_as_real": lambda base, new, link: torch.view_as_complex(new.contiguous()),
    "view_as_complex": lambda base, new, link: torch.view_as_real(new),
}
"""`put(base, new, link, *args)` is the base once `new` has been written into its view."""


def _inverse(link: Link) -> Callable[..., Tensor] | None:
    overload, family = (name.removeprefix("aten::") for name in op_names(link.op))
    reshapes = op_names(link.op)[1] in eager.RESHAPES
    return _INVERSES.get(overload) or _INVERSES.get(family, _put_reshaped if reshapes else None)


def _scattered(cell: Cell, source: Tensor) -> Tensor:
    """The root's value once `source` has been written into a view of it."""
    if cell.link is None:
        return source
    links = [link for _, link in cell.lineage()]
    # A view that repeats elements, such as `expand`, has no inverse: only the copy that was written must count.
    if (last := max((at for at, link in enumerate(links) if not _inverse(link)), default=None)) is not None:
        views = [link[2:] for link in links[last::-1]]
        source, links = primitive(put_through, wrap(links[last].parent), source, views), links[last + 1 :]
    for link in links:
        put = _inverse(link)
        assert put
        args = schemas.with_defaults(link.op, (None, *link.args), link.kwargs)[1:]
        source = put(wrap(link.parent), source, link, *args)
    return source


def write(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`."""
    driver = current_driver()
    if not isinstance(target, Sharded):
        target.copy_(driver.gather(source, "Writing into a plain tensor, which is the same on every device,"))
        return
    cell, aval, given = target._cell, aval_of(target), aval_of(source)
    if given.varying and (extra := without(given.varying, aval.varying)):
        names = tuple(axis.name for axis in extra)
        raise ShardingError(
            f"A value that varies over {names} is written into a tensor of shape {aval.shape} that does not. "
            f"Write `x = x + y` rather than `x += y`, or start from pvary(x, {names})."
        )
    if 0 in aval.stride and all(aval.shape) and any(n > 1 and not step for n, step in zip(aval.shape, aval.stride)):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    if not isinstance(source, Sharded):
        source = driver.lift(source.resolve_conj().resolve_neg(), cell.value.mesh)
    if (given.shape, given.dtype, given.varying) != (aval.shape, aval.dtype, aval.varying):
        if torch.broadcast_shapes(given.shape, aval.shape) != aval.shape:
            raise RuntimeError(f"output with shape {aval.shape} doesn't match the broadcast shape {given.shape}")
        source = primitive(fitted, target, source, aval.dense())
    if driver is eager and eager.is_writable(cell):
        eager.assign(cell, source)
        eager.was_written(cell)
    elif all(aval.shape) or cell.link is None:
        driver.assign(cell.top(), _scattered(cell, source))
        cell.top().writes += 1


def without_repeats(tensor: Tensor) -> Tensor:
    """One copy of each element that `expand` has repeated."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())):
        if size > 1 and not stride:
            tensor = aten.slice(tensor, dim, 0, 1)
    return tensor


_COMPUTED_VIEWS = (aten._conj.default, aten._neg_view.default)


def _storage_of(x: Sharded) -> Cell:
    """The highest cell whose elements are `x`'s own."""
    cell = x._cell
    while cell.link and cell.link.parent.value.aval.dtype == x.dtype and cell.link.op not in _COMPUTED_VIEWS:
        cell = cell.link.parent
    return cell


def _carved(base: Tensor, wanted: Aval) -> Tensor | None:
    """The view of a dense `base` that has `wanted`'s elements, by views that keep it split, if there are such."""
    stored = aval_of(base)
    if stored != stored.dense()._replace(offset=stored.offset) or wanted.may_overlap or not all(wanted.shape):
        return None
    # Each stride in use marks the start of a dim of the storage, of which the view takes a range.
    dims = [dim for dim in wanted.order if wanted.shape[dim] > 1]
    edges = [math.prod(stored.shape), *(wanted.stride[dim] for dim in dims), 1]
    if any(outer % inner for outer, inner in itertools.pairwise(edges)):
        return None
    sizes = [outer // inner for outer, inner in itertools.pairwise(edges)]
    starts = [(wanted.offset - stored.offset) // inner % size for inner, size in zip(edges[1:], sizes)]
    lengths = [*(wanted.shape[dim] for dim in dims), 1]
    if any(start + length > size for start, length, size in zip(starts, lengths, sizes)):
        return None
    view = base.permute(stored.order).view(sizes)
    for dim, (start, length, size) in enumerate(zip(starts, lengths, sizes)):
        view = view if length == size else aten.slice(view, dim, start, start + length)
    view = view.squeeze(-1).permute(sorted(range(len(dims)), key=dims.__getitem__))
    return _primitive_view(redescribe, view, wanted)


def as_strided(op: Any, args: Any, kwargs: Any) -> Tensor:
    """It addresses the root's storage, whatever view of that it is called on."""
    x, shape, stride, offset = schemas.with_defaults(op, args, kwargs)
    cell = _storage_of(x)
    base, stored = alias_of(x, cell), cell.value.aval
    where = tuple(shape), tuple(stride), x.storage_offset() if offset is None else offset
    if len(shape) != len(stride) or min((*shape, *stride, where[2])) < 0:
        raise RuntimeError(f"as_strided needs one stride for each size, and none of them negative; got {where}")
    wanted = Aval(*where, *stored[3:])
    if wanted == stored and cell is x._cell:
        return base
    if wanted.reach and not stored.offset <= wanted.offset <= stored.offset + stored.reach - wanted.reach:
        raise ShardingError(f"as_strided{where} reaches outside a sharded tensor of shape {stored.shape}.")
    view: Any = base.permute(list(range(base.ndim))) if wanted == stored else _carved(base, wanted)
    if view is None:
        view = _primitive_view(strided, base, *where)
    stale_views.taken_from[view._cell] = x._cell
    return view


def become(tensor: Sharded, other: Any) -> Sharded:
    """Make `tensor` an alias of `other`."""
    tensor._cell = other._cell
    dispatcher.adopt_metadata(tensor, other)
    return tensor


def become_view(tensor: Sharded, view: Any) -> Sharded:
    """Make `tensor` a view of what it was, as in-place changes of shape do."""
    if aval_of(view) != aval_of(tensor):
        stale_views.note_reshape(become(tensor, view))
    return tensor


def _grow(root: Cell, size: int) -> None:
    """Put a flat root of `size` elements above this one, so that every alias follows it, as in torch."""
    stored = root.value.aval
    flat = wrap(root).permute(stored.order).reshape(-1)
    larger = aten.constant_pad_nd(flat, [stored.offset, size - stored.offset - len(flat)])
    view: Any = as_strided(aten.as_strided.default, (larger, *stored[:3]), {})
    larger._cell.writes = root.writes + 1
    root.link, root.root = view._cell.link, larger._cell


def resize(x: Tensor, shape: Sequence[int], memory_format: torch.memory_format | None = None) -> Tensor:
    """`x.resize_(shape)`."""
    if not isinstance(x, Sharded):
        return aten.resize_(x, shape, memory_format=memory_format)
    if x.shape == tuple(shape) and memory_format is None:
        return x
    with dispatcher.plain_torch():
        wanted = Aval.of(torch.empty(shape, device="meta", memory_format=memory_format or torch.contiguous_format))
    cell, end = _storage_of(x), int(x.storage_offset()) + wanted.reach
    if end > cell.value.aval.offset + cell.value.aval.reach:
        if cell.link or cell.value.aval.reach != math.prod(cell.value.aval.shape):
            raise ShardingError(
                f"resize_({list(shape)}) would grow the storage of a sharded tensor through a view of shape "
                f"{tuple(x.shape)} that reads it in another way. Resize a clone instead."
            )
        _grow(cell, end)
    return become_view(x, as_strided(aten.as_strided.default, (x, wanted.shape, wanted.stride), {}))


def unshared(results: Any, operands: Any) -> Any:
    """Results that alias neither an operand nor each other, as those of an op that returns no view must not."""
    taken = {root_of(t) if isinstance(t, Sharded) else id(t) for t in operands}

    def own(tensor: Tensor) -> Tensor:
        root = root_of(tensor) if isinstance(tensor, Sharded) else id(tensor)
        if root in taken:
            return tensor.clone()
        taken.add(root)
        return tensor

    return [own(result) for result in results]
