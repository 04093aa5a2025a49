"""Collective matmul: a gather before a matmul, or a reduce-scatter after one, becomes a ring that overlaps with it.

The matmul is cut into one chunk for each device of the axis, and each chunk runs while the next is on its way. The
bytes are the same. It is done where nothing else could hide the collective and the cost model says that it pays.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.host.origin import Origin
from shardfn._dtensor_core.layout import blocks
from shardfn._dtensor_core.layout.aval import Aval
from shardfn._dtensor_core.layout.block_subset import BlockSubset
from shardfn._dtensor_core.layout.blocks import Point
from shardfn._dtensor_core.layout.cost import Cost
from shardfn._dtensor_core.layout.layout import Axis, Layout, axes_of, in_mesh_order
from shardfn._dtensor_core.layout.route import is_even, permute
from shardfn._dtensor_core.lowering.calls import Lowering
from shardfn._dtensor_core.lowering.partition import Partitioned, without_dead_steps
from shardfn._dtensor_core.lowering.steps import Apply, Compute, Reshard, Slot, Step
from shardfn._dtensor_core.rules.rule import op_names
from shardfn._dtensor_core.rules.strategy import Strategy, roles_matching, strategy

aten: Any = torch.ops.aten

# What these do to a block does not depend on which block it is.
_VIEWS = {*(f"aten::{name}" for name in ("view", "_unsafe_view", "t", "transpose", "permute")), "shardfn::hold"}


def _only_rearranges(step: Step | None) -> bool:
    return isinstance(step, Compute) and op_names(step.strategy.call.op)[1] in _VIEWS


def _is_matmul(step: Step | None) -> bool:
    return isinstance(step, Compute) and step.strategy.call.op is aten.mm.default


def _carried(views: Sequence[Any], layout: Layout, forward: bool) -> tuple[list[Strategy], Layout] | None:
    """Strategies that take `layout` through `views` for free, or back through them, and the layout at the far end."""
    found = []
    for view in views if forward else reversed(views):
        call, near = view.strategy.call, 0 if forward else 1
        dims = (call.factors.operands, call.factors.results)[near][0]
        option = strategy(call, tuple(roles_matching(call.factors, dims, layout)))
        ends: Any = option and (option.operands[0], option.results[0])
        if not option or ends[near] is not layout:
            return None
        found.append(option)
        layout = ends[1 - near]
    return found if forward else found[::-1], layout


def _chunk_of(whole: Layout, chunked: Layout, aval: Aval, axis: Axis, steps_back: int, point: Point) -> BlockSubset:
    """Where, in this device's block of `whole`, the `chunked` block of the device `steps_back` before it lies."""
    owner = list(point)
    owner[axis.position] = (point[axis.position] - steps_back) % axis.size
    dims = zip(whole.dims, chunked.dims)
    places = [blocks.shared(a, point, b, point if a == b else tuple(owner))[0] for a, b in dims]
    return BlockSubset(places, blocks.local_shape(whole, point), aval.device)


