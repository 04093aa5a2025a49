"""The one cost that every choice is made by, in seconds on the busiest device.

    an op         launch + FLOPs / the rate of their dtype + bytes read and written / memory bandwidth
    a collective  an op that packs and unpacks + rounds * latency + bytes sent / link bandwidth
    a value held  bytes * the price of memory

Rates and bandwidths are the shares of the peaks that the hardware reaches, and small matmuls and messages reach less.
An accelerator's matmul loads while it multiplies, so it takes little more than the longer of the two.

A device stalls for the whole of a collective that its next op needs, and for the others to get there. Any other runs in
the background: it shares its latency with the others in its bucket, and part of its time is hidden behind computation.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import attrs
import torch

from shardfn._dtensor_core.layout.blocks import largest_block
from shardfn._dtensor_core.layout.hardware import Hardware
from shardfn._dtensor_core.layout.layout import Axes, Axis, devices_in
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.layout.route import Move, is_even


class Seconds(NamedTuple):
    """Where some time goes, before any of the background is hidden."""

    compute: float = 0.0
    stall: float = 0.0
    background: float = 0.0

    @staticmethod
    def sum(parts: Iterable[Seconds]) -> Seconds:
        return Seconds(*map(sum, zip(*parts)))


@attrs.frozen(cache_hash=True)
class Cost:
    hardware: Hardware
    neighbours: tuple[tuple[Axis, int], ...] = ()
    """For each axis, how many devices of a group along it share a node."""
    fuses: bool = False
    """Whether a compiler joins the ops between two matmuls. Only scheduled steps show that, and not the search."""
    slowest: float = 1.0
    """How much longer the FLOPs take on the slowest device than on a typical one."""
    overlap: float = 0.0
    """The share of the background that is hidden: the hardware's, or less if there is too little to compute."""
    bucket_members: int = 1
    """How many small reductions can be expected to share a bucket."""
    gathered_members: int = 1
    """The same for other collectives."""
    memory_price: float = 0.0
    """In seconds for each byte that is held at the peak."""

    @staticmethod
    def of(mesh: Mesh, fuses: bool = False, rows: int = 1) -> Cost:
        """The cost on a mesh, or on a pipeline with that many `rows` of it."""
        deviations = NormalDist().inv_cdf(1 - 0.625 / (rows * mesh.size + 0.25))  # Blom's estimate of a sample's most
        return Cost(mesh.hardware, mesh.neighbours, fuses, 1 + mesh.hardware.spread * deviations)

    def memory(self, bytes_touched: float) -> float:
        return bytes_touched / (self.hardware.memory_bandwidth * self.hardware.memory_share)

    def op(
        self, bytes_touched: float, flops: float = 0, dtype: torch.dtype = torch.float32, attention: float = 0.0
    ) -> float:
        """One kernel. `attention` is a rule's: 0 for a matmul, and else the work that it does for each FLOP."""
        hardware, memory = self.hardware, self.memory(bytes_touched)
        if not flops:
            return hardware.launch + memory
        at_peak = self.slowest * flops / hardware.flop_rate(dtype)
        if attention:
            return hardware.launch + memory + attention * at_peak / hardware.attention_share
        compute = _ramped(at_peak / hardware.matmul_share, hardware.launch, hardware.matmul_ramp)
        return hardware.launch + compute + memory - hardware.load_overlap * min(compute, memory)

    def meeting(self, flops: float, dtype: torch.dtype) -> float:
        """What devices lose if they must meet after these FLOPs."""
        return self.hardware.drift * flops / self.hardware.flop_rate(dtype)

    def _path(self, move: Move) -> _Path:
        """Uneven blocks are gathered and scattered by an all-to-all."""
        is_even_ring = move.kind in ("all_gather", "reduce_scatter") and is_even(move.source) and is_even(move.target)
        is_direct = not is_even_ring and move.kind not in ("all_reduce", "permute")
        return _path(self, move.axes, "all_to_all" if is_direct else move.kind)

    def on_the_wire(self, move: Move, itemsize: int) -> float:
        """What a move's bytes take at the full speed of its links."""
        return move.estimate * itemsize / self._path(move).bandwidth if move.axes else 0.0

    def travel(self, move: Move, on_the_wire: float, share: float = 1.0) -> float:
        """What a move, or the bucket that it leads, takes from start to arrival. It pays a `share` of the latency."""
        if not on_the_wire:
            return 0.0
        latency = max(move.latency, self._path(move).relay)
        return share * latency + _ramped(on_the_wire, share * move.latency, self.hardware.link_ramp)

    def send(self, size: int, axis: Axis) -> float:
        """What `size` bytes take to one other device along the axis."""
        on_the_wire = size / _path(self, (axis,), "permute").bandwidth
        return axis.latency + _ramped(on_the_wire, axis.latency, self.hardware.link_ramp)

    def packing(self, move: Move, itemsize: int) -> float:
        """What a move takes on the device itself. The larger of its two blocks is read and written once."""
        if move.kind == "slice":
            return self.op(0)
        return self.op(2 * max(largest_block(move.source), largest_block(move.target)) * itemsize)

    def move(self, move: Move, itemsize: int, stalls: bool = True) -> Seconds:
        packing, on_the_wire = self.packing(move, itemsize), self.on_the_wire(move, itemsize)
        if stalls:
            return Seconds(packing, stall=self.travel(move, on_the_wire))
        members = self.bucket_members if move.reduced else self.gathered_members
        share = min(1, 1 / members + move.estimate * itemsize / self.hardware.bucket_bytes)
        return Seconds(packing, background=self.travel(move, on_the_wire, share))

    def total(self, seconds: Seconds) -> float:
        return seconds.compute + seconds.stall + (1 - self.overlap) * seconds.background

    def achievable(self, seconds: Seconds) -> Cost:
        """This cost, with no more of the background hidden than there is computation to hide it behind."""
        covered = seconds.compute / seconds.background if seconds.background > seconds.compute else 1.0
        return attrs.evolve(self, overlap=self.hardware.overlap * covered)


