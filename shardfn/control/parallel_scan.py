"""`associative_scan`: each block is scanned where it lies, and only the blocks' totals travel."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.capture.trace import running_trace
from shardfn._dtensor_core.layout.layout import Axes, axes_of, devices_in, without
from shardfn._dtensor_core.primitives.placement import ToSpec, carries_gradient, mesh_under, pinned, visible_layout
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.surroundings import is_tracing, manual_axes
from shardfn._dtensor_core.transforms.control.carries import Tree
from shardfn._dtensor_core.transforms.control.running import check_callable
from shardfn.control.slices import checked_dim
from shardfn.errors import ShardingError
from shardfn.partition_spec import P

Blocks = list[Tensor]
"""The leaves of a tree. Their first dim counts the blocks, and their second the elements within a block."""

Combine = Callable[[Blocks, Blocks], Blocks]


def _within_blocks(combine: Combine, xs: Blocks) -> Blocks:
    """Scan neighbouring pairs, which gives the odd places, and then fill in the even ones. The work is linear."""
    length = xs[0].shape[1]
    if length < 2:
        return xs
    odds = _within_blocks(combine, combine([x[:, :-1:2] for x in xs], [x[:, 1::2] for x in xs]))
    evens = [x[:, :1] for x in xs]
    if length > 2:
        later = combine([odd[:, : (length - 1) // 2] for odd in odds], [x[:, 2::2] for x in xs])
        evens = [torch.cat(pair, 1) for pair in zip(evens, later)]
    paired = [torch.stack([even[:, : length // 2], odd], 2).flatten(1, 2) for even, odd in zip(evens, odds)]
    return [torch.cat([most, even[:, -1:]], 1) for most, even in zip(paired, evens)] if length % 2 else paired


def _dealt(x: Tensor, axes: Axes, unused: Axes = ()) -> Tensor:
    """`x` with its first dim split over these axes and no others. The `unused` axes split none of its dims."""
    mesh, spec = mesh_under(x), P(tuple(axis.name for axis in axes), *[P.UNCONSTRAINED] * (x.ndim - 1))
    return pinned(x, ToSpec(mesh, spec, unused)) if mesh and (axes or unused) else x


def _across_blocks(combine: Combine, xs: Blocks, axes: Axes, reverse: bool) -> Blocks:
    """Put the total of the blocks before it in front of each block. With `reverse`, the last block is the first."""

    def in_order(x: Tensor) -> Tensor:
        return x.flip(0) if reverse else x

    def unless_first(x: Tensor, first: Tensor) -> Tensor:
        numbers = in_order(torch.arange(len(x), device=x.device))
        return torch.where(numbers.reshape(-1, *[1] * (x.ndim - 1)) > 0, x, first)

    def shifted(total: Tensor) -> Tensor:
        return proofs.as_copy_of(total, lambda: torch.cat([total[0, :1].detach(), total[0, :-1]]))

    def first_detached(x: Tensor) -> Tensor:
        return proofs.as_copy_of(x, lambda: unless_first(x, x.detach()))

    ends = [_dealt(_dealt(x[:, -1], axes), (), axes) for x in xs]  # the one collective
    totals = _within_blocks(combine, [in_order(end)[None] for end in ends])
    # Nothing comes before the first block. What is computed for it is dropped, and passes on no gradient, not even NaN.
    before = [in_order(shifted(total))[:, None] for total in totals]
    masked = [first_detached(x) if carries_gradient(x) else x for x in xs]
    return list(map(unless_first, combine([total.expand_as(x) for total, x in zip(before, xs)], masked), xs))


def _split_of(x: Tensor, dim: int) -> Axes | None:
    """The axes that split the dim, or `None` where the planner has yet to choose."""
    layout = visible_layout(x)
    return axes_of(layout.dims[dim]) if layout else None if is_tracing() else ()


@torch.compiler.disable
def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """`[a, fn(a, b), fn(fn(a, b), c), ...]` along `axis` of the tree `elems`, in a logarithmic number of steps.

    `fn` must be associative. It gets two trees of slices along `axis`, and combines them place by place.
    """
    check_callable("associative_scan", fn=fn)
    tree = Tree(elems, "associative_scan: elems")
    dims = [checked_dim("associative_scan", x, axis) for x in tree.values]
    lengths = [x.shape[dim] for x, dim in zip(tree.values, dims)]
    if len(set(lengths)) != 1:
        raise ShardingError(f"associative_scan: elems needs tensors of one length along dim {axis}; got {lengths}.")

    def joined(xs: Blocks) -> Any:
        return tree.rebuilt([x.flatten(0, 1).movedim(0, dim) for x, dim in zip(xs, dims)])

    def cut(values: list[Tensor], blocks: int) -> Blocks:
        return [x.movedim(dim, 0).unflatten(0, (blocks, x.shape[dim] // blocks)) for x, dim in zip(values, dims)]

    def combine(earlier: Blocks, later: Blocks) -> Blocks:
        given = Tree(second := joined(later), "associative_scan: an argument of fn")
        result = Tree(fn(joined(earlier), second), "its result")
        return cut(given.matched(result, "fn must return the types that it takes."), len(later[0]))

    splits = list(map(_split_of, tree.values, dims))
    known = max(filter(None, splits), key=devices_in, default=())
    # Where no split is known, there are enough blocks for any that the planner may choose.
    ways = devices_in(without(running_trace().mesh.axes, manual_axes()) if None in splits and not known else known)
    blocks = math.gcd(lengths[0] or 1, ways)
    axes = known if blocks == ways else ()
    xs = [_dealt(x.flip(1) if reverse else x.clone(), axes) for x in cut(tree.values, blocks)]
    xs = [_dealt(x, axes) for x in _within_blocks(combine, xs)]
    if blocks > 1:
        xs = [_dealt(x, axes) for x in _across_blocks(combine, xs, axes, reverse)]
    return joined([x.flip(1) if reverse else x for x in xs])
