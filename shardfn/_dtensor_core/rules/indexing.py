"""Lookups and their transposes. A lookup in a split dim gives zeros for entries held elsewhere, and a pending sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.rule import Entry, Rule, Site, rule
from shardfn._dtensor_core.rules.slices import dims_with


def _found(values: Tensor, places: Tensor, trailing: int = 0) -> Tensor:
    return values.masked_fill(places.view((*places.shape, *[1] * trailing)) < 0, 0)


@rule("embedding")
def _embedding(site: Site, table: Tensor, index: Tensor, *args: Any) -> Rule:
    def local(block: Any, table: Tensor, index: Tensor, *args: Any) -> Tensor:
        places = block.locate("row", index)
        return _found(torch.embedding(table, places.clamp(min=0)), places, 1)

    dims = range(index.ndim)
    return Rule({table: "row d", index: dims}, [[*dims, "d"]], summed=["row"], across=["row"], local=local)


@rule("embedding_dense_backward")
def _embedding_backward(site: Site, grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool) -> Rule:
    def local(block: Any, grad: Tensor, index: Tensor, *args: Any) -> Tensor:
        places, spare = block.locate("row", index), block.size("row")
        places = places.masked_fill((places < 0) | (index == padding), spare)
        return block.op(grad, places, spare + 1, spare, by_frequency)[:spare]

    dims = range(index.ndim)
    summed = () if by_frequency else dims
    return Rule({grad: [*dims, "d"], index: dims}, ["row d"], summed, linear=[[grad]], across=["row"], local=local)


@rule("index_select")
def _index_select(site: Site, x: Tensor, dim: int, index: Tensor) -> Rule:
    def local(block: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
        places = block.locate("row", index.reshape(-1))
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


def _paired_dims(x: Tensor, dim: int, index: Tensor) -> tuple[list[Entry], list[Entry]]:
    """The dims of a tensor and of an index into it. They pair only where their sizes agree: nothing broadcasts."""
    same = [i if size == other else None for i, (size, other) in enumerate(zip(x.shape, index.shape))]
    at = dim % max(x.ndim, 1)
    return [*same[:at], "row", *same[at + 1 :]], [*same[:at], "i", *same[at + 1 :]]


@rule("gather")
def _gather(site: Site, x: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Rule:
    def local(block: Any, x: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Tensor:
        places = block.locate("row", index)
        return _found(x.gather(dim, places.clamp(min=0)), places)

    if x.ndim != index.ndim:
        return Rule()
    table, picks = _paired_dims(x, dim, index)
    return Rule({x: table, index: picks}, [picks], summed=["row"], linear=[[x]], across=["row"], local=local)


@rule("scatter scatter_add scatter_reduce")
def _scatter(site: Site, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any) -> Rule:
    def local(block: Any, x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        places, spare = block.locate("row", index), x.shape[dim]
        padded = torch.cat([x, x.narrow(dim, 0, 1)], dim)
        return block.op(padded, dim, places.masked_fill(places < 0, spare), *args, **kwargs).narrow(dim, 0, spare)

    if x.ndim != index.ndim:
        return Rule()
    table, picks = _paired_dims(x, dim, index)
    operands = {x: table, index: picks, source if isinstance(source, Tensor) else None: picks}
    cropped = [
        f for f, a, b in zip(picks, index.shape, getattr(source, "shape", index.shape)) if a != b and f is not None
    ]
    summed = ["i"] if "scatter_add" in str(site.op) else []
    return Rule(operands, [table], summed, cropped, addends=[x], across=["row"], local=local)  # type: ignore[arg-type]


@rule("index_add index_copy index_reduce index_fill")
def _index_update(site: Site, x: Tensor, dim: int, index: Tensor, source: Any, *args: Any, **kwargs: Any) -> Rule:
    table = dims_with(x.ndim, dim, None)
    operands = {x: table, index: "i"}
    if isinstance(source, Tensor) and source.ndim == x.ndim:
        operands[source] = dims_with(x.ndim, dim, "i")
    return Rule(operands, [table], summed=["i"] if "index_add" in str(site.op) else [], addends=[x])


def _advanced(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[str], list[Entry]]:
    """The dims that are indexed, the factors of the broadcast indices, and the dims of `x[indices]`."""
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    picks = [f"i{dim}" for dim in range(max(index.ndim for index in indices if index is not None))]
    rest = [dim for dim in range(x.ndim) if dim not in indexed]
    at = indexed[0] if indexed[-1] - indexed[0] + 1 == len(indexed) else 0
    return indexed, picks, [*rest[:at], *picks, *rest[at:]]


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


@rule("index.Tensor _unsafe_index")
def _index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Rule:
    if _has_mask(indices):
        return Rule()
    indexed, picks, out = _advanced(x, indices)
    trailing = len(out) - 1 - out.index(picks[-1]) if picks else 0

    def local(block: Any, x: Tensor, indices: Sequence[Any]) -> Tensor:
        places = {dim: block.locate(dim, indices[dim], wrap=True) for dim in indexed}
        values = block.op(x, [places[dim].clamp(min=0) if dim in places else None for dim in range(len(indices))])
        return _found(values, torch.stack(torch.broadcast_tensors(*places.values())).amin(0), trailing)

    operands = {x: range(x.ndim), **dict.fromkeys(indices, picks)}
    return Rule(operands, [out], summed=indexed, linear=[[x]], across=indexed, local=local)  # type: ignore[arg-type]


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, *args: Any
) -> Rule:
    if _has_mask(indices):
        mask, dims = indices[0], list(range(x.ndim))
        if len(indices) > 1 or mask is None or values.numel() != 1:
            return Rule()
        return Rule({x: dims, mask: dims[: mask.ndim]}, [dims])
    indexed, picks, picked = _advanced(x, indices)
    operands = {x: range(x.ndim), values: picked, **dict.fromkeys(indices, picks)}
    return Rule(operands, [range(x.ndim)], picks if accumulate else (), indexed, addends=[x])  # type: ignore[arg-type]
