"""Measuring a `Hardware`, with the kernels and the collectives that a plan would run."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardfn._dtensor_core.layout.cost import Cost
from shardfn._dtensor_core.layout.hardware import Hardware, Link
from shardfn._dtensor_core.layout.mesh import Mesh, NamedSharding
from shardfn._dtensor_core.rules.ops.attention import attention_flops, attention_work
from shardfn._dtensor_core.runtime.ranks import world
from shardfn.collectives import psum
from shardfn.inspecting.plan import Plan
from shardfn.mesh import make_mesh
from shardfn.partition_spec import P
from shardfn.shard import shard
from shardfn.shard_map import shard_map
from shardfn.with_sharding import from_local

_SAMPLES = 9
_CHAIN = 8  # ops or collectives in a row, where one alone would be too quick to time
_STALLS = 3  # each is a small difference of two times, and so is noisy
_PAIRS = 64  # of blocks that are added up; on a CPU they take 128 MB
_PERFECT_LINK = (1e30, 0.0)


class _MeasuredLink(NamedTuple):
    link: Link
    ramp: float
    drift: float


def _rounded(figure: float) -> float:
    return float(f"{figure:.2g}")


class _Bench:
    """Every rank runs every measurement at once, as in training, and all get the slowest one's figure."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.side = 512 if mesh.device_type == "cpu" else 8192
        """Of a matmul that runs at full speed."""
        self.large = 1 << (20 if mesh.device_type == "cpu" else 26)
        """Elements enough for a message to fill a link."""
        self.repeats = 1 if mesh.device_type == "cpu" else _CHAIN
        """Of a matmul, so that an accelerator has them queued and reaches its power limit."""
        self.half_dtype = torch.bfloat16 if mesh.hardware.has_bfloat16 else torch.float16
        self.usual_dtype = torch.float32 if mesh.device_type == "cpu" else self.half_dtype

    def ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.ones(shape, dtype=dtype, device=world.local_device(self.mesh.device_type))

    def seconds(self, run: Callable[[], object]) -> float:
        times = []
        for _ in range(1 + _SAMPLES):
            start = time.perf_counter()
            run()
            torch.get_device_module(self.mesh.device_type).synchronize()
            times.append(time.perf_counter() - start)
        medians = [statistics.median(times[1:])] * world.process_count()
        if world.on_ranks():
            dist.all_gather_object(medians, medians[0])
        return max(medians)

    def noise(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Varied values draw more power than ones, so a device lowers its clock for them as it does in training."""
        device = world.local_device(self.mesh.device_type)
        return torch.arange(math.prod(shape), dtype=torch.float32, device=device).sin().view(shape).to(dtype)

    def matmul(self, side: int, dtype: torch.dtype) -> float:
        x = self.noise(side, side, dtype=dtype)
        return self.seconds(lambda: [x @ x for _ in range(self.repeats)]) / self.repeats

    def memory_bandwidth(self) -> float:
        """Over more blocks than any cache holds: a step's values have mostly left the caches when they are read."""
        pairs = [(self.ones(self.large // 4), self.ones(self.large // 4)) for _ in range(_PAIRS // self.repeats)]

        def add_all() -> None:
            for x, y in pairs:
                x.add_(y)

        return 3 * len(pairs) * pairs[0][0].nbytes / self.seconds(add_all)

    def matmul_ramp(self, hardware: Hardware) -> float:
        """From what a matmul with a 512th of the FLOPs takes beyond its plan's time."""
        side, dtype = self.side // 8, self.usual_dtype
        at_full_speed = 2 * side**3 / hardware.flop_rate(dtype)
        planned = Cost(hardware).op(3 * side**2 * dtype.itemsize, 2 * side**3, dtype)
        return max(self.matmul(side, dtype) - planned, 0.0) / math.sqrt(hardware.launch * at_full_speed)

    def attention_share(self, hardware: Hardware) -> float:
        """Of causal attention, forward and backward, in the kernel that torch picks here."""
        heads, length, depth = (16, self.side // 2, 128) if hardware.accelerator else (2, 2 * self.side, 64)
        with torch.enable_grad():
            q = self.noise(1, heads, length, depth, dtype=self.usual_dtype).requires_grad_()
            attend = partial(F.scaled_dot_product_attention, q, q, q, is_causal=True)
            seconds = self.seconds(lambda: torch.autograd.grad(attend(), q, q))
        work = sum(attention_flops(q, q, back, causal=True) * attention_work(depth, back) for back in (False, True))
        return work / seconds / hardware.flop_rate(q.dtype)

    def device(self) -> Hardware:
        """The mesh's hardware with the rates that are reached, on the slowest rank, in place of peaks and shares.

        Those of float64 and float8 keep their ratios to the others.
        """
        known, tiny = self.mesh.hardware, self.ones(8, 8)
        float32, float16 = (2 * self.side**3 / self.matmul(self.side, t) for t in (torch.float32, self.half_dtype))
        four_ops = self.seconds(lambda: [(tiny @ tiny).sin().t() * 2 for _ in range(_CHAIN)]) / _CHAIN
        hardware = known.replace(
            float32_flops=_rounded(float32),
            float16_flops=_rounded(float16),
            float64_flops=_rounded(float32 * known.float64_flops / known.float32_flops),
            float8_flops=_rounded(float16 * known.float8_flops / known.float16_flops),
            memory_bandwidth=_rounded(self.memory_bandwidth()),
            launch=_rounded(four_ops / 4),
            accelerator=self.mesh.device_type != "cpu",
            matmul_share=1.0,
            matmul_ramp=0.0,
            spread=0.0,
            memory_share=1.0,
        )
        ramp, share = self.matmul_ramp(hardware), self.attention_share(hardware)
        return hardware.replace(matmul_ramp=_rounded(ramp), attention_share=_rounded(share))

    def timed(self, body: Callable[..., Tensor], grid: Mesh, axis: str, elements: int) -> tuple[float, Plan]:
        """The time and the plan of `body` on a block of zeros on each device."""
        x = from_local(self.ones(elements).zero_(), NamedSharding(grid, P(axis)))
        run = shard(shard_map(body, mesh=grid, in_specs=P(axis), out_specs=P(axis)), mesh=grid)
        return self.seconds(lambda: run(x)), run.plan(x)

    def link(self, grid: Mesh, axis: str) -> _MeasuredLink:
        """From what all-reduces in a row take beyond their plan's time, in which the links of `grid` are perfect."""

        def in_a_row(x: Tensor) -> Tensor:
            for _ in range(_CHAIN):
                x = x - psum(x, axis)
            return x

        def on_the_link(elements: int) -> tuple[float, float]:
            seconds, plan = self.timed(in_a_row, grid, axis, elements)
            return max(seconds - plan.seconds, seconds / 10) / _CHAIN, plan.bytes_sent / _CHAIN

        (latency, _), (middling, part), (seconds, sent) = map(on_the_link, (1, self.large // 32, self.large))
        at_least = max(seconds - latency, seconds / 2)
        beyond = max(middling - latency - at_least * part / sent, 0.0)
        # The ramp has lengthened the large message too. This is the one that gives both of the measured times.
        root = math.sqrt(part / sent)
        ramping = min(beyond / (root - root**2), at_least / 2)
        on_the_wire = at_least - ramping
        stalls = [[self.stall(grid, axis, side) for side in (self.side // 2, self.side)] for _ in range(_STALLS)]
        (soon, short), (late, long) = torch.tensor(stalls, device="cpu").mean(0).tolist()
        drift = max(late - soon, 0.0) / max(long - short, long / 2)
        latency = max(latency, soon - drift * short)
        ramp = ramping / math.sqrt(latency * on_the_wire)
        rounds = 1 + math.log2(grid.shape[axis])
        share = grid.hardware.link_share * (grid.hardware.group_share(grid.shape[axis]) if axis == "within_node" else 1)
        link = _rounded(sent / on_the_wire / share), _rounded(latency / rounds)
        return _MeasuredLink(link, _rounded(ramp), round(drift, 2))

    def stall(self, grid: Mesh, axis: str, side: int) -> tuple[float, float]:
        """What a small all-reduce adds after a matmul, where ranks arrive apart, and what the matmul takes alone."""

        def chain(combine: Callable[[Tensor], Tensor]) -> float:
            def body(x: Tensor) -> Tensor:
                square = x.view(side, side)
                for _ in range(_CHAIN):
                    square = square @ square
                    square = square + combine(square[0, :1])
                return square

            return self.timed(body, grid, axis, side**2)[0] / _CHAIN

        meeting, alone = chain(lambda corner: psum(corner, axis)), chain(lambda corner: corner)
        return meeting - alone, alone

    def overlap(self, grid: Mesh, axis: str) -> float:
        """The share of the shorter of an all-reduce and some matmuls that is saved by running the two together."""

        def matmuls(x: Tensor) -> Tensor:
            square = x[: self.side**2].view(self.side, self.side)
            for _ in range(2):
                square = square @ square
            return square.sum(0)

        def all_reduce(x: Tensor) -> Tensor:
            return x - psum(x, axis)

        def together(x: Tensor) -> Tensor:
            return matmuls(x)[0] - psum(x, axis)

        *alone, both = (self.timed(body, grid, axis, self.large)[0] for body in (matmuls, all_reduce, together))
        return round(min(max((sum(alone) - both) / min(alone), 0.0), 1.0), 1)


def measure(mesh: Mesh) -> Hardware:
    """The figures of the machine under `mesh`. All ranks must call it. A link that no ranks cross keeps its figures."""
    bench = _Bench(mesh)
    hardware = bench.device()
    if mesh.group is None or mesh.size == 1:
        return hardware
    per_node = min(hardware.devices_per_node or mesh.size, mesh.size)
    if mesh.size % per_node:
        per_node = 1
    grid = make_mesh(
        (mesh.size // per_node, per_node),
        ("between_nodes", "within_node"),
        device_type=mesh.device_type,
        timeout=mesh.timeout,
        hardware=hardware.replace(between_nodes=_PERFECT_LINK, within_node=_PERFECT_LINK, drift=0.0),
    )
    crossed = [name for name, size in grid.shape.items() if size > 1]
    measured = {name: bench.link(grid, name) for name in crossed}
    links, outermost = {name: found.link for name, found in measured.items()}, measured[crossed[0]]
    overlap = bench.overlap(grid, crossed[0])
    return hardware.replace(overlap=overlap, link_ramp=outermost.ramp, drift=outermost.drift, **links)
