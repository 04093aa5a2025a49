"""One trace of a function that runs in stages: its plan for each placing of the weights, and the way to run it."""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardfn._dtensor_core.capture.callbacks import running_call
from shardfn._dtensor_core.capture.capture import Capture
from shardfn._dtensor_core.guards.reads import Values
from shardfn._dtensor_core.host import dispatcher, swaps
from shardfn._dtensor_core.host.origin import warn
from shardfn._dtensor_core.jit.cache import remember
from shardfn._dtensor_core.jit.entry import Entry, warn_of_gathers
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.lowering.fit import Program, collector_paused, fit
from shardfn._dtensor_core.lowering.steps import steps_within
from shardfn._dtensor_core.pipelines.assembly import Assembly
from shardfn._dtensor_core.pipelines.executable import StagedExecutable
from shardfn._dtensor_core.pipelines.fitting import Assemble, fitted
from shardfn._dtensor_core.pipelines.loops import Loops
from shardfn._dtensor_core.pipelines.markers import count_markers, with_markers
from shardfn._dtensor_core.pipelines.schedules import Schedule
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.primitives.in_place import take_over
from shardfn._dtensor_core.runtime import progress
from shardfn._dtensor_core.tensor.cell import Sharded
from shardfn._dtensor_core.turns.batch import Batch, batch_for
from shardfn.errors import ShardingError


class Staging(NamedTuple):
    axis: str
    schedule: str
    chunks: int

    def on(self, rows: int, microbatches: int) -> Schedule:
        schedule = Schedule(self.schedule, rows, microbatches, self.chunks)
        schedule.check()
        return schedule


class _NoGradient(torch.autograd.Function):
    """Stands in the history of a result that would have one on one device, so that no gradient is lost in silence."""

    @staticmethod
    def forward(ctx: Any, name: str, anchor: Tensor, result: Tensor) -> Tensor:
        ctx.name_of_function = name
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise ShardingError(
            f"{ctx.name_of_function} runs in stages, so its results can't be differentiated. Call backward inside it."
        )


class Deal:
    """A trace cut into stages, given the `rows` on which some of its inputs are. Inputs go by their numbers."""

    def __init__(self, entry: "StagedEntry", declared: Collection[int], rows: Mapping[int, int]) -> None:
        self.entry, self.capture = entry, entry.traced
        self._given_rows = {at: row for at, row in rows.items() if at not in self.capture.input_owners}
        arguments = self.capture.graph.inputs[: len(entry.function.in_specs)]
        floats = (at for at, var in enumerate(arguments) if var.aval.shape and var.aval.dtype.is_floating_point)
        self._weights = declared, {*floats, *self._given_rows} - set(self.capture.input_owners)
        self._loops = self._loops_of(entry.program)
        self._cuts = self._loops.cuts(self._given_rows)
        homes = self._loops.homes(self._cuts, self._given_rows)
        self.homes = homes | {at: homes[owner] for at, owner in self.capture.input_owners.items() if owner in homes}
        """The stage of each weight, and of its gradient and its optimiser's state."""
        self.rows = {at: entry.schedule.row_of(stage) for at, stage in self.homes.items()}
        self.strays = [at for at in self.rows if rows.get(at) != self.rows[at]]
        self.warns = any(at in rows and at < len(arguments) for at in self.strays)

    def _loops_of(self, program: Program) -> Loops:
        entry = self.entry
        loops, markers = Loops(program, *self._weights, entry.schedule, entry.axis), count_markers(self.capture.graph)
        if not markers and loops.cutter.layers < entry.schedule.stages and entry.gives_up_passes():
            return self._loops_of(entry.program)
        loops.cutter.check(markers, entry.options.name)
        return loops

    def _options(self) -> Iterator[tuple[Assembly, Assemble]]:
        """Weights are gathered once a step, or else in each turn. They have the same homes either way."""
        yield self._option(self._loops, self._cuts)
        if lean := self.entry.lean_program:
            loops = self._loops_of(lean)
            yield self._option(loops, loops.cuts({at: self.rows[at] for at in self._loops.weights}))

    def _option(self, loops: Loops, cuts: Sequence[int]) -> tuple[Assembly, Assemble]:
        assemble = partial(Assembly, loops, homes=self.homes, owners=self.entry.output_owners)
        return assemble(loops.stages(cuts, self.homes)), assemble

    @cached_property
    def assembly(self) -> Assembly:
        options = self.entry.options
        with progress.doing(f"Scheduling {options.name}"), collector_paused():
            return fitted(self._options(), options.memory_limit or math.inf, options.name, options.recompute)

    @cached_property
    def executable(self) -> StagedExecutable:
        return StagedExecutable(self.assembly, self.entry.mesh, self.entry.options.name, self.entry.options.compile)

    def moved(self, at: int, tensor: Tensor) -> Tensor:
        """A copy of an input on its row, in the layout in which the program takes it."""
        spec = self.entry.program.unscheduled.inputs[at].layout.spec
        return placement.moved(tensor.detach(), self.entry.rows[self.rows[at]], spec)


