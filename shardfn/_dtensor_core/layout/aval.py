"""Everything about a tensor but its values and its placement."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from shardfn._dtensor_core.host import gpus
from shardfn._dtensor_core.layout.layout import Axes

Order = tuple[int, ...]
"""Dims from the outermost in memory to the innermost."""


_HOST = torch.device("cpu")


def strides_for(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


class Aval(NamedTuple):
    """An abstract value. The strides are those the tensor would have on one device."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    varying: Axes = ()

    @staticmethod
    def of(tensor: Tensor, varying: Axes = ()) -> "Aval":
        offset = int(tensor.storage_offset())
        device = _HOST if tensor.device.type == "cpu" else tensor.device  # a fake tensor may say "cpu:0"
        return Aval(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, device, varying)

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype, device: torch.device, varying: Axes = ()) -> "Aval":
        return Aval(tuple(shape), strides_for(shape, range(len(shape))), 0, dtype, device, varying)

    @property
    def order(self) -> Order:
        """Blocks are laid out in this order too, so that a view that is free on one device is free on each."""
        ranked = [dim for dim, (size, stride) in enumerate(zip(self.shape, self.stride)) if size > 1 and stride]
        by_stride = iter(sorted(ranked, key=lambda dim: -self.stride[dim]))
        return tuple(next(by_stride) if dim in ranked else dim for dim in range(len(self.shape)))

    def dense(self) -> "Aval":
        """The aval of a copy: the same order of dims, with no gaps and no overlaps."""
        strides = zip(self.shape, self.stride, strides_for(self.shape, self.order))
        return self._replace(stride=tuple(old if size == 1 else new for size, old, new in strides), offset=0)

    @property
    def reach(self) -> int:
        """How many elements of storage lie between the first and the last, both included."""
        return sum((size - 1) * stride for size, stride in zip(self.shape, self.stride)) + 1 if all(self.shape) else 0

    @property
    def may_overlap(self) -> bool:
        """Whether two elements might be one place in memory, as after `expand` or `unfold`."""
        covered = 1
        for stride, size in sorted(pair for pair in zip(self.stride, self.shape) if pair[1] > 1):
            if stride < covered:
                return all(self.shape)
            covered += (size - 1) * stride
        return False

    def empty(self, device: torch.device | str) -> Tensor:
        """A tensor with this shape, these strides and this offset."""
        device = gpus.here(torch.device(device))
        if not self.offset:
            return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)
        storage = torch.empty(self.offset + self.reach, dtype=self.dtype, device=device)
        return storage.as_strided(self.shape, self.stride, self.offset)

    def block(self, shape: Sequence[int]) -> Tensor:
        """An uninitialised block of this value."""
        device = gpus.here(self.device)
        return torch.empty_strided(shape, _block_strides(self, tuple(shape)), dtype=self.dtype, device=device)


@lru_cache(maxsize=1 << 12)
def _block_strides(aval: Aval, shape: tuple[int, ...]) -> tuple[int, ...]:
    return strides_for(shape, aval.order)
