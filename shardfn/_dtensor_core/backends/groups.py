"""Process groups for sets of mesh axes, and the only calls that move bytes between ranks."""

import datetime
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardfn._dtensor_core import blocks
from shardfn._dtensor_core.backends.capabilities import CAPABILITIES, UNKNOWN
from shardfn._dtensor_core.layout import Axes, devices_in
from shardfn.mesh import Mesh

_made: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _process_group(mesh: Mesh, axes: Axes) -> Any:
    """This rank's group. All ranks make all the groups of a partition together, the first time it is needed."""
    grid = np.reshape(mesh.ranks, [axis.size for axis in mesh.axes])
    rows = np.moveaxis(grid, [axis.position for axis in axes], range(-len(axes), 0)).reshape(-1, devices_in(axes))
    partition = tuple(sorted(tuple(sorted(row)) for row in rows.tolist()))
    made = _made.setdefault(mesh.group, {})
    if (partition, mesh.timeout) not in made:
        timeout = datetime.timedelta(seconds=mesh.timeout) if mesh.timeout else None
        made[partition, mesh.timeout] = dist.new_subgroups_by_enumeration(list(map(list, partition)), timeout)[0]
    return made[partition, mesh.timeout]


def library_of(mesh: Mesh) -> str:
    """`gloo`, `nccl`, ...: what carries this mesh's tensors."""
    choices = dict(entry.split(":") for entry in dist.get_backend_config().split(","))
    return choices.get(mesh.device_type, str(dist.get_backend()))


class Group:
    """This rank and its peers along some axes. Buffers are flat and contiguous; each call returns a work to wait on."""

    def __init__(self, mesh: Mesh, axes: Axes) -> None:
        assert mesh.own_point is not None
        self.process_group = _process_group(mesh, axes)
        self.can = CAPABILITIES.get(library_of(mesh), UNKNOWN)
        self.members = sorted(blocks.points_along(axes, mesh.own_point), key=mesh.rank_at)  # as torch numbers them
        self.point, self.place = mesh.own_point, self.members.index(mesh.own_point)

    def all_reduce(self, buffer: Tensor) -> Any:
        return dist.all_reduce(buffer, group=self.process_group, async_op=True)

    def all_to_all(self, inbox: Tensor, outbox: Tensor, received: Sequence[int], sent: Sequence[int]) -> Any:
        sizes = ([count * inbox.itemsize for count in counts] for counts in (received, sent))
        return dist.all_to_all_single(_bytes(inbox), _bytes(outbox), *sizes, group=self.process_group, async_op=True)

    def all_gather(self, inbox: Tensor, outbox: Tensor) -> Any:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return gather(_bytes(inbox), _bytes(outbox), group=self.process_group, async_op=True)

    def reduce_scatter(self, inbox: Tensor, outbox: Tensor) -> Any:
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return scatter(inbox, outbox, group=self.process_group, async_op=True)

    def broadcast(self, buffer: Tensor) -> Any:
        """From rank 0, which must be a member."""
        return dist.broadcast(buffer, 0, group=self.process_group, async_op=True)


def _bytes(buffer: Tensor) -> Tensor:
    return buffer.view(torch.uint8)
