"""Lookups and their transposes. A lookup in a split dim gives zeros for entries held elsewhere, and a pending sum."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.rules.local_context import LocalContext
from shardfn._dtensor_core.rules.ops.slices import dims_with
from shardfn._dtensor_core.rules.rule import (
    COMBINE,
    Dims,
    Entry,
    Factor,
    Rule,
    Site,
    Stage,
    accumulator,
    decomposition,
    identity_of,
    no_addend,
    rule,
)


def _found(values: Tensor, places: Tensor, trailing: int = 0) -> Tensor:
    return values.masked_fill(places.view((*places.shape, *[1] * trailing)) < 0, no_addend(values.dtype))


@rule("embedding")
def _embedding(site: Site, table: Tensor, index: Tensor, *args: Any) -> Rule:
    def local(ctx: LocalContext, table: Tensor, index: Tensor, *args: Any) -> Tensor:
        places = ctx.locate("row", index)
        return _found(torch.embedding(table, places.clamp(min=0)), places, 1)

    dims = range(index.ndim)
    return Rule({table: "row d", index: dims}, [[*dims, "d"]], summed=["row"], across=["row"], local=local)


@rule("embedding_dense_backward")
def _embedding_backward(site: Site, grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool) -> Rule:
    def local(ctx: LocalContext, grad: Tensor, index: Tensor, *args: Any) -> Tensor:
        places, spare = ctx.locate("row", index), ctx.size("row")
        places = places.masked_fill((places < 0) | (index == padding), spare)
        return ctx.op(grad, places, spare + 1, spare, by_frequency)[:spare]

    dims = range(index.ndim)
    summed = () if by_frequency else dims
    return Rule({grad: [*dims, "d"], index: dims}, ["row d"], summed, linear=[[grad]], across=["row"], local=local)


@decomposition("embedding_renorm")
def _renormalised(table: Tensor, index: Tensor, max_norm: float, order: float) -> Tensor:
    """Only the rows that are looked up travel."""
    rows = table[index.reshape(-1)]
    norms = torch.linalg.vector_norm(rows, order, dim=1, keepdim=True)
    return table.index_put([index.reshape(-1)], rows.where(~(norms > max_norm), rows * (max_norm / (norms + 1e-7))))


@rule("index_select")
def _index_select(site: Site, x: Tensor, dim: int, index: Tensor) -> Rule:
    def local(ctx: LocalContext, x: Tensor, dim: int, index: Tensor) -> Tensor:
        places = ctx.locate("row", index.reshape(-1))
        return _found(x.index_select(dim, places.clamp(min=0)), places, x.ndim - 1 - dim % x.ndim)

    operands = {x: dims_with(x.ndim, dim, "row"), index: "i"}
    return Rule(
        operands,
        [dims_with(x.ndim, dim, "i" if index.ndim else None)],
        ["row"],
        linear=[[x]],
        across=["row"],
        local=local,
    )


def _paired_dims(x: Tensor, dim: int, index: Tensor) -> tuple[list[Factor | None], list[Factor | None]]:
    """The dims of a tensor and of an index into it. They pair only where their sizes agree: nothing broadcasts."""
    same = [i if size == other else None for i, (size, other) in enumerate(zip(x.shape, index.shape))]
    at = dim % max(x.ndim, 1)
    return [*same[:at], "row", *same[at + 1 :]], [*same[:at], "i", *same[at + 1 :]]


@rule("gather")
def _gather(site: Site, x: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Rule:
    def local(ctx: LocalContext, x: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Tensor:
        places = ctx.locate("row", index)
        return _found(x.gather(dim, places.clamp(min=0)), places)

    if x.ndim != index.ndim:
        return Rule()
    table, picks = _paired_dims(x, dim, index)
    return Rule({x: table, index: picks}, [picks], summed=["row"], linear=[[x]], across=["row"], local=local)


def _updated_here(ctx: LocalContext, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Updates of the rows that other blocks hold go to a spare row, which is then dropped."""
    places, spare = ctx.locate("row", index, wrap="index_fill" in str(ctx.strategy.call.op)), x.shape[dim]
    padded = torch.cat([x, x.narrow(dim, 0, 1)], dim)
    return ctx.op(padded, dim, places.masked_fill(places < 0, spare), *args, **kwargs).narrow(dim, 0, spare)


_COMBINED_BY = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}


