"""Making a mesh: checking its arguments, and joining the other ranks."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from shardfn._dtensor_core.host import c10d
from shardfn._dtensor_core.host.keywords import jax_keywords
from shardfn._dtensor_core.host.origin import warn
from shardfn._dtensor_core.layout import mesh as values
from shardfn._dtensor_core.layout.hardware import PRESETS, Hardware, Link, checked_link, from_stored, preset_for
from shardfn._dtensor_core.layout.layout import Axes, Axis
from shardfn._dtensor_core.layout.mesh import NamedSharding, set_mesh
from shardfn._dtensor_core.runtime.ranks import world
from shardfn._dtensor_core.runtime.ranks.mesh_arguments import (
    MAX_DEVICES,
    check_limit,
    check_size,
    checked_grid,
    checked_names,
    checked_sizes,
    checked_timeout,
)
from shardfn.errors import ShardingError, suggest

__all__ = ["AbstractMesh", "Hardware", "Mesh", "NamedSharding", "make_mesh", "set_mesh"]


Links = Mapping[str, Any]

# The first release stored the link of every axis, also where the user gave none.
_RELEASED_CPU_LINK = (2e9, 1e-5)
_RELEASED_ACCELERATOR_LINK = (1e11, 5e-6)


def machine_hardware(device_type: str, warns: bool = False) -> Hardware:
    """The preset of the device, with its real memory and the launcher's nodes. `warns` says so if it has none."""
    if device_type == "cpu":
        hardware = PRESETS["cpu"]
    else:
        device = torch.get_device_module(device_type).get_device_properties()
        name = preset_for(device.name)
        if name is None:
            name = "910B" if device_type == "npu" else "A100"
            if warns:
                warn(
                    f"Mesh: no preset describes {device.name!r}, so plans are priced with the rates and links of "
                    f"{name!r}, and may be slow. Results don't depend on that. Set a mesh's hardware= to what "
                    "`python -m shardfn doctor` measures under your launcher, or the name of the nearest preset."
                )
        hardware = PRESETS[name].replace(memory=device.total_memory)
    nodes = os.environ.get("GROUP_WORLD_SIZE", "")  # unlike the size of its own node, the same for every rank
    if world.expects_ranks() and nodes.isdecimal() and 0 < int(nodes) <= world.process_count():
        return hardware.replace(devices_per_node=world.process_count() // int(nodes))
    return hardware


def _hardware(given: Hardware | str) -> Hardware:
    return given if isinstance(given, Hardware) else Hardware.preset(given)


def _default_axis(grid: np.ndarray, position: int, name: str, hardware: Hardware) -> Axis:
    """With the hardware's link between nodes if any group along it crosses one, and else that within a node."""
    nodes = grid // (hardware.devices_per_node or MAX_DEVICES)
    if np.ptp(nodes, axis=position).any():
        return Axis(position, name, grid.shape[position], *hardware.between_nodes, "between_nodes")
    return Axis(position, name, grid.shape[position], *hardware.within_node, "within_node")


def _link_of(axis: Axis) -> Link:
    return axis.bandwidth, axis.latency


def _axes(grid: np.ndarray, names: Sequence[str], hardware: Hardware, links: Links | None) -> Axes:
    links = {} if links is None else links
    if not isinstance(links, Mapping):
        raise ShardingError(f"Mesh: links must map axis names to (bandwidth, latency); got {links!r}.")
    for name in links:
        if name not in names:
            raise ShardingError(f"Mesh: links names {name!r}, but the axes are {names}.{suggest(name, names)}")
    axes = []
    for position, name in enumerate(names):
        axis, given = _default_axis(grid, position, name, hardware), links.get(name, {})
        bandwidth, latency = checked_link(given, _link_of(axis), f"Mesh: links[{name!r}]")
        is_own = not isinstance(given, Mapping) or "bandwidth" in given
        axes.append(axis._replace(bandwidth=bandwidth, latency=latency, network="own" if is_own else axis.network))
    return tuple(axes)


class Mesh(values.Mesh):
    """A grid of devices with named axes. `devices` is a nested list of ranks; see `make_mesh` for the rest.

    It may leave ranks out. Those make the same calls as the others, but hold and compute nothing.
    """

    @torch.compiler.disable
    def __init__(
        self,
        devices: Any,
        axis_names: str | Sequence[str],
        *,
        device_type: str | None = None,
        timeout: float | None = None,
        links: Links | None = None,
        hardware: Hardware | str | None = None,
    ) -> None:
        grid = checked_grid(devices)
        names = checked_names(axis_names, grid.ndim)
        timeout = checked_timeout(timeout)
        kind = world.usable_device_type(device_type)
        # The arguments are checked before joining the ranks, and joining picks the device that is to be described.
        _axes(grid, names, _hardware("cpu" if hardware is None else hardware), links)
        group = world.join(kind, timeout)
        hardware = machine_hardware(kind, warns=True) if hardware is None else _hardware(hardware)
        axes = _axes(grid, names, hardware, links)
        super().__init__(axes, tuple(grid.ravel().tolist()), kind, timeout, group, hardware)

    @classmethod
    def from_device_mesh(
        cls,
        device_mesh: DeviceMesh,
        *,
        timeout: float | None = None,
        links: Links | None = None,
        hardware: Hardware | str | None = None,
    ) -> Mesh:
        """The mesh with the ranks and names of a PyTorch `DeviceMesh`. Axes without names become `dim0`, `dim1`, ...

        Of a slice such as `device_mesh["tp"]` each rank has its own, and its tensors' values stay within that.
        """
        if not isinstance(device_mesh, DeviceMesh):
            raise ShardingError(f"Mesh.from_device_mesh takes a torch DeviceMesh; got {type(device_mesh).__name__}.")
        names = device_mesh.mesh_dim_names or [f"dim{at}" for at in range(device_mesh.ndim)]
        devices, kind = device_mesh.mesh.tolist(), device_mesh.device_type
        mesh = cls(devices, names, device_type=kind, timeout=timeout, links=links, hardware=hardware)
        return cast(Mesh, mesh.rearranged(mesh.axes, mesh.ranks, is_slice=c10d.is_slice(device_mesh)))

    def __reduce__(self) -> tuple[Any, ...]:
        return mesh_from_data, (mesh_as_data(self),)


class AbstractMesh(Mesh):
    """A mesh of devices that need not exist, for `f.plan(...)` and for `shard_module` of a meta module.

    It runs nothing, joins no ranks, and is the same on every machine: functions are traced as they are for a CPU.
    """

    @torch.compiler.disable
    @jax_keywords(axis_sizes="shape", axis_names="names")
    def __init__(
        self,
        shape: int | Sequence[int],
        names: str | Sequence[str],
        *,
        hardware: Hardware | str = "H100",
        links: Links | None = None,
    ) -> None:
        sizes = checked_sizes(shape, "AbstractMesh")
        if -1 in sizes:
            raise ShardingError(f"AbstractMesh: -1 in {shape} stands for ranks, and it has none. Write the size out.")
        names = checked_names(names, len(sizes))
        check_limit(size := math.prod(sizes))
        hardware = _hardware(hardware)
        axes = _axes(np.arange(size).reshape(sizes), names, hardware, links)
        values.Mesh.__init__(self, axes, tuple(range(size)), "cpu", None, None, hardware, is_abstract=True)


@functools.cache
def own_device(device_type: str, axis_names: tuple[str, ...]) -> Mesh:
    """The mesh of this process's device alone. Even under a launcher it joins no ranks."""
    hardware, mesh = machine_hardware(world.usable_device_type(device_type), warns=True), object.__new__(Mesh)
    axes = _axes(np.zeros([1] * len(axis_names), dtype=int), axis_names, hardware, None)
    values.Mesh.__init__(mesh, axes, (0,), device_type, None, None, hardware)
    return mesh


def mesh_as_data(mesh: values.Mesh) -> dict[str, Any]:
    """What pickles hold. A mesh that took its machine's figures takes those of the machine that loads it."""
    grid = np.array(mesh.devices)
    links = {
        axis.name: _link_of(axis)
        for axis in mesh.axes
        if axis != _default_axis(grid, axis.position, axis.name, mesh.hardware)
    }
    is_default = not mesh.is_abstract and mesh.hardware == machine_hardware(mesh.device_type)
    return {
        "devices": mesh.devices,
        "axis_names": mesh.axis_names,
        "device_type": mesh.device_type,
        "timeout": mesh.timeout,
        "links": links,
        "networks": {axis.name: axis.network for axis in mesh.axes if axis.name in links},
        "hardware": None if is_default else attrs.asdict(mesh.hardware),
        "abstract": mesh.is_abstract,
        "slice": mesh.is_slice,
    }


def mesh_from_data(data: Mapping[str, Any]) -> values.Mesh:
    devices, names, kind, links = data["devices"], data["axis_names"], data["device_type"], data["links"]
    if "hardware" not in data:
        return _rebuild_mesh(devices, names, kind, data["timeout"], links)
    hardware = data["hardware"] and from_stored(data["hardware"])
    if not names:  # the one device that is left when every axis has been selected
        return mesh_from_data({**data, "devices": [devices], "axis_names": ["device"]}).select(device=0)
    mesh: Mesh
    if data["abstract"]:
        mesh = AbstractMesh(np.shape(devices), names, hardware=hardware)
    else:
        mesh = Mesh(devices, names, device_type=kind, timeout=data["timeout"], hardware=hardware)
    grid, networks = np.array(devices), data.get("networks", {})
    axes = (a._replace(network=networks.get(a.name, a.network)) for a in _axes(grid, names, mesh.hardware, links))
    return mesh.rearranged(tuple(axes), grid.ravel().tolist(), is_slice=data.get("slice", False))


def _rebuild_mesh(devices: Any, names: Sequence[str], device_type: str, timeout: float | None, links: Links) -> Mesh:
    """A mesh from the first release's pickles. It equals the one that the same `make_mesh` call makes today."""
    default = _RELEASED_CPU_LINK if device_type == "cpu" else _RELEASED_ACCELERATOR_LINK
    given = {name: link for name, link in links.items() if tuple(link) != default}
    return Mesh(devices, names, device_type=device_type, timeout=timeout, links=given)


@torch.compiler.disable
@jax_keywords(axis_shapes="shape", axis_names="names")
def make_mesh(
    shape: int | Sequence[int],
    names: str | Sequence[str],
    *,
    device_type: str | None = None,
    timeout: float | None = None,
    links: Links | None = None,
    hardware: Hardware | str | None = None,
) -> Mesh:
    """A mesh over the running ranks, or over devices simulated in this process if there are none.

    On ranks one size may be -1. `timeout` is seconds for each collective. The planner goes by `hardware`, a `Hardware`
    or a preset's name, by default this machine's. `links` overrides an axis's `(bytes a second, seconds of latency)`.
    """
    sizes = checked_sizes(shape, "make_mesh")
    names = checked_names(names, len(sizes))
    if -1 in sizes:
        known = -math.prod(sizes)
        if not world.expects_ranks():
            raise ShardingError(
                f"make_mesh: -1 in {shape} stands for the ranks left, and none run. Write the size out."
            )
        if sizes.count(-1) > 1 or world.process_count() % known:
            raise ShardingError(
                f"make_mesh: {world.process_count()} ranks can't fill the shape {shape}. "
                "Use one -1 at most, and other sizes that divide the number of ranks."
            )
        sizes[sizes.index(-1)] = world.process_count() // known
    check_size(size := math.prod(sizes))
    grid = np.arange(size).reshape(sizes)
    return Mesh(grid, names, device_type=device_type, timeout=timeout, links=links, hardware=hardware)
