"""A bucket of moves between ranks, packed into one buffer and one collective."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core import blocks
from shardfn._dtensor_core.aval import Aval, strides_for
from shardfn._dtensor_core.backends.base import Blocks, Finish, Transfer
from shardfn._dtensor_core.backends.groups import Group
from shardfn._dtensor_core.backends.pieces import COMBINE, Assembly, Region, fold, incoming
from shardfn._dtensor_core.lower import Reshard
from shardfn._dtensor_core.route import is_even

Window = tuple[Sequence[int], Sequence[int], int]
"""The shape, strides and offset of a piece in a flat buffer."""


class _Packing:
    """Lays pieces end to end, each with its value's order of dims."""

    def __init__(self) -> None:
        self.size = 0

    def add(self, shape: Sequence[int], aval: Aval) -> Window:
        self.size += math.prod(shape)
        return shape, strides_for(shape, aval.order), self.size - math.prod(shape)


def _all_reduce(bucket: Sequence[Reshard], group: Group, device: torch.device) -> Transfer:
    packing, ways, combine = _Packing(), len(group.members), bucket[0].move.combine
    windows = [packing.add(blocks.local_shape(step.move.source, group.point), step.makes[0].aval) for step in bucket]
    dtype, chunk = bucket[0].makes[0].aval.dtype, -(-packing.size // ways)
    native = combine == "sum" and dtype in group.can.sums
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype

    def start(*values: Blocks) -> Finish:
        buffer = torch.empty(packing.size if native else chunk * ways, dtype=dtype, device=device)
        for window, (block,) in zip(windows, values):
            buffer.as_strided(*window).copy_(block)
        inbox = buffer if native else torch.empty_like(buffer)
        work = group.all_reduce(buffer) if native else group.all_to_all(inbox, buffer, [chunk] * ways, [chunk] * ways)

        def finish() -> list[Blocks]:
            work.wait()
            if not native:  # each rank combines one chunk, and the chunks are gathered
                own = fold(COMBINE[combine], inbox.view(ways, chunk).unbind(), inbox.new_empty(chunk, dtype=wide))
                group.all_gather(buffer, own.to(dtype)).wait()
            return [[buffer.as_strided(*window).to(step.makes[0].aval.device)] for window, step in zip(windows, bucket)]

        return finish

    return start


class _Exchange:
    """Every member sends each other member the pieces that it needs."""

    def __init__(self, bucket: Sequence[Reshard], group: Group, device: torch.device) -> None:
        self.group, self.device, self.dtype = group, device, bucket[0].makes[0].aval.dtype
        me, avals = group.point, [step.makes[0].aval for step in bucket]
        regular = group.can.regular and all(is_even(s.move.source) and is_even(s.move.target) for s in bucket)
        self.gathers = regular and all(step.move.kind == "all_gather" for step in bucket)
        self.scatters = regular and self.dtype in group.can.sums
        self.scatters &= all(
            step.move.axes == step.move.reduced != () and step.move.kind != "all_reduce" for step in bucket
        )

        def region(member: int, selections: Any) -> Region:
            return Region(selections, blocks.local_shape(bucket[member].move.source, me), avals[member].device)

        outbox, self.sent, self.packs = _Packing(), [], []
        for peer in [me] if self.gathers else group.members:
            before = outbox.size
            for member, step in enumerate(bucket):
                if (peer != me or self.gathers or self.scatters) and (piece := step.move.piece(me, peer)):
                    self.packs.append((member, region(member, piece.source), outbox.add(piece.shape, avals[member])))
            self.sent.append(outbox.size - before)

        pieces = [dict(incoming(step.move, me)) for step in bucket]
        if self.scatters:
            pieces = [{me: member[me]} for member in pieces]
        inbox, self.received, windows = _Packing(), [], {}
        for peer in [me] if self.scatters else group.members:
            before = inbox.size
            for member, expected in enumerate(pieces):
                if (peer != me or self.gathers or self.scatters) and peer in expected:
                    windows[member, peer] = inbox.add(expected[peer].shape, avals[member])
            self.received.append(inbox.size - before)
        self.own = {
            m: region(m, expected[me].source)
            for m, expected in enumerate(pieces)
            if me in expected and (m, me) not in windows
        }
        self.sources = [[windows.get((member, peer)) for peer in expected] for member, expected in enumerate(pieces)]
        self.assemblies: list[Callable[..., Tensor]] = [
            (lambda summed: summed[0]) if self.scatters else Assembly(step.move, aval, me, list(expected.items()))
            for step, aval, expected in zip(bucket, avals, pieces)
        ]

    def __call__(self, *values: Blocks) -> Finish:
        outbox = torch.empty(sum(self.sent), dtype=self.dtype, device=self.device)
        inbox = outbox.new_empty(sum(self.received))
        for member, region, window in self.packs:
            outbox.as_strided(*window).copy_(region.read(values[member][0]))
        if self.gathers:
            work = self.group.all_gather(inbox, outbox)
        elif self.scatters:
            work = self.group.reduce_scatter(inbox, outbox)
        else:
            work = self.group.all_to_all(inbox, outbox, self.received, self.sent)
        own = {member: region.read(values[member][0]) for member, region in self.own.items()}

        def finish() -> list[Blocks]:
            work.wait()
            return [
                [assemble([inbox.as_strided(*window) if window else own[member] for window in sources])]
                for member, (assemble, sources) in enumerate(zip(self.assemblies, self.sources))
            ]

        return finish


def packed_transfer(bucket: Sequence[Reshard], group: Group, device: torch.device) -> Transfer:
    # Between two ranks a swap sends the bytes of an all-reduce in one round instead of two.
    ring = bucket[0].move.kind == "all_reduce" and (len(group.members) > 2 or group.can.regular)
    return (_all_reduce if ring else _Exchange)(bucket, group, device)
