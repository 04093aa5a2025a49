"""One device on each `torch.distributed` rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core import blocks
from shardfn._dtensor_core.backends.base import Backend, Blocks, Finish, Transfer, profiled
from shardfn._dtensor_core.backends.exchange import packed_transfer
from shardfn._dtensor_core.backends.groups import Group
from shardfn._dtensor_core.blocks import Point
from shardfn._dtensor_core.layout import Axes
from shardfn._dtensor_core.lower import Reshard
from shardfn._dtensor_core.origin import user_line
from shardfn.errors import ShardingError
from shardfn.mesh import Mesh


class Distributed(Backend):
    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        assert mesh.own_point is not None
        self.point = mesh.own_point
        self._groups: dict[Axes, Group] = {}

    def group(self, axes: Axes) -> Group:
        if axes not in self._groups:
            self._groups[axes] = Group(self.mesh, axes)
        return self._groups[axes]

    def points(self, axes: Axes) -> Sequence[Point]:
        return (self.point,)

    def index(self, axes: Axes, point: Point) -> int:
        return 0

    def first_ranks(self, tensor: Tensor) -> Tensor:
        shared = tensor.to(self.device, copy=True)
        self.group(self.mesh.axes).broadcast(shared).wait()
        return shared

    def transfer(self, bucket: Sequence[Reshard]) -> Transfer:
        if bucket[0].makes[0].aval.device.type == "meta":
            shapes = [(step.makes[0].aval, blocks.local_shape(step.move.target, self.point)) for step in bucket]
            return lambda *values: lambda: [[aval.block(shape)] for aval, shape in shapes]
        group = self.group(bucket[0].move.axes)
        start = profiled(packed_transfer(bucket, group, self.device), bucket)

        def guarded(fn: Callable[..., Any], *args: Any) -> Any:
            try:
                return fn(*args)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                collective = bucket[0].collective
                raise ShardingError(
                    f"{collective.kind} over {collective.axes} at {collective.source or user_line()} failed on rank "
                    f"{self.mesh.rank_at(self.point)} of {self.mesh}: a peer died, or did not arrive in time. "
                    f"Look at the other ranks' logs, and run with SHARDFN_CHECK_RANKS=1. ({error})"
                ) from error

        wait = profiled(guarded, bucket, " wait")

        def begin(*values: Blocks) -> Finish:
            finish = guarded(start, *values)
            return lambda: wait(finish)

        return begin
