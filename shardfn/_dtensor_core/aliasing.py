"""Views and writes, for both drivers. See `Cell` for the scheme."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core import compat, schemas
from shardfn._dtensor_core.cell import Cell, Link, Sharded, aval_of, hooks, root_of, state, wrap
from shardfn._dtensor_core.eager import driver as eager
from shardfn._dtensor_core.layout import without
from shardfn._dtensor_core.rule import op_names
from shardfn._dtensor_core.rules.primitives import restride, strided
from shardfn.errors import ShardingError

aten: Any = torch.ops.aten


def driver() -> Any:
    return state.trace or eager


def alias_of(base: Tensor, cell: Cell) -> Tensor:
    """A tensor for `cell` that autograd accepts as a view of `base`, in or out of inference mode."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return wrap(cell)
    with torch.inference_mode(base.is_inference()):
        return wrap(cell)


def as_view(result: Any, op: Any, base: Sharded, args: Any, kwargs: Any, number: int | None = None) -> Any:
    if isinstance(result, list | tuple):
        return [as_view(item, op, base, args, kwargs, number) for number, item in enumerate(result)]
    cell = result._cell = Cell(result._cell.value, Link(base._cell, op, tuple(args), kwargs, number))
    return result if base.is_inference() == result.is_inference() else alias_of(base, cell)


def _put_piece(base: Tensor, new: Tensor, link: Link, sizes: Any, dim: int) -> Tensor:
    assert link.number is not None
    start = sizes * link.number if isinstance(sizes, int) else sum(sizes[: link.number])
    return aten.slice_scatter(base, new, dim, start, start + new.shape[dim])


def _put_by_index(base: Tensor, new: Tensor, link: Link, *args: Any) -> Tensor:
    """Any view: apply it to the base's flat indices to see where each element belongs."""
    flat = aten.arange(base.numel(), device=base.device).view(base.shape)
    if not isinstance(flat, Sharded):
        flat = driver().lift(flat, link.parent.value.mesh)
    flat = hooks.dispatch(restride, (flat, aval_of(base)._replace(dtype=torch.int64, varying=())), {})
    places = hooks.dispatch(link.op, (flat, *link.args), link.kwargs)
    return aten.index_put(base.reshape(-1), [places.reshape(-1)], new.reshape(-1)).view(base.shape)


def _put_reshaped(base: Tensor, new: Tensor, link: Link, *args: Any) -> Tensor:
    return new.reshape(base.shape)


def _put_by_same_op(base: Tensor, new: Tensor, link: Link, *args: Any) -> Tensor:
    return link.op(new, *args)


_INVERSES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("view", "_reshape_alias", "squeeze", "unsqueeze"), _put_reshaped),
    **dict.fromkeys(("t", "transpose", "_conj", "_neg_view"), _put_by_same_op),
    **dict.fromkeys(("split", "split_with_sizes"), _put_piece),
    "permute": lambda base, new, link, dims: new.permute(sorted(range(len(dims)), key=lambda i: dims[i] % len(dims))),
    "slice": lambda base, new, link, *args: aten.slice_scatter(base, new, *args),
    "select": lambda base, new, link, *args: aten.select_scatter(base, new, *args),
    "view.dtype": lambda base, new, link, dtype: new.contiguous().view(base.dtype),
    "view_as_real": lambda base, new, link: torch.view_as_complex(new.contiguous()),
    "view_as_complex": lambda base, new, link: torch.view_as_real(new),
}


def write(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`."""
    if not isinstance(target, Sharded):
        target.copy_(driver().gather(source, "Writing into a plain tensor, which is the same on every device,"))
        return
    cell, aval, given = target._cell, aval_of(target), aval_of(source)
    if extra := without(given.varying, aval.varying):
        names = tuple(axis.name for axis in extra)
        raise ShardingError(
            f"A value that varies over {names} is written into a tensor of shape {aval.shape} that does not. "
            f"Write `x = x + y` rather than `x += y`, or start from pvary(x, {names})."
        )
    if any(size > 1 and not stride for size, stride in zip(aval.shape, aval.stride)) and math.prod(aval.shape):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    if not isinstance(source, Sharded):
        source = driver().lift(source, cell.value.mesh)
    if given != aval and (given.shape, given.dtype, given.varying) != (aval.shape, aval.dtype, aval.varying):
        if torch.broadcast_shapes(given.shape, aval.shape) != aval.shape:
            raise RuntimeError(f"output with shape {aval.shape} doesn't match the broadcast shape {given.shape}")
        source = hooks.dispatch(restride, (source, aval.dense()), {})
    while link := cell.link:
        overload, family = (name.removeprefix("aten::") for name in op_names(link.op))
        put = _INVERSES.get(overload) or _INVERSES.get(family, _put_by_index)
        args = schemas.with_defaults(link.op, (None, *link.args), link.kwargs)[1:]
        source, cell = put(wrap(link.parent), source, link, *args), link.parent
    driver().assign(cell, source)
    cell.writes += 1


def as_strided(op: Any, args: Any, kwargs: Any) -> Tensor:
    """It addresses the root's storage, whatever view of that it is called on."""
    x, shape, stride, offset = schemas.with_defaults(op, args, kwargs)
    cell = x._cell
    while cell.link and cell.link.parent.value.aval.dtype == x.dtype and cell.link.op not in _COMPUTED_VIEWS:
        cell = cell.link.parent
    base, offset = alias_of(x, cell), x.storage_offset() if offset is None else offset
    stored = cell.value.aval
    if (tuple(shape), tuple(stride), offset) == stored[:3]:
        return base
    reach = offset + sum((size - 1) * step for size, step in zip(shape, stride))
    if all(shape) and (
        offset < stored.offset or reach >= stored.empty("meta").untyped_storage().nbytes() // x.itemsize
    ):
        raise ShardingError(
            f"as_strided({shape}, {stride}, {offset}) reaches outside a sharded tensor of shape {stored.shape}."
        )
    where = tuple(shape), tuple(stride), offset
    return as_view(hooks.dispatch(strided, (base, *where), {}), strided, base, where, {})  # type: ignore[arg-type]


_COMPUTED_VIEWS = (aten._conj.default, aten._neg_view.default)


def become(tensor: Sharded, other: Sharded) -> Sharded:
    """Make `tensor` an alias of `other`, as in-place changes of shape do."""
    tensor._cell = other._cell
    compat.adopt_metadata(tensor, other)
    return tensor


def resize(op: Any, args: Any, kwargs: Any) -> Tensor:
    x, shape = args[0], tuple(args[1].shape if isinstance(args[1], Tensor) else args[1])
    if x.shape == shape or not isinstance(x, Sharded):
        return aten.resize_(x, shape) if x.shape != shape else x
    old, count = wrap(x._cell).permute(aval_of(x).order).reshape(-1), math.prod(shape)
    return become(
        x, (old[:count] if count <= len(old) else aten.constant_pad_nd(old, [0, count - len(old)])).view(shape)
    )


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
