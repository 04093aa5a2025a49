"""The C++ of loops and branches. It does what `regions.py` does, around the lines of the same bodies."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.lowering.partition import storages
from shardfn._dtensor_core.lowering.reuse import Overwrite, reuse_memory
from shardfn._dtensor_core.lowering.steps import Nested, Partitioned, Start, Step, Wait
from shardfn._dtensor_core.lowering.stretches import is_free_op
from shardfn._dtensor_core.runtime.backends.base import Backend, Blocks
from shardfn._dtensor_core.runtime.native.listing import Listing, span
from shardfn._dtensor_core.runtime.regions import Run, empty_blocks

MakeLines = Callable[[Listing, Partitioned], Run]
"""Gives the function that adds a body's lines to the listing, when it is called on fake blocks."""


def _in_line(body: Partitioned, carries: int) -> Partitioned:
    """The body with each collective as one step, and with writes into a part of a carry done in place."""
    steps: list[Step] = []
    for step in body.steps:
        if not isinstance(step, Wait):
            steps += step.bucket if isinstance(step, Start) else [step]
    # A graph takes its inputs to be distinct memory, and only views are taken again in the graph that reads them.
    hidden = [step for step in steps if step.is_view and not is_free_op(step)]
    owners = storages(steps)
    writable = set(body.inputs[:carries]) - {owners.get(slot) for step in hidden for slot in step.makes}
    for at, step in enumerate(reuse_memory(steps, body.outputs, writable)):
        if isinstance(step, Overwrite) and storages(steps[:at]).get(step.reads[0], step.reads[0]) in writable:
            steps[at] = step
    return body._replace(steps=steps)


def _flat(values: Sequence[Blocks]) -> list[Tensor]:
    return list(itertools.chain(*values))


def _strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size != 1]


@attrs.frozen
class RegionWriter:
    """Adds a loop or a branch to a listing."""

    listing: Listing
    backend: Backend
    make: MakeLines

    def write(self, step: Nested, ins: list[Blocks], results: list[Blocks] | None = None) -> list[Blocks]:
        """Unless `results` are given, they lie in the arena."""
        results = results or [empty_blocks(self.backend, slot) for slot in step.makes]
        with self._needing(_flat([*ins, *results])):
            (self._branch if step.region.is_branch else self._loop)(step, ins, results)
        return results

    @contextlib.contextmanager
    def _needing(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """The tensors keep their memory over all these lines, which may run again."""
        for tensor in tensors:
            self.listing.buffer(tensor)
        yield
        for tensor in tensors:
            self.listing.buffer(tensor)

    def _is_same(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors of one shape are the same memory."""
        forms = [(self.listing.buffer(t), t.storage_offset(), _strides(t), t.is_conj(), t.is_neg()) for t in (a, b)]
        return forms[0] == forms[1]

    def _deliver(self, blocks: Sequence[Tensor], targets: Sequence[Tensor], since: int) -> None:
        """A block that has a buffer to itself, made after the line `since`, is computed in its target's memory."""
        for block, target in zip(blocks, targets, strict=True):
            assert (block.shape, block.dtype) == (target.shape, target.dtype)
            buffer = self.listing.buffer(block)
            is_own = buffer.address is None and buffer.first > since and buffer.nbytes == block.nbytes
            fits = _strides(block) == _strides(target) and span(target) == target.nbytes
            if is_own and fits and not (block.is_conj() or block.is_neg()):
                buffer.address = self.listing.address(target)
            else:
                self.listing.copy(target, block)

    def _is_true(self, flag: Tensor) -> str:
        assert flag.dtype == torch.bool
        return f"*(bool *){self.listing.address(flag)}"

    def _branch(self, step: Nested, ins: list[Blocks], results: list[Blocks]) -> None:
        lines = self.listing.lines
        for head, body in zip((f"if ({self._is_true(ins[0][0])})", "else"), step.bodies):
            start = len(lines)
            lines.append(f"{head} {{")
            self._deliver(_flat(self.make(self.listing, _in_line(body, 0))(ins)), _flat(results), start)
            lines.append("}")

    def _variable(self, tensor: Tensor) -> tuple[str, Tensor]:
        """A pointer that starts at the tensor, and a tensor that lies wherever it points."""
        name = f"carry{len(self.listing.lines)}"
        self.listing.lines.append(f"char *{name} = {self.listing.address(tensor)};")
        return name, self.listing.like(tensor, name)

    def _row(self, whole: Tensor, trip: str) -> Tensor:
        address = f"{self.listing.address(whole)} + {trip} * {whole.stride(0) * whole.itemsize}"
        return self.listing.like(whole[0], address)

    def _loop(self, step: Nested, ins: list[Blocks], results: list[Blocks]) -> None:
        """A carry has two buffers, which change places after each trip, unless the body leaves it where it was."""
        listing, region, count = self.listing, step.region, step.region.carries
        lasts = _flat(results[:count])
        for last, first in zip(lasts, _flat(ins[:count])):
            listing.copy(last, first)
        if region.length == 0:
            return
        names, blocks = zip(*map(self._variable, lasts)) if lasts else ((), ())
        rest = iter(blocks)
        carry = [[next(rest) for _ in held] for held in results[:count]]
        start, trip = len(listing.lines), f"trip{len(listing.lines)}"
        if region.length is None:
            head = f"while ({self._is_true(blocks[0])})"
        elif region.reverse:
            head = f"for (int64_t {trip} = {region.length - 1}; {trip} >= 0; {trip}--)"
        else:
            head = f"for (int64_t {trip} = 0; {trip} < {region.length}; {trip}++)"
        listing.lines.append(f"{head} {{")

        scanned = [[self._row(block, trip) for block in ins[at]] for at in region.sliced]
        rows, touched = [self._row(block, trip) for block in _flat(results[count:])], listing.bytes_touched
        made = _flat(
            self.make(listing, _in_line(step.bodies[0], count))([*carry, *scanned, *ins[region.sliced.stop :]])
        )
        moved = [at for at, block in enumerate(blocks) if not self._is_same(block, made[at])]
        spares = [listing.like(lasts[at]) for at in moved]
        for at, spare in zip(moved, spares):
            listing.buffer(spare).first = start
            listing.lines[start] = f"char *next_{names[at]} = {listing.address(spare)}; {listing.lines[start]}"
        nexts = [listing.like(lasts[at], f"next_{names[at]}") for at in moved]
        self._deliver([*(made[at] for at in moved), *made[len(blocks) :]], [*nexts, *rows], start)
        listing.lines += [f"std::swap({names[at]}, next_{names[at]});" for at in moved]
        listing.lines += [f"python.heed_signals({listing.bytes_touched - touched});", "}"]

        with self._needing(spares):
            for at in moved:
                listing.lines.append(f"if ({names[at]} != {listing.address(lasts[at])})")
                listing.copy(lasts[at], blocks[at])
