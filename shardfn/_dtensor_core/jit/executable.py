"""A program made ready to run: generated code, and the placing of its inputs and outputs."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.graph.graph import Graph, Var
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.lowering import traffic
from shardfn._dtensor_core.lowering.cotangents import without_cotangents
from shardfn._dtensor_core.lowering.fit import Program
from shardfn._dtensor_core.lowering.partition import storages
from shardfn._dtensor_core.lowering.reuse import reuse_memory
from shardfn._dtensor_core.lowering.schedule import schedule
from shardfn._dtensor_core.lowering.steps import Nested, Partitioned, Pause, Slot, Start, Step, collectives_in, taken_in
from shardfn._dtensor_core.runtime.backends import backend_of
from shardfn._dtensor_core.runtime.backends.base import Backend, Blocks
from shardfn._dtensor_core.runtime.backends.comparison import Subject
from shardfn._dtensor_core.runtime.backends.outside import skipped
from shardfn._dtensor_core.runtime.emit import emit
from shardfn._dtensor_core.runtime.inductor import compiled
from shardfn._dtensor_core.runtime.ranks import agreement
from shardfn._dtensor_core.tensor import rank_checks
from shardfn._dtensor_core.tensor.cell import Cell, Sharded, wrap
from shardfn._dtensor_core.tensor.eager.driver import draw_key, own_blocks
from shardfn._dtensor_core.tensor.eager.value import Kind, Value, kind_of, placed, value_of


def _transfers(steps: Sequence[Step]) -> int:
    """How many buckets the steps send, counting one trip of a loop without a count, and the busier branch."""
    ragged = sum(collective.is_estimate for collective in collectives_in(steps))
    inner = (s.trips * max(_transfers(body.steps) for body in s.bodies) for s in steps if isinstance(s, Nested))
    return sum(isinstance(step, Start) for step in steps) + ragged + sum(inner)


def runnable(
    mesh: Mesh,
    program: Partitioned,
    bucket_bytes: int,
    compile: bool,
    writable: Collection[Slot],
    updates: Mapping[Slot, Slot],
    *,
    consumed: Collection[Slot],
) -> tuple[Callable[..., Any], int]:
    """The function from the blocks of a phase's inputs to those of its outputs, and how many buckets it sends."""
    steps, inputs, outputs = program
    # In one process nothing overlaps, and a bucket would only keep every device's addends alive for longer.
    steps = schedule(steps, 0 if mesh.group is None else bucket_bytes, compile)
    if mesh.is_outside:
        return skipped(outputs), 0
    if compile:
        run = compiled(backend_of(mesh), steps, inputs, outputs)
    else:
        run = emit(
            backend_of(mesh), reuse_memory(steps, outputs, writable, updates), inputs, outputs, consumed=consumed
        )
    collectives = collectives_in(steps)

    def logged(blocks: list[Any]) -> Any:
        if traffic.logs:
            traffic.record(collectives)
        return run(blocks)

    return logged, _transfers(steps)


def drawn_keys(graph: Graph, backend: Backend) -> list[Tensor]:
    """The random keys of one call, the same on all ranks."""
    if not graph.keys:
        return []
    drawn = [draw_key(generator, var.aval.shape) for var, generator in graph.keys.items()]
    shared = backend.first_ranks(torch.cat([key.flatten() for key in drawn]))
    return list(map(Tensor.view_as, shared.split([key.numel() for key in drawn]), drawn))


def writable_blocks(tensor: Tensor, kind: Kind) -> Blocks:
    """The tensor's own memory if a program that takes this kind may update that, else a copy."""
    if isinstance(tensor, Sharded) and tensor._cell.link is None and not kind.layout.partial:
        own_blocks(tensor._cell)
        if (value := value_of(tensor)).kind is kind:
            return list(value.blocks)
    held = placed(tensor, kind.mesh, kind.layout, kind.aval.device).blocks
    return [block if block is tensor else block.clone() for block in held]


def holds(tensor: Tensor, blocks: Blocks) -> bool:
    """Whether these are the tensor's own blocks, as they are once a program has updated it in place."""
    own = tensor._cell.value.blocks if isinstance(tensor, Sharded) else [tensor]
    return len(own) == len(blocks) and all(map(operator.is_, own, blocks))


