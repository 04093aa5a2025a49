"""Tracing one call: running the function on stand-ins under a watcher, and closing its graph."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardfn._dtensor_core.capture import optimizers, presence, spent
from shardfn._dtensor_core.capture.boundary import Arrival, Function, Roots, Spec
from shardfn._dtensor_core.capture.capture import Capture
from shardfn._dtensor_core.capture.class_tests import may_test_for_float
from shardfn._dtensor_core.capture.counters import Counters
from shardfn._dtensor_core.capture.optimizers import FirstState, Open
from shardfn._dtensor_core.capture.output_groups import groups_of
from shardfn._dtensor_core.capture.stand_ins import GRAD, HOOKS, Input, PassingObstacle, StandIns, var_of
from shardfn._dtensor_core.capture.template import Known, Template, TensorLeaf
from shardfn._dtensor_core.capture.trace import Trace, Untraceable, is_traced
from shardfn._dtensor_core.capture.traced_floats import Conversions, TracedFloats
from shardfn._dtensor_core.capture.views import View, views_among, whole_of
from shardfn._dtensor_core.graph.gradients import spread_gradient_marks
from shardfn._dtensor_core.graph.graph import Var
from shardfn._dtensor_core.graph.grouped_keys import group_keys
from shardfn._dtensor_core.graph.likenesses import restore_models
from shardfn._dtensor_core.graph.simplify import simplify
from shardfn._dtensor_core.graph.tiled_masks import tile_masks
from shardfn._dtensor_core.guards.events import unwatched, with_hooks_on
from shardfn._dtensor_core.guards.reads import Change, Values
from shardfn._dtensor_core.guards.watcher import Watcher
from shardfn._dtensor_core.host import ambient, autograd, dispatcher, functorch
from shardfn._dtensor_core.primitives import deferred_sums, placement
from shardfn._dtensor_core.rules.ops.primitives import hold
from shardfn._dtensor_core.tensor import stale_views
from shardfn._dtensor_core.tensor.aliasing import primitive
from shardfn._dtensor_core.tensor.cell import Sharded, root_of
from shardfn.errors import ShardingError
from shardfn.partition_spec import P


def _refuse(reason: str) -> None:
    raise Untraceable(reason)


def _held_pending(x: Tensor) -> Tensor:
    return primitive(hold, x, True)


class _NeedsPlainFloats(Exception):
    """The function may have told a traced float from a plain one, so it must be traced with fewer of them."""

    def __init__(self, opened: Open) -> None:
        self.opened = opened


def record(function: Function, roots: Roots, joint: bool, first: FirstState) -> "Recording":
    """Trace a call, with as many of its optimisers' numbers open as the function allows. Call it `alone`."""
    opened = Open.EVERYTHING
    while True:
        try:
            return with_hooks_on(Recording, function, roots, joint, opened, first)
        except _NeedsPlainFloats as retry:
            opened = retry.opened


