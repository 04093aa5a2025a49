"""One trace of a `shard`ed function: the calls that it serves, its plan, and the way to run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfn._dtensor_core.capture import exclusion
from shardfn._dtensor_core.capture.boundary import Function, Roots, has_grad_slot, signature
from shardfn._dtensor_core.capture.callbacks import running_call
from shardfn._dtensor_core.capture.optimizers import FirstState
from shardfn._dtensor_core.capture.recording import Recording
from shardfn._dtensor_core.capture.rerun import Rerun
from shardfn._dtensor_core.capture.stand_ins import can_stand_in
from shardfn._dtensor_core.capture.views import View
from shardfn._dtensor_core.graph.graph import Var
from shardfn._dtensor_core.guards.events import report_guard
from shardfn._dtensor_core.guards.reads import Values
from shardfn._dtensor_core.host import autograd, dispatcher, functorch
from shardfn._dtensor_core.host.ambient import RandomState
from shardfn._dtensor_core.host.history import is_computed_from
from shardfn._dtensor_core.jit.executable import Executable, holds
from shardfn._dtensor_core.jit.invocation import Caller, Derivatives, Invocation
from shardfn._dtensor_core.jit.joint import run_joint
from shardfn._dtensor_core.lowering.fit import Program
from shardfn._dtensor_core.lowering.steps import Compute, Reshard, Step, steps_within
from shardfn._dtensor_core.lowering.turn_fitting import fit_in_turns
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.runtime import progress
from shardfn._dtensor_core.tensor.cell import Sharded, root_of
from shardfn._dtensor_core.tensor.dispatch import warn_of_gather
from shardfn._dtensor_core.transforms import staged


class Options(NamedTuple):
    name: str
    compile: bool
    fullgraph: bool
    memory_limit: float | None
    recompute: bool = True
    reduce_dtype: torch.dtype | None = None
    derived: bool = False
    """The function is a transform of another."""
    microbatches: int = 1


def _storage(tensor: Tensor) -> Hashable:
    return root_of(tensor) if isinstance(tensor, Sharded) else tensor.untyped_storage().data_ptr() or id(tensor)


def _outline(tensor: Tensor) -> Hashable:
    """All that a function can have seen of a tensor that no op took."""
    return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.device


def _write_back(tensor: Tensor, value: Tensor) -> None:
    """The program may have written the new value into the tensor's own memory already."""
    if value is tensor or (isinstance(value, Sharded) and holds(tensor, value._cell.value.blocks)):
        torch.autograd.graph.increment_version(tensor)
        if isinstance(tensor, Sharded):
            tensor._cell.writes += 1
        return
    with torch.set_grad_enabled(value.requires_grad):
        tensor.copy_(value)


def warn_of_gathers(steps: Sequence[Step]) -> None:
    moves = (step for step in steps if isinstance(step, Reshard) and step.move.axes)
    gathered = {step.makes[0] for step in moves if step.move.kind != "all_reduce"}
    for step in steps:
        if isinstance(step, Compute) and not gathered.isdisjoint(step.reads):
            call = step.strategy.call
            if not call.has_rule:
                warn_of_gather(call.op)
            elif call.factors.splittable and not step.flops:  # the plan may gather ahead of a cheap op
                gathered.update(step.makes)


def _why_single_use(recording: Recording) -> str:
    """Why a trace can serve no other call than its own, or nothing."""
    capture = recording.capture
    if capture is None:
        return recording.obstacle if recording.is_passing else ""
    if recording.first_state is FirstState.NOTED:  # a rank that alone has asked for a plan must run what the others do
        return "an optimiser has no state yet"
    if capture.unrepeatable:
        return f"it calls {capture.unrepeatable}"
    if made := capture.effects.single_use or capture.results.single_use:
        return f"each call makes a {made} that outlives it"
    return recording.watcher.unsettled and f"{recording.watcher.unsettled} changes while it runs"


