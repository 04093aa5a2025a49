"""Meshes as the engine sees them, the current one, and specs bound to them."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from types import MappingProxyType
from typing import Any, ClassVar

import attrs
import numpy as np
import torch

from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.layout import blocks
from shardfn._dtensor_core.layout.blocks import Point
from shardfn._dtensor_core.layout.hardware import Hardware
from shardfn._dtensor_core.layout.layout import Axes, Axis, Layout, Part, devices_in
from shardfn.errors import ShardingError, suggest
from shardfn.partition_spec import Merged, P, names_in


@attrs.frozen(repr=False, slots=False, cache_hash=True)
class Mesh:
    """A grid of devices with named axes. Users make one through `shardfn.mesh`, which checks it and joins the ranks."""

    axes: Axes
    ranks: tuple[int, ...] = attrs.field(hash=False)
    device_type: str
    timeout: float | None
    group: Any  # of all ranks; `None` when the devices are simulated in this process
    hardware: Hardware
    is_abstract: bool = False
    """Whether it stands for devices that aren't there, and so holds only meta tensors."""
    is_slice: bool = False
    """Whether the other ranks have meshes of their own in its place, as with a slice of a `DeviceMesh`."""

    @cached_property
    def shape(self) -> Mapping[str, int]:
        return MappingProxyType({axis.name: axis.size for axis in self.axes})

    @property
    def axis_names(self) -> tuple[str, ...]:
        return tuple(self.shape)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def devices(self) -> list[Any]:
        """The ranks, as a nested list."""
        return np.reshape(self.ranks, tuple(self.shape.values())).tolist()

    @cached_property
    def neighbours(self) -> tuple[tuple[Axis, int], ...]:
        """Each axis, with how many devices of a group along it share a node. The most scattered group counts."""
        nodes = np.reshape(self.ranks, tuple(self.shape.values())) // (self.hardware.devices_per_node or sys.maxsize)

        def nodes_along(at: int) -> int:
            return 1 + int(np.count_nonzero(np.diff(np.sort(nodes, at), axis=at), axis=at).max())

        return tuple((axis, axis.size // nodes_along(axis.position)) for axis in self.axes)

    def axis(self, name: str, where: str = "Mesh") -> Axis:
        for axis in self.axes:
            if axis.name == name:
                return axis
        raise ShardingError(
            f"{where}: {self} has no axis {name!r}.{suggest(name, self.shape) or ' Use one of its axes.'}"
        )

    def rank_at(self, point: Point) -> int:
        return self.ranks[blocks.place_in_group(self.axes, point)]

    @cached_property
    def _points(self) -> Mapping[int, Point]:
        return dict(zip(self.ranks, blocks.points_along(self.axes, (0,) * len(self.axes))))

    def point_of(self, rank: int) -> Point | None:
        return self._points.get(rank)

    @cached_property
    def own_point(self) -> Point | None:
        """Where this rank is; `None` when this process holds every device, or none."""
        return None if self.group is None else self.point_of(self.group.rank())

    @cached_property
    def is_outside(self) -> bool:
        """Whether this rank is no part of the mesh."""
        return self.group is not None and self.own_point is None

    @cached_property
    def has_outsiders(self) -> bool:
        """Whether some ranks follow the calls on this mesh without being part of it."""
        return self.group is not None and self.size < self.group.size() and not self.is_slice

    @cached_property
    def members(self) -> tuple[int, ...]:
        """The ranks, ascending."""
        return tuple(sorted(self.ranks))

    def select(self, /, **indices: int) -> Mesh:
        """The mesh of the devices with these indices on the named axes. It has the other axes."""
        if self.is_slice:
            raise ShardingError(
                f"mesh.select: {self} is a slice of a DeviceMesh. Make a Mesh of all of that, and select."
            )
        for name, index in indices.items():
            size = self.axis(name, "mesh.select").size
            if not isinstance(index, Integral) or isinstance(index, bool) or not -size <= index < size:
                raise ShardingError(f"mesh.select: {name}={index!r} on {self}. Give an index from 0 to {size - 1}.")
        grid = np.reshape(self.ranks, tuple(self.shape.values()))
        chosen = grid[tuple(indices.get(name, slice(None)) for name in self.shape)]
        kept = [axis for axis in self.axes if axis.name not in indices]
        axes = tuple(axis._replace(position=position) for position, axis in enumerate(kept))
        return self.rearranged(axes, chosen.ravel().tolist())

    def rearranged(self, axes: Axes, ranks: Sequence[int], **changes: Any) -> Mesh:
        """A mesh of this one's class, with its settings."""
        mesh = object.__new__(type(self))
        settings: dict[str, Any] = attrs.asdict(self, recurse=False) | {"axes": axes, "ranks": tuple(ranks)} | changes
        Mesh.__init__(mesh, **settings)
        return mesh

    def check_can_run(self, what: str) -> None:
        if self.is_abstract:
            raise ShardingError(
                f"{what} needs devices, but {self} has none: it is for f.plan(...) and for meta tensors. "
                "To run, use make_mesh."
            )

    def __enter__(self) -> Mesh:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __deepcopy__(self, memo: object) -> Mesh:
        return self

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.shape.items())
        if self.is_abstract:
            return f"AbstractMesh({sizes})"
        in_order = self.ranks == tuple(range(self.size))
        words = sizes, "" if in_order and sizes else f"devices={self.devices}", self.device_type
        return f"Mesh({', '.join(filter(None, words))})"


def in_a_line(like: Mesh, ranks: Sequence[int], **changes: Any) -> Mesh:
    axis = Axis(0, "devices", len(ranks), *like.hardware.between_nodes, "between_nodes")
    return like.rearranged((axis,), ranks, **changes)


def joined(meshes: Sequence[Mesh]) -> Mesh:
    """A mesh with the devices of all these: the first that has them, if one does. It waits as long as any of them."""
    ranks = sorted({rank for mesh in meshes for rank in mesh.ranks})
    timeouts = [mesh.timeout or math.inf for mesh in meshes]
    timeout = None if math.inf in timeouts else max(timeouts)
    device_type = meshes[0].device_type if len({mesh.device_type for mesh in meshes}) == 1 else "cpu"
    fitting = (m for m in meshes if (m.size, m.timeout, m.device_type) == (len(ranks), timeout, device_type))
    return next(fitting, None) or in_a_line(meshes[0], ranks, timeout=timeout, device_type=device_type)


_entered = PassLocal[tuple[Mesh | None, ...]]("meshes", ())
"""The meshes of this thread's open `with` blocks."""


def current_mesh() -> Mesh | None:
    entered = _entered.get()
    return entered[-1] if entered else set_mesh.for_all_threads


def checked_mesh(mesh: Any, where: str) -> Mesh | None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ShardingError(f"{where}: mesh must be a Mesh, such as make_mesh((2, 4), ('x', 'y')); got {mesh!r}.")
    return mesh


class set_mesh:
    """Make `mesh` the default for every `mesh=` argument: from now on, or for one `with` block.

    It holds for all threads, unless it is called inside `with mesh:`, where it lasts until that block ends.
    """

    for_all_threads: ClassVar[Mesh | None] = None

    def __init__(self, mesh: Mesh | None) -> None:
        self._previous = current_mesh()
        self._put(checked_mesh(mesh, "set_mesh"))

    @staticmethod
    def _put(mesh: Mesh | None) -> None:
        if entered := _entered.get():
            _entered.set((*entered[:-1], mesh))
        else:
            set_mesh.for_all_threads = mesh

    def __enter__(self) -> Mesh | None:
        return current_mesh()

    def __exit__(self, *error: object) -> None:
        self._put(self._previous)


def _spec(spec: Any) -> P:
    if isinstance(spec, P):
        return spec
    if isinstance(spec, str):
        return P(spec)
    if isinstance(spec, tuple | list):
        raise ShardingError(f"NamedSharding: the spec {spec!r} is not a PartitionSpec. Write P(*{spec!r}).")
    raise ShardingError(f"NamedSharding: the spec must be a PartitionSpec, such as P('x', None); got {spec!r}.")


@attrs.frozen(init=False, repr=False)
class NamedSharding:
    """A spec on a mesh."""

    mesh: Mesh
    spec: P = attrs.field(converter=_spec)

    @torch.compiler.disable
    def __init__(self, mesh: Mesh, spec: P) -> None:
        self.__attrs_init__(mesh, spec)
        if not isinstance(self.mesh, Mesh):
            raise ShardingError(f"NamedSharding: the first argument must be a Mesh; got {self.mesh!r}.")
        for name in self.spec.axis_names:
            self.mesh.axis(name, f"NamedSharding with {self.spec}")

    @property
    def _first_dims_axes(self) -> Axes:
        return tuple(map(self.mesh.axis, names_in(self.spec[0]))) if len(self.spec) else ()

    @property
    def replicas(self) -> int:
        """Into how many parts the processes cut the first dim: a sampler's `num_replicas`."""
        return 1 if self.mesh.group is None else devices_in(self._first_dims_axes)

    @property
    def replica(self) -> int:
        """Which of those parts this process loads: a sampler's `rank`."""
        point = self.mesh.own_point
        return 0 if point is None else blocks.place_in_group(self._first_dims_axes, point)

    def local_index(self, shape: Sequence[int]) -> tuple[slice, ...]:
        """The slices of a tensor of this shape that this process must load for `from_local`."""
        shape = checked_shape(shape, "local_index")
        layout, point = layout_of(self.mesh, self.spec, shape, "local_index: the tensor"), self.mesh.own_point
        if not layout.is_plain:
            raise ShardingError(f"local_index: the blocks of {self.spec} are not slices. Use a plain spec.")
        if point is None:
            return tuple(slice(0, 0 if self.mesh.is_outside else size) for size in shape)
        return tuple(slice(*blocks.span(dim[0], point)) for dim in layout.dims)

    def shard_shape(self, global_shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of one device's block. Where a dim does not divide evenly, that of the first, which is largest."""
        layout = layout_of(self.mesh, self.spec, checked_shape(global_shape, "shard_shape"), "shard_shape: the tensor")
        return tuple(blocks.local_shape(layout, (0,) * len(self.mesh.axes)))

    def __repr__(self) -> str:
        return f"NamedSharding({self.mesh}, {self.spec})"


def checked_shape(shape: Any, where: str) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) >= 0 for n in sizes):
        raise ShardingError(f"{where}: shape must be the whole tensor's sizes, such as (8, 4); got {shape!r}.")
    return tuple(map(int, sizes))


def layout_of(mesh: Mesh, spec: P, shape: Sequence[int], where: str) -> Layout:
    """The layout that `spec` gives a tensor of this shape. Unconstrained dims are left whole."""
    where = f"{where} has shape {tuple(shape)} and spec {spec}"
    if any(entry is not None for entry in spec[len(shape) :]):
        raise ShardingError(
            f"{where} on {mesh}: the spec has {len(spec)} entries for {len(shape)} dims. Give at most one for each dim."
        )

    def axes(names: Sequence[str]) -> Axes:
        return tuple(mesh.axis(name, where) for name in names)

    dims = []
    for size, entry in zip(shape, (*spec, *[None] * len(shape))):
        parts = entry.parts if isinstance(entry, Merged) else ((size, names_in(entry)),)
        if math.prod(n for n, _ in parts) != size:
            raise ShardingError(f"{where} on {mesh}: the parts {entry} don't make a dim of {size}. Use a plain spec.")
        dims.append([Part(n, axes(names)) for n, names in parts])
    return Layout.of(dims, axes(sorted(spec.unreduced)))


NamedSharding.__module__ = "shardfn.mesh"  # the name under which pickles hold it