def _reducing(plain: Rule, x: Tensor, reduce: str, include_self: bool = True) -> Rule:
    """Lets the updates `i` of a scatter split too: each block reduces its own into a table, and those are combined."""
    if reduce not in _COMBINED_BY or not x.ndim or not x.dtype.is_signed:
        return plain
    combine = _COMBINED_BY[reduce]
    wide = accumulator(x.dtype) if combine in ("sum", "prod") else x.dtype

    def table(ctx: LocalContext, how: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
        if not ctx.is_split("i"):
            return source.new_empty(0)  # `local` leaves it all to the kernel
        if index.ndim != x.ndim:
            index = index.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim)).expand(source.shape)
        rows, shape = x.shape[dim], list(x.shape)
        places = ctx.locate("row", index) if ctx.is_split("row") else index.long()
        if ctx.is_split("row"):  # updates of other blocks' rows go to a spare one
            places, shape[dim] = places.masked_fill(places < 0, rows), rows + 1
        start = source.new_full(shape, identity_of(_COMBINED_BY[how], source.dtype))
        return start.scatter_reduce_(dim, places, source, how).narrow(dim, 0, rows)

    def reduced(ctx: LocalContext, x: Tensor, dim: int, index: Tensor, source: Tensor, *_: Any, **__: Any) -> Tensor:
        return table(ctx, "sum" if reduce == "mean" else reduce, x, dim, index, source.to(wide))

    def counted(ctx: LocalContext, _: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dim, index, source = args[:3]
        return table(ctx, "sum", x, dim, index, index.new_ones((), dtype=torch.int64).expand(source.shape))

    def local(ctx: LocalContext, *args: Any, **kwargs: Any) -> Tensor:
        (updates, *counts), (part, *rest) = args[: len(stages)], args[len(stages) :]
        if not ctx.is_split("i"):
            return _updated_here(ctx, part, *rest, **kwargs)
        if include_self:
            updates = COMBINE[combine](updates, part)
        if reduce == "mean":
            rounding = None if x.is_floating_point() or x.is_complex() else "floor"
            updates = updates.div((counts[0] + include_self).clamp(min=1), rounding_mode=rounding)
        return updates.to(x.dtype) if include_self else updates.to(x.dtype).where(counts[0] > 0, part)

    stages = [Stage(reduced, combine, plain.results[0], wide, over=["i"])]
    if reduce == "mean" or not include_self:
        stages.append(Stage(counted, "sum", plain.results[0], torch.int64, over=["i"]))
    return attrs.evolve(plain, across=["row", "i"], local=local, stages=stages)


@rule("scatter scatter_add scatter_reduce")
def _scatter(site: Site, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any) -> Rule:
    if x.ndim != index.ndim:
        return Rule()
    table, picks = _paired_dims(x, dim, index)
    operands = {x: table, index: picks, source: picks}
    shapes = zip(picks, index.shape, source.shape if isinstance(source, Tensor) else index.shape)
    cropped = [factor for factor, used, size in shapes if factor is not None and used != size]
    summed = ["i"] if site.name.startswith("scatter_add") else []
    plain = Rule(operands, [table], summed, cropped, addends=[x], across=["row"], local=_updated_here)
    return _reducing(plain, x, *args, **kwargs) if site.name == "scatter_reduce" else plain


@rule("index_add index_copy index_reduce index_fill")
def _index_update(site: Site, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any) -> Rule:
    table = dims_with(x.ndim, dim, "row")
    operands = {x: table, index: "i"}
    if isinstance(source, Tensor) and source.ndim == x.ndim:
        operands[source] = dims_with(x.ndim, dim, "i")
    summed = ["i"] if site.name.startswith("index_add") and source.ndim else []
    # torch's CPU kernel for a product of 16-bit floats fails on slices of one entry, which a block may have.
    whole = range(x.ndim) if args == ("prod",) and x.itemsize == 2 else ()
    plain = Rule(operands, [table], summed, whole, addends=[x], across=["row"], local=_updated_here)
    return _reducing(plain, x, *args, **kwargs) if site.name == "index_reduce" and source.ndim else plain


def _advanced(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[str], list[Entry]]:
    """The dims that are indexed, the factors of the broadcast indices, and the dims of `x[indices]`."""
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    picks = [f"i{dim}" for dim in range(max(index.ndim for index in indices if index is not None))]
    rest = [dim for dim in range(x.ndim) if dim not in indexed]
    at = indexed[0] if indexed[-1] - indexed[0] + 1 == len(indexed) else 0
    return indexed, picks, [*rest[:at], *picks, *rest[at:]]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@rule("index.Tensor _unsafe_index")
def _index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Rule | None:
    if any(map(_is_mask, indices)):
        return None
    indexed, picks, out = _advanced(x, indices)
    trailing = len(out) - 1 - out.index(picks[-1]) if picks else 0

    def local(ctx: LocalContext, x: Tensor, indices: Sequence[Any]) -> Tensor:
        places = {dim: ctx.locate(dim, indices[dim], wrap=True) for dim in indexed}
        values = ctx.op(x, [places[dim].clamp(min=0) if dim in places else None for dim in range(len(indices))])
        return _found(values, torch.stack(torch.broadcast_tensors(*places.values())).amin(0), trailing)

    operands: dict[Any, Dims] = {x: range(x.ndim), **dict.fromkeys(indices, picks)}
    return Rule(operands, [out], summed=indexed, linear=[[x]], across=indexed, local=local)


@decomposition("index.Tensor")
def _index_by_masks(x: Tensor, indices: Sequence[Any]) -> Tensor:
    """Only the masks are gathered."""
    positions: list[Tensor | None] = []
    for index in indices:
        if _is_mask(index) and (not index.ndim or index.shape != x.shape[len(positions) :][: index.ndim]):
            return NotImplemented
        positions += index.nonzero().unbind(1) if _is_mask(index) else [index]
    return torch.ops.aten.index(x, positions)


@decomposition("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(*torch.atleast_1d(x, mask))
    return torch.ops.aten.index(x, [mask])


def _masked_put(x: Tensor, indices: Sequence[Any], values: Tensor) -> Rule:
    """How many entries a mask picks is not known, so its dims split only if they all get the same values."""
    spread = [i for i in indices for _ in range(i.ndim if _is_mask(i) else 1)]
    given = [index for index in indices if index is not None]
    if not all(index.ndim for index in given if _is_mask(index)):
        return Rule()
    indexed, picks, picked = _advanced(x, [index.new_empty(1) if _is_mask(index) else index for index in spread])
    operands: dict[Any, Dims] = {x: range(x.ndim), values: [None if dim in picks else dim for dim in picked]}
    at = picked.index(picks[0]) - len(picked)
    if len(given) > 1 or (values.ndim >= -at and values.shape[at] != 1):
        return Rule(operands, [range(x.ndim)], whole=indexed)
    return Rule(operands | {given[0]: indexed}, [range(x.ndim)])


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(site: Site, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, *args: Any) -> Rule:
    if any(map(_is_mask, indices)):
        return _masked_put(x, indices, values)
    indexed, picks, picked = _advanced(x, indices)

    def local(ctx: LocalContext, x: Tensor, indices: Sequence[Any], *args: Any) -> Tensor:
        # A place of -1, for an entry held elsewhere, is the spare one at the end.
        split = list(filter(ctx.is_split, indexed))
        spares = [amount for dim in reversed(range(x.ndim)) for amount in (0, int(dim in split))]
        places = [ctx.locate(dim, index, wrap=True) if dim in split else index for dim, index in enumerate(indices)]
        updated = ctx.op(torch.constant_pad_nd(x, spares), places, *args)
        return updated[tuple(map(slice, x.shape))]

    operands: dict[Any, Dims] = {x: range(x.ndim), values: picked, **dict.fromkeys(indices, picks)}
    return Rule(operands, [range(x.ndim)], picks if accumulate else (), addends=[x], across=indexed, local=local)


@decomposition("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.dtype != torch.int64 or index.numel() != source.numel():
        return NotImplemented
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)


def _ranks(mask: Tensor) -> Tensor:
    """For each entry that `mask` picks, how many it picks before it."""
    return (mask.reshape(-1).cumsum(0) - 1).view(mask.shape)


@decomposition("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if mask.dtype != torch.bool or source.dtype != x.dtype or not source.numel():
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return source.reshape(-1).index_select(0, _ranks(mask).clamp(min=0).view(-1)).view(x.shape).where(mask, x)


@decomposition("masked_scatter_backward")
def _masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    if not math.prod(shape):
        return grad.new_zeros(shape)
    grad, mask = torch.broadcast_tensors(grad, mask)
    picked = grad.masked_fill(~mask, 0).reshape(-1)
    return grad.new_zeros(math.prod(shape)).index_add(0, _ranks(mask).clamp(min=0).view(-1), picked).view(shape)
