"""Slices whose starts are values. Their sizes are numbers, so a trace knows every shape."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.layout.mesh import checked_shape
from shardfn._dtensor_core.primitives.dynamic_index import sent_as_argument
from shardfn._dtensor_core.primitives.placement import is_inexact
from shardfn.errors import ShardingError

Index = int | Tensor


def checked_index(what: str, index: Any) -> Index:
    """One whole number, as an `int` or a 0-d int64 tensor."""
    if isinstance(index, Tensor):
        if not index.ndim and not is_inexact(index) and index.dtype != torch.bool:
            return index.long()
        found = f"a {index.dtype} tensor of shape {tuple(index.shape)}"
    else:
        with contextlib.suppress(TypeError):
            return operator.index(index)
        found = repr(index)
    raise ShardingError(f"{what} must be a whole number or a 0-d integer tensor; got {found}.")


def checked_dim(name: str, x: Any, axis: Any) -> int:
    """`axis`, counted from the first dim of `x`."""
    if not isinstance(x, Tensor) or not hasattr(axis, "__index__") or not -x.ndim <= axis < x.ndim:
        found = f"one of shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise ShardingError(f"{name} needs a tensor that has the dim {axis!r}; got {found}.")
    return operator.index(axis) % x.ndim


def _starts(
    name: str, x: Tensor, starts: Any, sizes: Sequence[int], from_the_end: bool | Sequence[bool]
) -> list[Index]:
    """Where a window of these `sizes` begins in each dim, once it has been moved to lie within `x`."""
    if not isinstance(x, Tensor):
        raise ShardingError(f"{name} takes a tensor first; got a {type(x).__name__}.")
    if len(sizes) != x.ndim or any(size > whole for size, whole in zip(sizes, x.shape)):
        raise ShardingError(f"{name}: a slice of shape {tuple(sizes)} does not fit in a tensor of {tuple(x.shape)}.")
    wraps = from_the_end if isinstance(from_the_end, Sequence) else [from_the_end] * x.ndim
    is_list = isinstance(starts, Sequence) or getattr(starts, "ndim", 0) == 1
    if not is_list or len(starts) != x.ndim or len(wraps) != x.ndim:
        raise ShardingError(
            f"{name}: a tensor of shape {tuple(x.shape)} needs {x.ndim} start_indices, and allow_negative_indices "
            "must be one bool or as many."
        )
    found: list[Index] = []
    for given, size, whole, may_wrap in zip(starts, sizes, x.shape, wraps):
        start = checked_index(f"{name}: a start", given)
        if may_wrap:
            start = start + (start < 0) * whole
        if isinstance(start, Tensor) and size < whole:
            found.append(sent_as_argument(start.clamp(0, whole - size), x.device))
        else:
            found.append(0 if size == whole else min(max(int(start), 0), whole - size))
    return found


def dynamic_slice(
    operand: Tensor,
    start_indices: Sequence[Index] | Tensor,
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Tensor:
    """A copy of the window of shape `slice_sizes` at `start_indices`.

    A negative start counts from the end. A window that would stick out is moved back in.
    """
    sizes = checked_shape(slice_sizes, "dynamic_slice")
    starts = _starts("dynamic_slice", operand, start_indices, sizes, allow_negative_indices)
    window = operand
    for dim, (start, size) in enumerate(zip(starts, sizes)):
        if isinstance(start, Tensor):
            window = window.index_select(dim, start + torch.arange(size, device=operand.device))
        elif size < operand.shape[dim]:
            window = window.narrow(dim, start, size)
    return window.clone()


def dynamic_update_slice(
    operand: Tensor,
    update: Tensor,
    start_indices: Sequence[Index] | Tensor,
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Tensor:
    """A copy of `operand` with `update` in the window that `dynamic_slice` would read."""
    if not isinstance(update, Tensor) or update.dtype != getattr(operand, "dtype", update.dtype):
        found = update.dtype if isinstance(update, Tensor) else type(update).__name__
        raise ShardingError(f"dynamic_update_slice: the update must be a tensor of the operand's dtype; got {found}.")
    starts = _starts("dynamic_update_slice", operand, start_indices, update.shape, allow_negative_indices)
    if not update.numel():
        return operand.clone()
    # The update is spread over the operand's shape and then chosen by a mask, so a split operand stays where it is.
    spread, is_inside = update, torch.ones((), dtype=torch.bool, device=operand.device)
    for dim, (start, size, whole) in enumerate(zip(starts, update.shape, operand.shape)):
        if size < whole:
            places = torch.arange(whole, device=operand.device) - start
            is_inside = is_inside & ((places >= 0) & (places < size)).reshape(whole, *[1] * (operand.ndim - dim - 1))
            spread = spread if size == 1 else spread.index_select(dim, places.clamp(0, size - 1))
    return torch.where(is_inside, spread, operand)


def dynamic_slice_in_dim(
    operand: Tensor, start_index: Index, slice_size: int, axis: int = 0, *, allow_negative_indices: bool = True
) -> Tensor:
    """`dynamic_slice` along one dim."""
    dim = checked_dim("dynamic_slice_in_dim", operand, axis)
    starts = [start_index if at == dim else 0 for at in range(operand.ndim)]
    sizes = [slice_size if at == dim else size for at, size in enumerate(operand.shape)]
    return dynamic_slice(operand, starts, sizes, allow_negative_indices=allow_negative_indices)


def dynamic_update_slice_in_dim(
    operand: Tensor, update: Tensor, start_index: Index, axis: int, *, allow_negative_indices: bool = True
) -> Tensor:
    """`dynamic_update_slice` along one dim."""
    dim = checked_dim("dynamic_update_slice_in_dim", operand, axis)
    starts = [start_index if at == dim else 0 for at in range(operand.ndim)]
    return dynamic_update_slice(operand, update, starts, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: Tensor, index: Index, axis: int = 0, keepdims: bool = True, *, allow_negative_indices: bool = True
) -> Tensor:
    """`dynamic_slice_in_dim` of one entry. Without `keepdims` the dim is dropped."""
    entry = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return entry if keepdims else entry.squeeze(axis)


def dynamic_update_index_in_dim(
    operand: Tensor, update: Tensor | float, index: Index, axis: int, *, allow_negative_indices: bool = True
) -> Tensor:
    """`dynamic_update_slice_in_dim` with an `update` that may lack the dim. For a vector it may be a number."""
    dim = checked_dim("dynamic_update_index_in_dim", operand, axis)
    if isinstance(update, int | float) and torch.result_type(operand, update) == operand.dtype:
        update = torch.full((), update, dtype=operand.dtype, device=operand.device)
    entry: Any = update.unsqueeze(dim) if isinstance(update, Tensor) and update.ndim == operand.ndim - 1 else update
    return dynamic_update_slice_in_dim(operand, entry, index, dim, allow_negative_indices=allow_negative_indices)