class Executable:
    """Its methods are called below autograd."""

    def __init__(self, program: Program, compile: bool) -> None:
        self.program, self.mesh, self.compile = program, program.graph.mesh, compile
        self.backend = backend_of(self.mesh)
        steps, self.inputs, outputs = program.unscheduled
        at = next((at for at, step in enumerate(steps) if isinstance(step, Pause)), None)
        self.forward_steps, self.backward_steps = steps[:at], [] if at is None else steps[at + 1 :]
        self.results, self.gradients = (outputs, []) if at is None else (list(steps[at].ins), outputs)
        self.cotangents = [] if at is None else steps[at].makes
        self.residuals = [slot for slot in taken_in(self.backward_steps, self.gradients) if slot not in self.cotangents]
        needed = set(taken_in(self.forward_steps, [*self.results, *self.residuals]))
        self.needed: list[Slot | None] = [slot if slot in needed else None for slot in self.inputs]
        self._donated = [at for at, slot in enumerate(self.inputs) if slot in program.donated]
        updates = program.graph.updates
        pairs = ((self.inputs[old], self.results[new]) for old, new in updates.items())
        self._updates = {old: new for old, new in pairs if new}
        self._written = updates if self._updates else {}
        self._only_read = [None if at in self._written else slot for at, slot in enumerate(self.needed)]
        self._backwards: dict[tuple[bool, ...], Backward] = {}
        self._kinds: dict[Slot, Kind] = {}

    def runner(
        self, steps: Sequence[Step], inputs: Sequence[Any], outputs: Sequence[Any], consumed: Any
    ) -> Callable[..., Any]:
        program, donated = Partitioned(list(steps), list(inputs), list(outputs)), self.program.donated
        run, transfers = runnable(
            self.mesh, program, self.program.bucket_bytes, self.compile, donated, self._updates, consumed=consumed
        )
        run = agreement.failing_together(self.mesh, run, transfers)

        def donating(blocks: list[Any], donated: Sequence[Sharded] = ()) -> Any:
            for tensor in donated:
                tensor._cell.value = Value(tensor._cell.value.kind, [])
                tensor._cell.writes += 1
                torch.autograd.graph.increment_version(tensor)
            return run(blocks)

        return donating

    @cached_property
    def _forward(self) -> Callable[..., Any]:
        return self.runner(self.forward_steps, self.needed, [*self.results, *self.residuals], self.program.donated)

    def blocks(self, tensor: Tensor | None, slot: Slot | None) -> Blocks | None:
        if tensor is None or slot is None:
            return None
        if isinstance(tensor, Sharded) and (value := value_of(tensor)).kind is self._kind(slot):
            return list(value.blocks)
        return list(placed(tensor, self.mesh, slot.layout, slot.aval.device).blocks)

    def _kind(self, slot: Slot) -> Kind:
        return self._kinds.get(slot) or self._kinds.setdefault(slot, kind_of(self.mesh, slot.aval, slot.layout))

    def tensors(self, slots: Sequence[Slot | None], held: Sequence[Blocks]) -> list[Any]:
        first = agreement.new_provenance(self.mesh)
        return [
            slot and wrap(Cell(Value(self._kind(slot), blocks, first and first + at)))
            for at, (slot, blocks) in enumerate(zip(slots, held))
        ]

    def forward(
        self, tensors: Sequence[Tensor], donated: Collection[int] = (), numbers: Mapping[Var, Tensor] | None = None
    ) -> tuple[list[Sharded], list[Blocks]]:
        """The results, and what `backward` will need. The `donated` inputs lose their blocks.

        An input that is updated in place stands for its own new value. `numbers` take the place of some of the graph's
        constants.
        """
        graph, run = self.program.graph, self._forward
        keys = drawn_keys(graph, self.backend)
        constants = {**graph.constants, **numbers} if numbers else graph.constants
        blocks = list(map(self.blocks, (*tensors, *constants.values(), *keys), self._only_read))
        for at in self._written:
            if slot := self.needed[at]:
                blocks[at] = writable_blocks(tensors[at], self._kind(slot))
        given_up = []
        for at in self._donated:  # the program writes into these, so what was not given up is copied
            tensor, held = tensors[at], blocks[at]
            if at in donated and isinstance(tensor, Sharded):
                given_up.append(tensor)
            if held and not (at in donated and isinstance(tensor, Sharded) and not tensor._cell.shared):
                blocks[at] = [block.clone() for block in held]
        held_after = run(blocks, given_up)
        updated = {
            new: tensors[old] for old, new in self._written.items() if holds(tensors[old], held_after[new] or [])
        }
        results = self.tensors([None if at in updated else slot for at, slot in enumerate(self.results)], held_after)
        for at, tensor in updated.items():
            results[at] = tensor
        return results, held_after[len(self.results) :]

    def backward(self, given: tuple[bool, ...]) -> "Backward":
        """The backward program for the case that just these of the cotangents exist."""
        if given not in self._backwards:
            self._backwards[given] = Backward(self, given)
        return self._backwards[given]


class Backward:
    """`reads` are the residuals that it needs, `aliased` the inputs whose memory those are, and `gives` the inputs
    that get a gradient.
    """

    def __init__(self, executable: Executable, given: tuple[bool, ...]) -> None:
        self._executable = executable
        self._cotangents = [slot if there else None for slot, there in zip(executable.cotangents, given)]
        present = set(filter(None, self._cotangents))
        self._steps, self._gradients, self.is_exact = without_cotangents(
            executable.backward_steps, set(executable.cotangents) - present, present, executable.gradients
        )
        needed, owners = set(taken_in(self._steps, self._gradients)), storages(executable.forward_steps)
        self.reads = [at for at, slot in enumerate(executable.residuals) if slot in needed]
        self._residuals = [executable.residuals[at] for at in self.reads]
        memory = {owners.get(slot, slot) for slot in self._residuals}
        inputs = executable.inputs[: len(executable.program.graph.inputs)]
        self.aliased = [at for at, slot in enumerate(inputs) if slot in memory]
        self.gives = [at for at, slot in enumerate(self._gradients[: len(inputs)]) if slot]

    @cached_property
    def _run(self) -> Callable[..., Any]:
        inputs = [*self._residuals, *self._cotangents]
        return self._executable.runner(self._steps, inputs, self._gradients, set(self._residuals))

    @cached_property
    def _subject(self) -> Subject:
        return Subject.of("a backward pass", agreement.collectives_facts(self._steps))

    def __call__(self, residuals: Mapping[int, Blocks], cotangents: Sequence[Tensor | None]) -> list[Sharded | None]:
        """The gradient of each input. It empties the lists in `residuals`, so that each is freed after its last use."""
        if (mesh := self._executable.mesh).group is not None:
            given = [(f"cotangent {at}", tensor) for at, tensor in enumerate(cotangents) if tensor is not None]
            rank_checks.compare_call(mesh, self._subject, given)
        seeds = map(self._executable.blocks, cotangents, self._cotangents)
        return self._executable.tensors(self._gradients, self._run([*(residuals[at] for at in self.reads), *seeds]))