class Entry:
    """`capture` is `None` if the function can't be traced, and `obstacle` then says why."""

    def __init__(
        self,
        function: Function,
        options: Options,
        recording: Recording,
        donated: Collection[int],
        make_caller: Callable[[], Caller],
    ) -> None:
        self.function, self.options, self.donated, self._make_caller = function, options, donated, make_caller
        self.capture, self.obstacle, self.reads = recording.capture, recording.obstacle, recording.watcher.reads
        self.is_passing, self.has_served_again = recording.is_passing, False
        self.unrepeatable = self.capture.unrepeatable if self.capture else ""
        self.single_use = _why_single_use(recording)
        self._own_changes = recording.own_changes
        self._guard = recording.watcher.guard(any_value=recording.hyperparameters)
        self._formulas, self.open_places = recording.formulas, recording.hyperparameters
        """Those of the numbers that may change from call to call, such as a learning rate."""
        values, used = recording.values, self.capture.places if self.capture else []
        arguments, taken = set(used[: len(function.in_specs)]), set(used)
        hidden = [place for place in recording.tensor_places if place not in arguments] if self.capture else []
        self._described: list[tuple[int, Callable[[Any], Hashable]]] = [
            (place, signature if place in taken else _outline if can_stand_in(values[place]) else type)
            for place in hidden
        ]
        if self.capture and self.capture.graph.reads_storage:
            self._described += [(place, lambda t: functorch.unwrapped(t).storage_offset()) for place in used]
        self._facts = self._facts_of(values)
        on_meta = (place for place in used if place not in arguments and values[place].is_meta)
        self.closed_over_meta = next((self.reads.path(place) or "one that it closes over" for place in on_meta), "")
        """The path of a closed-over meta tensor, if there is one."""
        self.mesh = function.mesh
        """Of all the devices that take part in a call."""

    def _facts_of(self, values: Values) -> list[Hashable]:
        return [describe(values[place]) for place, describe in self._described]

    def match(self, roots: Roots) -> Values | None:
        """What the places hold for this call, if the trace serves it."""
        if (values := self._guard(roots)) is None:
            return None
        report_guard(self.reads.places, values)
        evaluated = self._formulas.evaluated(values) if self._facts_of(values) == self._facts else None
        return evaluated if isinstance(evaluated, list) else None

    def difference(self, roots: Roots) -> tuple[str, bool]:
        """A place for which the trace doesn't serve this call, and whether the function itself has changed it."""
        if (values := self._guard(roots)) is None:
            places = self._guard.differences(roots)
        else:
            facts = zip(self._described, self._facts_of(values), self._facts)
            places = [place for (place, _), new, old in facts if new != old]
            places += [] if places or not isinstance(place := self._formulas.evaluated(values), int) else [place]
        own = list(filter(self._is_own_change, places))
        return self.reads.path([*own, *places, 0][0]) or "which of its objects are the same object", bool(own)

    def _is_own_change(self, at: int) -> bool:
        while at and at not in self._own_changes:
            holder = self.reads.places[at].holder
            at = self.reads.places[holder].holder if self.reads.places[holder].access.copies else holder
        return bool(at)

    def inputs(self, values: Values) -> list[Tensor]:
        """Those of the graph, or of a function that runs op by op its arguments."""
        if self.capture is None:
            return list(self.function.arguments(values[0]))
        return [functorch.unwrapped_if_dead(values[place]) for place in self.capture.places]

    @property
    def settings(self) -> Mapping[str, str]:
        """What the ranks must agree on besides the program."""
        return {}

    @property
    def likely_batches(self) -> list[Var]:
        """The arguments, the last first: weights come before a batch, if they are passed at all."""
        assert self.capture
        return self.capture.graph.inputs[: len(self.function.in_specs)][::-1]

    @cached_property
    def program(self) -> Program:
        assert self.capture
        donated = () if any(self.capture.differentiable) else set(self.donated) - set(self.capture.written)
        graph, options = self.capture.graph, self.options
        graph.reduce_dtype, graph.is_compiled = options.reduce_dtype, options.compile
        if not any(self.capture.differentiable) and not options.compile:
            graph.updates = self.capture.updates
        with progress.doing(f"Planning {options.name}: {len(graph.nodes):,} ops"):
            likely, limit = self.likely_batches, options.memory_limit
            program = fit_in_turns(graph, likely, options.microbatches, limit, donated, options.name, options.recompute)
        warn_of_gathers(list(steps_within(program.unscheduled.steps)))
        return program

    @cached_property
    def executable(self) -> Executable:
        assert self.capture
        return Executable(self.program, self.options.compile)

    @cached_property
    def _derivatives(self) -> Derivatives:
        return Derivatives(self._make_caller)

    def needs_history(self, inputs: Sequence[Tensor]) -> bool:
        """The graph takes its inputs to be independent, which matters once it takes a gradient by one of them."""
        assert self.capture
        return is_computed_from(inputs, [inputs[at] for at in self.capture.differentiated_by])

    def may_skip_a_hook(self, inputs: Sequence[Tensor]) -> bool:
        """Where the program gives an input no gradient, torch would still call its hooks, with `None`."""
        assert self.capture
        hooks = (hook for at in self.capture.flagged for hook in autograd.gradient_hooks(inputs[at]))
        return not all(map(placement.is_own_hook, hooks))

    def writes_an_alias(self, inputs: Sequence[Tensor]) -> bool:
        """The graph takes its inputs to be distinct, which matters once one of them is written."""
        assert self.capture
        written = [*self.capture.written, *self.capture.counters]
        if not written or len(set(map(_storage, inputs))) == len(inputs):
            return False
        counts = Counter(map(_storage, {id(tensor): tensor for tensor in inputs}.values()))
        return any(counts[_storage(inputs[at])] > 1 for at in written)

    def _invocation(self, values: Values) -> Invocation:
        capture = self.capture
        assert capture
        keys = capture.graph.keys
        random = RandomState(list(filter(None, keys.values()))) if keys else None
        rerun = Rerun(capture.reads, values, capture.places, capture.forward_places)
        return Invocation(capture, rerun, self._derivatives, random)

    def run_transformed(self, values: Values) -> Any:
        invocation = self._invocation(values)
        return self._finish(values, staged.apply(invocation.staged, invocation.random, self.inputs(values)))

    def run(self, values: Values, inputs: list[Tensor]) -> Any:
        capture = self.capture
        assert capture
        numbers = capture.float_inputs(values) if capture.floats else {}
        views = () if self.options.derived else capture.views
        if not any(capture.differentiable):
            executable = self.executable
            capture.drop_old_grads(values)
            with dispatcher.below_autograd(), running_call.holding(values):
                outputs: Sequence[Tensor] = executable.forward(inputs, self._donations(inputs), numbers)[0]
            return self._finish(values, outputs, views)
        for tensor in inputs:
            if has_grad_slot(tensor) and isinstance(tensor, Sharded):
                placement.watch(tensor)
        # What is written back must not be what the backward pass reads.
        for at in (*capture.written, *capture.rebound, *capture.counters):
            inputs[at] = inputs[at].clone()
        return self._finish(values, run_joint(self.executable, self._invocation(values), inputs, numbers), views)

    def _donations(self, inputs: Sequence[Tensor]) -> set[int]:
        """Only a sharded tensor that is no view, and is passed once, can give up its blocks."""
        if not self.donated:
            return set()
        counts = Counter(root_of(t) for t in inputs if isinstance(t, Sharded))
        return {at for at in self.donated if isinstance(t := inputs[at], Sharded) and counts[t._cell] == 1}

    def _finish(self, values: Values, outputs: Iterable[Tensor], views: Iterable[View] = ()) -> Any:
        """Do what the function does to its surroundings, and give its result."""
        capture, outputs = self.capture, list(outputs)
        assert capture
        exclusion.wait_for_traces(values[place] for place in capture.places)
        for at in capture.plain_outputs:
            outputs[at] = placement.gathered(outputs[at])
        for at, output in capture.updates.items():
            _write_back(values[capture.places[at]], outputs[output])
        for at, place in capture.counters.items():
            values[capture.places[at]].fill_(values[place])
        for view in views:
            base = outputs[view.base] if view.base >= 0 else values[capture.places[~view.base]]
            outputs[view.output] = view.taken_from(base, outputs[view.output])
        rest, made = iter(outputs[capture.results.tensor_count :]), dict[int, Any]()
        stored = capture.effects.rebuilt(rest, values, made) if capture.changed else ()
        for at, value in zip(capture.rebound, outputs[len(outputs) - len(capture.rebound) :]):
            tensor = values[capture.places[at]]
            tensor.data = placement.placed_like(value.detach(), tensor)
        for place, value in zip(capture.changed, stored):
            capture.reads.replay(values, place, value)
        return capture.results.rebuilt(iter(outputs), values, made)  # last: it may be a container that has changed
