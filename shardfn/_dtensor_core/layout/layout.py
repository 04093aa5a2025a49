"""Who owns which indices of a tensor.

A dim is a tuple of parts, major first, so that flattening `[B@data, S@seq]` is only a change of notation.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import attrs

from shardfn.partition_spec import Merged, P


class Axis(NamedTuple):
    """One axis of a mesh. Axes sort in mesh order."""

    position: int
    name: str
    size: int
    bandwidth: float
    latency: float
    network: Literal["within_node", "between_nodes", "own"] = "own"
    """Which of the hardware's links has given the bandwidth, unless the user has."""


Axes = tuple[Axis, ...]


Boundary = Literal["clip", "replicate", "reflect", "wrap"]
"""What an index outside a dim stands for: nothing, the nearest entry, its mirror image, or itself modulo the size."""


class Window(NamedTuple):
    """A sliding window: step `i` of `steps` covers `length` indices from `start + i * stride`."""

    steps: int
    stride: int
    start: int
    length: int
    boundary: Boundary = "clip"
    inner: Window | None = None
    """If given, a device takes the steps that this window covers, in place of a chunk of them. It must not wrap."""


class Part(NamedTuple):
    """`size` indices, chunked over `axes`.

    With a window it is the steps that are chunked, and a block holds what its steps cover, so blocks may overlap.
    It holds each index once, in ascending order, also where the window wraps around.
    Overlaps are copies in a layout that data moves to, and addends in one that it comes from.
    """

    size: int
    axes: Axes = ()
    window: Window | None = None


Dim = tuple[Part, ...]


def devices_in(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def in_mesh_order(*groups: Iterable[Axis]) -> Axes:
    return tuple(sorted({axis for group in groups for axis in group}))


def without(axes: Iterable[Axis], dropped: Collection[Axis]) -> Axes:
    return tuple(axis for axis in axes if axis not in dropped)


def axes_of(dim: Dim) -> Axes:
    return tuple(axis for part in dim for axis in part.axes)


def size_of(dim: Dim) -> int:
    return math.prod(part.size for part in dim)


def _normal_form(parts: Sequence[Part]) -> Dim:
    """Fuse neighbouring parts wherever every device keeps the indices that it had."""
    if len(parts) == 1:
        size, axes, window = parts[0]
        return (parts[0] if devices_in(axes) > 1 and window != Window(size, 1, 0, 1) else Part(size, axes),)
    fused = [Part(1)]
    for part in parts:
        last, ways = fused[-1], devices_in(fused[-1].axes)
        if part == Part(1):
            continue
        if last.size == ways or (devices_in(part.axes) == 1 and last.size % ways == 0):
            fused[-1] = Part(last.size * part.size, last.axes + part.axes)
        else:
            fused.append(part)
    return tuple(fused)


_interned: weakref.WeakValueDictionary[Any, Layout] = weakref.WeakValueDictionary()


@attrs.frozen(eq=False, slots=False, repr=False)
class Layout:
    """A tensor's shape and its placement. Build one with `Layout.of`: equal layouts are then the same object.

    Over the `partial` axes the blocks are addends of the value. Over the `varying` axes, which `shard_map` has made
    manual, each device has a value of its own. Over any other unnamed axis the blocks are copies.
    """

    dims: tuple[Dim, ...]
    partial: Axes
    varying: Axes

    @staticmethod
    def of(dims: Iterable[Sequence[Part]], partial: Iterable[Axis] = (), varying: Iterable[Axis] = ()) -> Layout:
        key = tuple(map(_normal_form, dims)), in_mesh_order(partial), in_mesh_order(varying)
        layout = _interned.get(key)
        if layout is None:
            layout = _interned[key] = Layout(*key)
        return layout

    @staticmethod
    def whole(shape: Sequence[int], varying: Axes = ()) -> Layout:
        return Layout.of([(Part(size),) for size in shape], (), varying)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.dims))

    @cached_property
    def split(self) -> Axes:
        """The axes that split some dim, in the order of the dims."""
        return tuple(axis for dim in self.dims for axis in axes_of(dim))

    @cached_property
    def axes(self) -> Axes:
        """The axes along which blocks differ."""
        return in_mesh_order(self.split, self.partial, self.varying)

    @cached_property
    def has_window(self) -> bool:
        return any(dim[0].window for dim in self.dims)

    @cached_property
    def is_plain(self) -> bool:
        """Whether every block is one box that an ordinary spec describes."""
        return not self.has_window and all(len(dim) == 1 for dim in self.dims)

    def plain(self) -> Layout:
        """The layout that splits the same dims over the same axes in the ordinary way."""
        return Layout.of([(Part(size_of(dim), axes_of(dim)),) for dim in self.dims], self.partial, self.varying)

    def pending(self, partial: Iterable[Axis]) -> Layout:
        return self._summed if partial == () else Layout.of(self.dims, partial, self.varying)

    @cached_property
    def _summed(self) -> Layout:
        return Layout.of(self.dims, (), self.varying)

    def gathered(self) -> Layout:
        return Layout.whole(self.shape, self.varying)

    @cached_property
    def spec(self) -> P:
        parts = [tuple((part.size, tuple(axis.name for axis in part.axes)) for part in dim) for dim in self.dims]
        entries = [dim[0][1] if len(dim) == 1 else Merged(dim) for dim in parts]
        return P(*entries, unreduced=[axis.name for axis in self.partial])

    def __repr__(self) -> str:
        def show(part: Part) -> str:
            names = ",".join(axis.name for axis in part.axes)
            where = f"@({names})" if len(part.axes) > 1 else f"@{names}" if names else ""
            return f"{part.size}{where}{'+halo' if part.window else ''}"

        text = "[" + ",".join("*".join(map(show, dim)) for dim in self.dims) + "]"
        for mark, axes in (("U", self.partial), ("V", self.varying)):
            if axes:
                text += f"{{{mark}:{','.join(axis.name for axis in axes)}}}"
        return text