class _MatmulRing(Lowering):
    """The steps for one matmul, cut along `dim` of its result as `chunked` cuts that of the operand or the result."""

    def __init__(self, matmul: Any, axis: Axis, dim: int, chunked: Layout) -> None:
        super().__init__()
        self.matmul, self.axis, self.dim, self.chunked = matmul, axis, dim, chunked
        self.out: Slot = matmul.makes[0]

    def apply(self, name: str, make: Callable[[Point], Any], ins: Sequence[Slot], out: Slot, flops: int = 0) -> Slot:
        recipe = self.matmul.strategy, self.axis, self.dim, self.chunked, name, len(self.steps)
        self.steps.append(Apply(tuple(ins), (out,), self.matmul.origin, name, make, flops, recipe))
        return out

    def chunk_slot(self) -> Slot:
        """For one chunk of the result, which differs from device to device."""
        shape = list(map(blocks.largest_extent, self.out.layout.dims))
        shape[self.dim] //= self.axis.size
        layout = Layout.whole(shape, in_mesh_order(self.out.layout.axes, [self.axis]))
        return Slot(layout, Aval.contiguous(shape, self.out.aval.dtype, self.out.aval.device, layout.varying))

    def passed_on(self, slot: Slot, origin: Origin) -> Slot:
        pairs = frozenset((place, (place + 1) % self.axis.size) for place in range(self.axis.size))
        return self.move(slot, permute(slot.layout, (self.axis,), pairs), origin)

    def viewed(self, slot: Any, views: Sequence[Strategy]) -> Slot:
        for view in views:
            (slot,) = self.compute(view, [slot], self.matmul.origin)
        return slot

    def multiply(self, make: Callable[[Point], Any], operand: Slot) -> Slot:
        ins = [operand if index == self.dim else slot for index, slot in enumerate(self.matmul.ins)]
        return self.apply("mm", make, ins, self.chunk_slot(), self.matmul.strategy.flops // self.axis.size)

    def join(self, out: Slot, chunks: Sequence[Slot], chunk_at: Callable[[int, Point], BlockSubset]) -> None:
        def make(point: Point) -> Callable[..., Tensor]:
            regions = [chunk_at(turn, point) for turn in range(len(chunks))]
            shape = blocks.local_shape(out.layout, point)

            def joined(*pieces: Tensor) -> Tensor:
                block = out.aval.block(shape)
                for region, piece in zip(regions, pieces):
                    region.write(block, piece, add=False)
                return block

            return joined

        self.apply("join", make, chunks, out)

    def gather(self, gather: Reshard, views: Sequence[Strategy]) -> None:
        (piece,), (gathered,) = gather.reads, gather.makes
        pieces, chunks = [], []
        for turn in range(self.axis.size):
            pieces.append(piece)
            if turn + 1 < self.axis.size:
                piece = self.passed_on(piece, gather.origin)
            chunks.append(self.multiply(lambda _: torch.mm, self.viewed(pieces[-1], views)))
        dims = [self.chunked.dims[dim] if dim == self.dim else own for dim, own in enumerate(self.out.layout.dims)]
        self.join(self.out, chunks, partial(_chunk_of, self.out.layout, Layout.of(dims), self.out.aval, self.axis))
        self.join(gathered, pieces, partial(_chunk_of, gathered.layout, pieces[0].layout, gathered.aval, self.axis))

    def scatter(self, scatter: Reshard, views: Sequence[Strategy]) -> None:
        operand = self.matmul.ins[self.dim]
        cut = Layout.of(
            self.chunked.dims[dim] if dim == self.dim else own for dim, own in enumerate(operand.layout.dims)
        )

        def make(turn: int, point: Point) -> Callable[[Tensor, Tensor], Tensor]:
            read = _chunk_of(operand.layout, cut, operand.aval, self.axis, turn, point).read
            return (lambda a, b: torch.mm(a, read(b))) if self.dim else lambda a, b: torch.mm(read(a), b)

        # A sum starts one place after its owner and arrives there last.
        total = self.multiply(partial(make, 1), operand)
        for turn in range(2, self.axis.size + 1):
            received, addend = self.passed_on(total, scatter.origin), self.multiply(partial(make, turn), operand)
            last = Slot(self.chunked, self.out.aval) if turn == self.axis.size else self.chunk_slot()
            total = self.apply("add", lambda _: torch.add, [received, addend], last)
        self.viewed(total, views)
        self.steps[-1] = attrs.evolve(self.steps[-1], outs=scatter.outs)


def _pays(collective: Reshard, matmul: Compute, cut: int, cost: Cost) -> bool:
    """A ring hides all but one chunk of the shorter of the two, and adds a round and a few ops for each chunk."""
    (axis,), move = collective.move.axes, collective.move
    on_the_link = cost.on_the_wire(move, collective.itemsize)
    hidden = cost.hardware.overlap * min(on_the_link, matmul.time(cost)) * (axis.size - 1) / axis.size
    rereads = (axis.size - 1) * matmul.reads[1 - cut].bytes
    return hidden > axis.size * (axis.latency + 2 * cost.op(0)) + cost.op(2 * matmul.makes[0].bytes + rereads)


def with_rings(program: Partitioned, cost: Cost) -> Partitioned:
    steps = program.steps
    at = {step: position for position, step in enumerate(steps)}
    producer = {slot: step for step in steps for slot in step.makes}
    readers = defaultdict(list)
    for step in steps:
        for slot in step.reads:
            readers[slot].append(step)
    work = list(itertools.accumulate((step.flops for step in steps), initial=0))
    replaced: dict[Step, list[Step]] = {}

    def ring(collective: Reshard, matmul: Any, views: list[Any], gathers: bool, dim: int | None) -> _MatmulRing | None:
        (axis,), move = collective.move.axes, collective.move
        split = move.source if gathers else move.target
        involved = (move.source, move.target, *(slot.layout for slot in (*matmul.reads, *matmul.makes)))
        if matmul in replaced or split.partial or not all(map(is_even, involved)):
            return None
        if set(move.source.split) ^ set(move.target.split) != {axis} or not (
            carried := _carried(views, split, gathers)
        ):
            return None
        cut = next(d for d in range(2) if axis in axes_of(carried[1].dims[d]))
        if dim not in (None, cut):  # the gathered dim is the one that is summed over
            return None
        if not _pays(collective, matmul, cut, cost):
            return None
        made = _MatmulRing(matmul, axis, cut, carried[1])
        (made.gather if gathers else made.scatter)(collective, carried[0])
        return made

    for step in steps:
        if not isinstance(step, Reshard) or len(step.move.axes) != 1 or not step.communicates:
            continue
        views: list[Any] = []
        if step.move.kind == "all_gather":
            slot = step.makes[0]
            while readers[slot] and _only_rearranges(readers[slot][0]):
                views.append(readers[slot][0])
                slot = views[-1].makes[0]
            matmul, ready = next(iter(readers[slot]), None), at.get(producer.get(step.reads[0]), -1)  # type: ignore[arg-type]
            if matmul and _is_matmul(matmul) and work[at[matmul]] == work[ready + 1]:
                early = [
                    r for s in (step, *views) for r in readers[s.makes[0]] if at[r] < at[matmul] and r not in views
                ]
                if (
                    len(set(matmul.reads)) == 2
                    and not early
                    and (made := ring(step, matmul, views, True, matmul.ins.index(slot)))
                ):
                    replaced |= {step: [], matmul: [*made.steps, *views]} | {view: [] for view in views}
        elif step.move.kind == "reduce_scatter":
            slot = step.reads[0]
            while len(readers[slot]) == 1 and _only_rearranges(producer.get(slot)):
                views.insert(0, producer[slot])
                slot = views[0].reads[0]
            matmul, needed = producer.get(slot), min(map(at.__getitem__, readers[step.makes[0]]), default=len(steps))
            exposed = matmul and _is_matmul(matmul) and len(readers[slot]) == 1 and work[needed] == work[at[matmul] + 1]
            if exposed and matmul and (made := ring(step, matmul, views, False, None)):
                replaced |= {step: [], matmul: made.steps} | {view: [] for view in views}
    if not replaced:
        return program
    rewritten = [new for step in steps for new in replaced.get(step, (step,))]
    return program._replace(steps=without_dead_steps(rewritten, program.outputs))