class Recording:
    """Traces on construction, and undoes what the function did. `capture` is `None` if it meets an `obstacle`."""

    def __init__(self, function: Function, roots: Roots, joint: bool, opened: Open, first: FirstState) -> None:
        self._function, self._trace = function, Trace(function.mesh)
        pairs = zip(function.arguments(roots), function.in_specs)
        self._stand_ins = StandIns(self._trace, {id(tensor): spec for tensor, spec in reversed(list(pairs))})
        self.watcher = self._stand_ins.watcher = Watcher(roots, self._stand_ins, function.root_names)
        self._trace.older_objects = self.watcher.met
        self._floats = TracedFloats(self._trace)
        self._counters = Counters(self._floats, self._stand_ins, self._place_of)
        self._optimizers = optimizers.Optimizers(self._stand_ins, self._floats, self._counters, opened, first)
        self.formulas, self.hyperparameters = self._floats.formulas, self._optimizers.hyperparameters
        self.watcher.meet_optimizer, self.watcher.refuse = self._optimizers.meet, _refuse
        self.tensor_places = self._stand_ins.places
        self._capture = Capture(function, self.watcher, self._trace)
        self._used: list[Input] = []
        self._owners: dict[int, Input] = {}
        """By the number of an output."""
        self.capture: Capture | None = None
        self.obstacle = ""
        self.is_passing = False
        """Whether the obstacle will be gone at the next call."""
        try:
            self._run(roots, joint)
            self._trace.check_keys(function.source)
            restore_models(self._trace.graph)
            tile_masks(self._trace.graph)
            group_keys(self._trace.graph)
            simplify(self._trace.graph)
            spread_gradient_marks(self._trace.graph)
            self.capture = self._capture
        except Untraceable as obstacle:
            self.obstacle, self.is_passing = str(obstacle), isinstance(obstacle, PassingObstacle)
        except Exception as error:
            if self._floats.by_place:
                raise _NeedsPlainFloats(Open.COUNTERS if self.hyperparameters else Open.NOTHING) from error
            raise
        finally:
            self._optimizers.restore_unchanged_groups()
            self.watcher.meet_optimizer = None
            self.own_changes = self.watcher.changed_places()
            self.watcher.reads.undo(self.watcher.values)
            if cache := self.watcher.clear_caches_with(lambda tensor: is_traced(tensor, self._trace.graph)):
                self.capture, self.is_passing = None, True
                self.obstacle = f"it fills the cache of {cache} with a tensor, at {function.source}"
            is_void = self._may_have_told_floats_apart()
            if self.capture is None or is_void:
                self._optimizers.drop_made_state()
            self.first_state = first if self.capture and self._optimizers.lacked_state else FirstState.IGNORED
            """What has become of state that could be made ahead."""
            del self._stand_ins.watcher  # a cycle would keep the arguments alive
            del self._counters, self._optimizers
        if is_void:
            raise _NeedsPlainFloats(Open.COUNTERS)

    def _may_have_told_floats_apart(self) -> bool:
        return bool(self.hyperparameters) and (self._floats.was_text or may_test_for_float(self.watcher.codes.values()))

    @property
    def values(self) -> Values:
        """What the places held, and the results of the formulas."""
        return self.formulas.with_traced_results(self.watcher.values)

    def _refusal(self, reason: str) -> Untraceable:
        return Untraceable(reason, self._function.source)

    def _run(self, roots: Roots, joint: bool) -> None:
        stand_ins, capture = self._stand_ins, self._capture
        with (
            self._trace.recording(Conversions()),
            ambient.autocast(ambient.autocast_state()),
            stand_ins,
            self.watcher,
        ):
            given = [stand_ins.inputs[id(root)].tensor if id(root) in stand_ins.inputs else root for root in roots]
            try:
                with self._optimizers, optimizers.current.holding(self._optimizers), spent.noting() as passes:
                    value = self._function.call(tuple(given))
            except RuntimeError as error:
                if functorch.is_dead_replay(error):
                    raise self._refusal("it takes the vjp of a view whose base was written since") from None
                if dispatcher.is_subclass_of_a_wrapper(error):
                    raise ShardingError("A tensor subclass can't be made inside shard. Make it outside.") from error
                if self._named(passes) and not all(given.arrival.is_leaf for given in stand_ins.inputs.values()):
                    raise self._refusal("it may take a gradient through the history of an input") from None
                raise
            with unwatched():
                differentiates = any(node.origin.phase == "backward" for node in self._trace.graph.calls())
                self._optimizers.restore_unchanged_groups()
                self._check_inputs(differentiates)
                named = self._named(passes)
                if any(functorch.is_boxed(given.set_aside) for given in named):
                    raise self._refusal("it calls a pullback that was made before the call")
                starts = (given for given in stand_ins.inputs.values() if id(given.tensor) in passes.starts)
                self._trace.touched.update(given.cell for given in (*named, *starts))  # for their histories
                originals, outputs = self._close(roots, value)
                capture.differentiated_by = [at for at, given in enumerate(self._used) if given in named]
                for at, original in enumerate(originals):
                    capture.differentiable[at] &= not spent.reaches(original, passes.spent)
            # Derivatives of a function that differentiates are seldom asked for, and are traced when they are.
            if joint and any(capture.differentiable) and not differentiates:
                self._trace_backward(originals, outputs)
            capture.unrepeatable = self.watcher.unrepeatable

    def _named(self, passes: spent.BackwardUses) -> set[Input]:
        return {given for given in self._stand_ins.inputs.values() if id(given.tensor) in passes.named}

    def _place_of(self, given: Input) -> int:
        return self.watcher.met[id(given.original)]

    def _check_inputs(self, differentiates: bool) -> None:
        """Refuse what can't be done to an input again, and note what else of the inputs the function depends on."""
        met = [given for given in self._stand_ins.inputs.values() if id(given.original) in self.watcher.met]
        for given in met:
            if given.tensor._cell is not given.cell and not _is_rebound(given):
                raise self._refusal("it changes the shape or the storage of an input in place")
            if given.tensor.requires_grad != given.arrival.requires_grad and given.tensor.is_leaf:
                raise self._refusal("it changes the requires_grad of an input")
        uses_grads = self._trace.uses_grads
        if any(given.tensor is not given.leaf and given.leaf.grad is not None for given in met):
            raise self._refusal("its backward pass goes on into the graph of an argument")
        uses_grads |= any(given.has_new_grad or (given.grad and given.grad.cell.writes) for given in met)
        self._capture.uses_grads = uses_grads
        for given in met:
            if uses_grads and given.tensor is given.leaf:
                is_unread = self._trace.sets_grad_first.get(id(given.tensor))
                note = self.watcher.note_overwrite if is_unread else self.watcher.note
                note(self._place_of(given), GRAD, None, given.grad and given.grad.original)
            if differentiates and given.arrival.requires_grad:
                self.watcher.note(self._place_of(given), HOOKS, None, given.hooks)
        self._stand_ins.take_hooks_off()

    def _use_inputs(self) -> None:
        """Add the tensors that some op has taken to the graph's inputs."""
        taken = set(self._used)
        for given in self._stand_ins.inputs.values():
            is_used = given.cell in self._trace.touched or given.cell.writes or given.tensor._cell is not given.cell
            if is_used and given not in taken:
                self._used.append(given)
                self._capture.places.append(self._place_of(given))
        self._trace.graph.inputs = [given.source for given in self._used]

    def _use_arguments(self, roots: Roots) -> None:
        for tensor in self._function.arguments(roots):
            given = self._stand_ins.inputs[id(tensor)]
            self._capture.places.append(self._place_of(given))
            if given in self._used:  # passed twice: the second is an input that nothing reads
                given = Input(self._trace, Arrival(*given.arrival[:2], False, False, Tensor, None), None)
            self._used.append(given)

    def _close(self, roots: Roots, value: Any) -> tuple[list[Tensor], list[Tensor]]:
        """Give the graph its inputs and outputs. Returns the outputs, before and after they are placed."""
        capture, graph, lift = self._capture, self._trace.graph, self._trace.lift
        changes, specs = self.watcher.effects(), self._function.out_specs(value)
        floats = {id(number): place for place, number in self._floats.by_place.items()}
        known, returned = self.watcher.met | floats, list[TensorLeaf]()
        capture.results = Template(value, known, returned, keeps_identity=False)
        returned_specs = [None if leaf is None else specs[leaf] for _, leaf in returned]
        originals: list[Tensor] = [lift(tensor) for tensor, _ in returned]
        stale_views.check_outputs(originals)
        outputs = list(map(self._output, originals, returned_specs))
        self._use_arguments(roots)
        for tensor, stored in self._stored(changes, known, len(outputs)):
            originals.append(tensor)
            outputs.append(stored)
        self._use_inputs()
        bases = self._note_views(originals, returned_specs)
        capture.views = [view if view.output < len(returned) else self._as_stored(view) for view in capture.views]
        originals += bases
        outputs += [self._output(base, None) for base in bases]
        self._sort_writes()
        self._note_owners()
        capture.rebound = [at for at, given in enumerate(self._used) if _is_rebound(given)]
        for given in (self._used[at] for at in (*capture.written, *capture.rebound)):
            originals.append(given.tensor)
            outputs.append(self._as_input(given.tensor.detach() if given.tensor.is_leaf else given.tensor, given))
        capture.floats = self._floats.inputs
        first = len(outputs) - len(capture.written) - len(capture.rebound)
        capture.updates = {at: first + number for number, at in enumerate(capture.written)}
        capture.forward_places = len(self.watcher.values)
        capture.objects = list(self.watcher.met.values())
        capture.differentiable = [output.requires_grad and torch.is_grad_enabled() for output in outputs]
        graph.outputs = list(map(var_of, outputs))
        self._tie([var for var, spec in zip(graph.outputs, returned_specs) if not isinstance(spec, P)])
        return originals, outputs

    def _note_views(self, originals: Sequence[Any], specs: Sequence[Spec]) -> list[Tensor]:
        """Note the outputs that are views, and return the bases that must become outputs too."""
        capture = self._capture
        unmoved = {at: x.tensor for at, x in enumerate(self._used) if not x.is_moved and x.tensor._cell is x.cell}
        are_free = [not isinstance(spec, P) for spec in specs]
        are_free += [at not in self._owners for at in range(len(specs), len(originals))] + [False] * len(originals)
        capture.views, capture.bases_of = views_among(originals, are_free, unmoved)
        bases = [whole_of(originals[at]) for at in capture.bases_of]
        if not bases:
            return []
        capture.views, lacking = views_among([*originals, *bases], are_free, unmoved)
        # A stored view may need a layout of its own. When the function runs again, its inputs have other bases.
        barred = {root_of(x) for x in originals[len(specs) :] if isinstance(x, Sharded)}
        barred.update(root_of(given.tensor) for given in self._used if given.tensor.requires_grad)
        is_barred = any(root_of(originals[at]) in barred for at in capture.bases_of)
        if lacking or is_barred or any(map(placement.varying_axes, bases)):
            raise self._refusal("two of its results share memory, and neither is a plain view of the other")
        return bases

    def _as_stored(self, view: View) -> View:
        """A plain argument is placed on the mesh, but a view of any other plain tensor is stored as a plain view."""
        is_of_argument = 0 <= ~view.base < len(self._function.in_specs)
        return view._replace(may_be_plain=view.is_free and not is_of_argument)

    def _sort_writes(self) -> None:
        """The host updates an optimiser's counters, and the program every other input that is written."""
        capture, states = self._capture, self._optimizers.state_owners()
        for at, given in enumerate(self._used):
            if not given.cell.writes or _is_rebound(given):
                continue
            if id(given.original) in states and (place := self._counters.new_value(given)) is not None:
                capture.counters[at] = place
            else:
                capture.written.append(at)

    def _note_owners(self) -> None:
        capture, states = self._capture, self._optimizers.state_owners()
        numbers = {id(given.original): at for at, given in reversed(list(enumerate(self._used)))}
        owners = states | {id(given.grad.original): given.original for given in self._used if given.grad}
        for key, at in numbers.items():
            owner = None if at in capture.counters else numbers.get(id(owners.get(key)))
            if owner is not None and self._used[at].arrival.aval.shape == self._used[owner].arrival.aval.shape:
                capture.input_owners[at] = owner
        stored = ((at, numbers.get(id(given.original))) for at, given in self._owners.items())
        capture.output_owners = {at: owner for at, owner in stored if owner is not None}

    def _stored(self, changes: Sequence[Change], known: Known, first: int) -> list[tuple[Tensor, Tensor]]:
        """The tensors that the effects store, each with its output. `first` is the number of the first of these."""
        capture, found = self._capture, list[TensorLeaf]()
        capture.changed = [change.place for change in changes]
        capture.effects = Template(list(map(self.watcher.to_replay, changes)), known, found, True, capture.results)
        places = self.watcher.reads.places
        owners = {id(new): self.watcher.values[places[at].holder] for at, new in changes if places[at].access is GRAD}
        grads = set(owners)
        states = self._optimizers.state_owners()
        pairs = []
        for at, (stored, _) in enumerate(found, first):
            tensor = functorch.unwrapped(stored)  # it may have been stored under a transform that has ended
            if (parameter := states.get(id(tensor))) is not None:
                self._trace.graph.new_state.append(at)
                if not tensor.ndim and tensor.device.type == "cpu" and self._counters.formula(var_of(tensor)):
                    capture.plain_outputs.append(at)
                elif tensor.shape == parameter.shape and id(parameter) in self._stand_ins.inputs:
                    owners[id(tensor)] = parameter
            if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
                raise self._refusal("it makes a parameter that outlives it")
            if id(tensor) in owners and (known_owner := self._stand_ins.inputs.get(id(owners[id(tensor)]))):
                self._owners[at] = known_owner
            if id(tensor) in grads and deferred_sums.is_open():
                pairs.append((tensor, placement.linear(self._trace.lift(tensor), _held_pending, _held)))
            elif id(tensor) in owners:
                owner = self._stand_ins.inputs[id(owners[id(tensor)])]
                self._trace.touched.add(owner.cell)
                pairs.append((tensor, self._as_input(self._trace.lift(tensor), owner, pending=False)))
            else:
                pairs.append((tensor, self._output(self._trace.lift(tensor), None)))
        return pairs

    def _output(self, tensor: Tensor, spec: Spec) -> Tensor:
        if varying := [axis.name for axis in placement.varying_axes(tensor)]:
            raise ShardingError(f"A result varies over {varying}: it has escaped from shard_map. Return it from there.")
        how = placement.ToSpec(self._function.mesh, spec) if isinstance(spec, P) else _held
        return placement.linear(tensor, how, _held)

    def _as_input(self, tensor: Tensor, given: Input, pending: bool = True) -> Tensor:
        """`tensor` as an output in the layout of an input."""
        graph = self._trace.graph
        layout = graph.layouts.get(given.source)
        if layout is None:
            output = self._output(tensor, None)
            graph.ties.append((var_of(output), given.source))
            return output
        return self._output(tensor, (layout if pending else layout.pending(())).spec)

    def _tie(self, free_outputs: Sequence[Var]) -> None:
        """An `AUTO` input is taken to be fed next time by the first free output that looks like it."""
        graph = self._trace.graph
        alike: dict[Any, list[Var]] = defaultdict(list)
        for var in reversed(free_outputs):
            alike[var.aval.shape, var.aval.dtype].append(var)
        for var in graph.inputs:
            if var not in graph.layouts and (outputs := alike[var.aval.shape, var.aval.dtype]):
                graph.ties.append((outputs.pop(), var))

    def _gradient(self, grad: Tensor, given: Input) -> Tensor:
        if given.arrival.is_leaf and (deferred_sums.is_open() or given.arrival.owes_sum):
            return placement.linear(grad, _held_pending, _held)
        return self._as_input(grad, given, pending=False)

    def _writes(self) -> int:
        return sum(given.cell.writes for given in self._stand_ins.inputs.values())

    def _with_new_grads(self) -> set[Input]:
        return {given for given in self._stand_ins.inputs.values() if given.has_new_grad}

    def _trace_backward(self, originals: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        capture, graph = self._capture, self._trace.graph
        pause, ties = len(graph.nodes), len(graph.ties)
        live = [at for at, flag in enumerate(capture.differentiable) if flag]
        wanted = [given for given in self._used if given.arrival.requires_grad]
        with unwatched():
            groups = groups_of({at: originals[at] for at in live}, [given.tensor for given in wanted])
            seeds = [self._trace.input(var_of(outputs[at]).aval.dense(), None, "backward") for at in live]
            before, writes = self.watcher.reads.now(self.watcher.values), self._writes()
            with_new_grads = self._with_new_grads()
        try:
            with ambient.autocast(()):
                leaves = [given.leaf for given in wanted]
                grads = presence.pulled_back([outputs[at] for at in live], leaves, seeds)
        except (Untraceable, RuntimeError, ShardingError):
            # The forward pass is fine, and may be all that is wanted. The backward pass meets this again if it is run.
            del graph.nodes[pause:], graph.ties[ties:]
            return
        with unwatched():
            changes = self.watcher.effects(capture.forward_places) or self.watcher.reads.since(
                self.watcher.values, before
            )
            if changes or writes != self._writes():
                what = self.watcher.reads.path(changes[0].place) if changes else "a tensor that outlives it"
                raise self._refusal(f"its backward pass changes {what}")
            if self._with_new_grads() != with_new_grads:
                raise self._refusal("its backward pass writes the .grad of an input")
            found = {
                given: var_of(self._gradient(grad, given)) for given, grad in zip(wanted, grads) if grad is not None
            }
            self._use_inputs()
            by_input = dict(zip(wanted, grads))
            flags = presence.flags_of(map(by_input.get, self._used))
            flag_vars = [var_of(self._output(flag, P())) for flag in flags.values()]
        capture.groups, capture.flagged, capture.has_flags = groups, list(flags), bool(self._trace.flags)
        graph.pause, graph.cotangents = pause, list(map(var_of, seeds))
        graph.gradients = [*map(found.get, self._used), *flag_vars]
        graph.ties += zip((var_of(outputs[at]) for at in live), graph.cotangents)


def _held(x: Tensor) -> Tensor:
    """Leaves the layout to the planner, without a pending sum."""
    return primitive(hold, x, False)


def _is_rebound(given: Input) -> bool:
    """Whether the function has assigned a value like the old one to the input's `.data`."""
    tensor, aval = given.tensor, given.arrival.aval
    is_alike = (tensor.shape, tensor.dtype) == (aval.shape, aval.dtype) and autograd.version(tensor) == given.version
    return tensor._cell is not given.cell and is_alike