class StagedEntry(Entry):
    """The function has been traced for the first row of `mesh`."""

    def __init__(self, mesh: Mesh, staging: Staging, *args: Any) -> None:
        super().__init__(*args)
        self.mesh, self.axis = mesh, mesh.axis(staging.axis)
        self.schedule = staging.on(self.axis.size, self.options.microbatches)
        self.rows = [mesh.select(**{staging.axis: row}) for row in range(self.axis.size)]
        self._row_numbers: dict[Mesh | None, int] = {row: number for number, row in enumerate(self.rows)}
        self._deals: dict[Hashable, Deal] = {}

    @property
    def traced(self) -> Capture:
        if self.capture is None:
            raise ShardingError(
                f"{self.options.name} can't be traced, so it can't be cut into stages: {self.obstacle}."
            )
        return self.capture

    @property
    def output_owners(self) -> Mapping[int, int]:
        """For each output that belongs beside an input, that input."""
        capture = self.traced
        rebound = enumerate(capture.rebound, len(capture.graph.outputs) - len(capture.rebound))
        return capture.output_owners | {new: old for old, new in capture.updates.items()} | dict(rebound)

    def declared_weights(self, inputs: Sequence[Tensor]) -> set[int]:
        first = len(self.function.in_specs)
        return {at for at, x in enumerate(inputs) if isinstance(x, nn.Parameter) or (at >= first and x.requires_grad)}

    @cached_property
    def _batch(self) -> Batch | None:
        graph, options = with_markers(self.traced.graph), self.options
        graph.reduce_dtype, graph.updates = options.reduce_dtype, {} if options.compile else self.traced.updates
        graph.is_compiled = options.compile
        self._graph = graph
        return batch_for(graph, self.likely_batches, options.microbatches, options.name, apart=True)

    def _planned(self, lean: bool) -> Program:
        name = self.options.name
        with progress.doing(f"Planning {name}: {len(self.traced.graph.nodes):,} ops"):
            graph = self._batch.in_turns(self.options.microbatches, lean) if self._batch else self._graph
            program = fit(graph, None, (), name)
        warn_of_gathers(list(steps_within(program.unscheduled.steps)))
        return program

    @cached_property
    def program(self) -> Program:
        """As if one row ran it all."""
        return self._planned(lean=False)

    @cached_property
    def lean_program(self) -> Program | None:
        return self._planned(lean=True) if self._batch and self._batch.has_split_weights else None

    def gives_up_passes(self) -> bool:
        """Have the function run whole, if barriers have split it into several passes and no deal is made yet."""
        if self._deals or self._batch is None or len(self._batch.passes.members) == 1:
            return False
        warn(
            f"{self.options.name} runs whole, not in {self.options.microbatches} microbatches: no dim of its inputs "
            f"has two rows on each device that stay apart through enough layers for {self.schedule.stages} stages. "
            "The result is the same, but one stage works at a time."
        )
        self._batch = None
        del self.program
        return True

    @property
    def settings(self) -> Mapping[str, str]:
        return {"the schedule": repr(self.schedule), "the memory limit": str(self.options.memory_limit)}

    def deal(self, inputs: Sequence[Tensor]) -> Deal:
        rows = tuple(self._row_numbers.get(placement.mesh_under(tensor)) for tensor in inputs)
        if rows not in self._deals:
            known = {at: row for at, row in enumerate(rows) if row is not None}
            remember(self._deals, rows, Deal(self, self.declared_weights(inputs), known))
        return self._deals[rows]

    def move_weights(self, deal: Deal, inputs: Sequence[Tensor]) -> None:
        """Move the parameters that the function closes over to their stages, in place, with all that they own."""
        declared = self.declared_weights(inputs) if deal.strays else set()
        for at in deal.strays:
            tensor, weight = inputs[at], self.traced.input_owners.get(at, at)
            if weight >= len(self.function.in_specs) and weight in declared and tensor.is_leaf:
                if not isinstance(tensor, Sharded) and swaps.is_held(tensor):
                    warn(
                        f"{self.options.name}: a view or a live autograd graph refers to a weight, so it can't move to "
                        "its stage, and each step copies it there. Delete those, or call shard_module first."
                    )
                    continue
                grad = tensor.grad
                take_over(tensor, deal.moved(at, tensor))
                if grad is not None:
                    tensor.grad = grad if any(grad is other for other in inputs) else deal.moved(at, grad)

    def run(self, values: Values, inputs: list[Tensor]) -> Any:
        capture, name = self.traced, self.options.name
        deal = self.deal(inputs)
        executable, numbers = deal.executable, capture.float_inputs(values) if capture.floats else {}
        if deal.warns:
            deal.warns = False
            warn(f"{name}: some weights are not on their stages, so each step moves them. Use place.")
        capture.drop_old_grads(values)
        self.move_weights(deal, inputs)
        with dispatcher.below_autograd(), running_call.holding(values):
            outputs: list[Tensor] = list(executable.forward(inputs, capture.updates, numbers))
        for at, is_differentiable in enumerate(capture.differentiable):
            if is_differentiable:
                outputs[at] = _NoGradient.apply(name, torch.empty(0, requires_grad=True), outputs[at])
        return self._finish(values, outputs, capture.views)
