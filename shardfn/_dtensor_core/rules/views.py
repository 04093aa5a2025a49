"""Ops that rearrange dims and keep every element."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.rule import Dims, Factor, Rule, Site, decomposition, rule


def line_up(source: Sequence[int], target: Sequence[int]) -> tuple[Dims, Dims, dict[Factor, int]]:
    """The factors of two shapes with the same elements. `(6, 4)` and `(8, 3)` share only a leading 2."""
    sizes: dict[Factor, int] = {}
    sides: tuple[list[list[Factor]], ...] = [[] for _ in source], [[] for _ in target]
    todo = [[[dim, size] for dim, size in enumerate(shape) if size > 1] for shape in (source, target)]

    def peel(size: int, *which: int) -> None:
        factor = len(sizes)
        sizes[factor] = size
        for side in which:
            sides[side][todo[side][0][0]].append(factor)
            todo[side][0][1] //= size
            if todo[side][0][1] == 1:
                todo[side].pop(0)

    while todo[0] and 0 not in source:
        if (common := math.gcd(todo[0][0][1], todo[1][0][1])) > 1:
            peel(common, 0, 1)
            continue
        passed = [1, 1]  # factors of one side only, until the two sides meet again
        while passed[0] == 1 or passed[0] != passed[1]:
            side = int(passed[1] < passed[0])
            passed[side] *= todo[side][0][1]
            peel(todo[side][0][1], side)
    return list(map(tuple, sides[0])), list(map(tuple, sides[1])), sizes


def _reshaped(block: Any, x: Tensor, *args: Any) -> Tensor:
    return x.reshape(block.shape)


@rule("view.default _unsafe_view _reshape_alias")
def _view(site: Site, x: Tensor, *args: Any) -> Rule:
    source, target, sizes = line_up(x.shape, site.out.shape)
    shared = {f for dim in source for f in dim} & {f for dim in target for f in dim}  # type: ignore[union-attr]
    return Rule({x: source}, [target], whole=set(sizes) - shared, sizes=sizes, linear=[[x]], local=_reshaped)


@rule("squeeze")
def _squeeze(site: Site, x: Tensor, dims: int | Sequence[int] | None = None) -> Rule:
    named = range(x.ndim) if dims is None else [d % max(x.ndim, 1) for d in ([dims] if isinstance(dims, int) else dims)]
    kept = [dim for dim in range(x.ndim) if x.shape[dim] != 1 or dim not in named]
    return Rule({x: range(x.ndim)}, [kept], linear=[[x]], local=_reshaped)


@rule("unsqueeze")
def _unsqueeze(site: Site, x: Tensor, dim: int) -> Rule:
    at = dim % (x.ndim + 1)
    return Rule({x: range(x.ndim)}, [[*range(at), None, *range(at, x.ndim)]], linear=[[x]])


@rule("permute")
def _permute(site: Site, x: Tensor, dims: Sequence[int]) -> Rule:
    return Rule({x: range(x.ndim)}, [[dim % x.ndim for dim in dims]], linear=[[x]])


@rule("transpose t")
def _transpose(site: Site, x: Tensor, a: int = 0, b: int = -1) -> Rule:
    dims = list(range(x.ndim))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return _permute(site, x, dims)


@rule("expand")
def _expand(site: Site, x: Tensor, *args: Any, **kwargs: Any) -> Rule:
    return Rule.elementwise(site, linear=[[x]], local=lambda block, x, *_, **__: x.expand(block.shape))


@rule("alias detach")
def _alias(site: Site, x: Tensor) -> Rule:
    return Rule.elementwise(site, linear=[[x]])


# Blocks never carry torch's lazy conjugate and negative bits: these two views are computed.
@rule("_conj")
def _conj(site: Site, x: Tensor) -> Rule:
    return Rule.elementwise(site, linear=[[x]], local=lambda _, x: torch.conj_physical(x))


@rule("_neg_view")
def _neg_view(site: Site, x: Tensor) -> Rule:
    return Rule.elementwise(site, linear=[[x]], local=lambda _, x: torch.neg(x))


def _packed(x: Tensor) -> Tensor:
    """A copy with the plainest strides, which a change of element size needs even in dims of size 1."""
    return x.resolve_conj().clone(memory_format=torch.contiguous_format)


@rule("view_as_real")
def _view_as_real(site: Site, x: Tensor) -> Rule:
    return Rule({x: range(x.ndim)}, [[*range(x.ndim), None]], local=lambda _, x: torch.view_as_real(x.resolve_conj()))


@rule("view_as_complex")
def _view_as_complex(site: Site, x: Tensor) -> Rule:
    dims = range(x.ndim - 1)
    return Rule({x: [*dims, None]}, [dims], local=lambda _, x: torch.view_as_complex(_packed(x)))


@rule("view.dtype")
def _view_dtype(site: Site, x: Tensor, dtype: torch.dtype) -> Rule:
    if dtype.itemsize == x.itemsize:
        return Rule.elementwise(site)
    return Rule.elementwise(site, [-1], local=lambda block, x, _: _packed(x).view(-1).view(dtype).view(block.shape))


@rule("diagonal")
def _diagonal(site: Site, x: Tensor, offset: int, a: int, b: int) -> Rule:
    kept = [dim for dim in range(x.ndim) if dim not in (a % x.ndim, b % x.ndim)]
    return Rule({x: range(x.ndim)}, [[*kept, None]], linear=[[x]])


@rule("unfold")
def _unfold(site: Site, x: Tensor, dim: int, size: int, step: int) -> Rule:
    return Rule({x: range(x.ndim)}, [[*range(x.ndim), None]], whole=[dim % max(x.ndim, 1)], linear=[[x]])


@rule("repeat")
def _repeat(site: Site, x: Tensor, times: Sequence[int]) -> Rule:
    return Rule.elementwise(site, [dim for dim, n in enumerate(times) if n != 1], linear=[[x]])


@decomposition("_reshape_copy")
def _reshape_copy(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(shape)