def _ramped(seconds: float, overhead: float, ramp: float) -> float:
    """Work that runs in chunks also waits for the first and the last. The best size of a chunk makes that a root."""
    return seconds + ramp * math.sqrt(overhead * seconds)


class _Path(NamedTuple):
    bandwidth: float
    """The bytes a second that each device sends."""
    relay: float
    """The seconds in which a message passes through every device of a ring, if it must."""


@lru_cache(maxsize=1 << 8)
def _path(cost: Cost, axes: Axes, kind: str) -> _Path:
    """How a kind of collective uses the links. An axis with a link of the user's own runs at that link's pace.

    Gathers and reductions leave each node through the network cards of all their devices there. For that a gather or
    a reduce-scatter needs a ring, where an all-reduce has trees. A direct message has only its sender's card, but the
    part of an all-to-all that stays in the node needs none.
    """
    hardware, neighbours = cost.hardware, dict(cost.neighbours)
    (inner, hop), (card, _) = hardware.within_node, hardware.between_nodes
    crossing = [a for a in axes if a.network == "between_nodes" and neighbours.get(a, a.size) < a.size]
    devices, relay = devices_in(axes), 0.0
    share = hardware.group_share(2 if kind == "permute" else devices)
    limits = [a.bandwidth * (share if a.network == "within_node" else 1) for a in axes if a not in crossing]
    if crossing:
        local = math.prod(neighbours.get(axis, 1) for axis in axes)
        gain = {"permute": 1, "all_to_all": (devices - 1) / (devices - local)}.get(kind, local)
        limits.append(min(card * gain, max(inner, card)))
        if local > 1 and kind in ("all_gather", "reduce_scatter"):
            relay = (devices - 1) * hop
    return _Path(min(limits) * hardware.link_share, relay)
