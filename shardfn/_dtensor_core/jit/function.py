"""A `shard`ed function: finding or making the trace for a call, and running it."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardfn._dtensor_core.capture import exclusion
from shardfn._dtensor_core.capture.boundary import Arrival, Function, Roots, Spec, constant_key, signature
from shardfn._dtensor_core.capture.optimizers import FirstState
from shardfn._dtensor_core.capture.recording import record
from shardfn._dtensor_core.host import dispatcher, functorch, trees
from shardfn._dtensor_core.host.ambient import autocast_state, kernel_choices
from shardfn._dtensor_core.host.origin import user_line
from shardfn._dtensor_core.jit.cache import Match, Signature, TraceCache
from shardfn._dtensor_core.jit.entry import Entry, Options
from shardfn._dtensor_core.jit.fingerprint import Fingerprints
from shardfn._dtensor_core.jit.inline import run_inline
from shardfn._dtensor_core.layout.mesh import Mesh, NamedSharding
from shardfn._dtensor_core.layout.spec_trees import Leaf, argument_specs, splittable, warn_if_unapplied, with_specs
from shardfn._dtensor_core.lowering.fit import device_memory
from shardfn._dtensor_core.primitives import deferred_sums, placement
from shardfn._dtensor_core.primitives.specs import ambient_mesh, note_mesh, resolved
from shardfn._dtensor_core.runtime import progress
from shardfn._dtensor_core.runtime.ranks.agreement import peers_on
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.dispatch import fx_refusal
from shardfn._dtensor_core.tensor.surroundings import is_staged
from shardfn._dtensor_core.transforms.varying import backward_code_watched
from shardfn.errors import ShardingError
from shardfn.partition_spec import AUTO, P


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", None) or getattr(getattr(fn, "func", None), "__name__", type(fn).__name__)


def parameter_names(fn: Callable[..., Any]) -> list[str]:
    """Those of the parameters that can be passed by position, as far as the function has a signature."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def implied_mesh(specs: Any, values: Sequence[Any]) -> Mesh | None:
    """The mesh that the specs name, else the ambient one, or that of a sharded argument."""
    named = (spec.mesh for spec in trees.leaves(specs) if isinstance(spec, NamedSharding))
    own = filter(None, (placement.mesh_under(value) for value in values if isinstance(value, Tensor)))
    return next(named, None) or ambient_mesh() or next(own, None)


def no_mesh(where: str) -> ShardingError:
    return ShardingError(f"{where} has no mesh. Pass mesh=..., call set_mesh(mesh), or give it a sharded argument.")


def mesh_for(mesh: Mesh | None, specs: Any, values: Sequence[Any], where: str) -> Mesh:
    """The mesh given, or else the one that the call implies."""
    if (mesh := mesh or implied_mesh(specs, values)) is None:
        raise no_mesh(where)
    note_mesh(mesh)
    return mesh


class Arguments:
    """The arguments of one call, flattened."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.leaves = [*args, *kwargs.values()]
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.key: Hashable = (len(args), *kwargs)
        """Of the arguments' structure."""
        if len(self.tensors) < len(self.leaves):
            self.leaves, structure = trees.flatten((args, kwargs))
            self.tensors, self.key = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)], structure.key
        self.roots = (fn, *args, *kwargs.values(), *self.tensors)
        self.mesh: Mesh | None = None
        """The one that the call implies, once a function that has none of its own has looked for it."""

    def donated(self, given: Sequence[int | str], where: str) -> list[int]:
        """Which of the tensors are in the arguments with these positions or names, however those are passed."""
        if not given:
            return []
        count, names = len(self.args), dict(enumerate(parameter_names(self.fn)))
        numbers = [number for number in given if isinstance(number, int)]
        if beyond := [n for n in numbers if not -count <= n < count and names.get(n) not in self.kwargs]:
            raise ShardingError(f"{where}: donate_argnums has {beyond[0]}, but there are {count} positional arguments.")
        chosen = {*given, *(n + count for n in numbers if n < 0), *(names.get(n) for n in numbers)}
        chosen |= {number for number, name in names.items() if name in given}
        arguments = (*enumerate(self.args), *self.kwargs.items())
        owners = [key for key, arg in arguments for leaf in trees.leaves(arg) if isinstance(leaf, Tensor)]
        return [at for at, key in enumerate(owners) if key in chosen]


class Obstacle(NamedTuple):
    reason: str
    sets_up: bool = False
    """Whether this call makes tensors that outlive it, such as lazy parameters. Those stay plain."""


class JitFunction:
    """A function with its specs, its options and its traces."""

    _traces_backward = True

    def __init__(
        self,
        fn: Callable[..., Any],
        in_specs: Any,
        out_specs: Any,
        mesh: Mesh | None,
        options: Options,
        donated: Sequence[int | str] = (),
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._in_specs, self._out_specs, self._mesh = fn, in_specs, out_specs, mesh
        self._options, self._donated, self._source = options, donated, user_line()
        self._inlined = fn
        self._cache, self._ranks = TraceCache(fn, options), Fingerprints(options.name)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Those of a call, with tensors for the NumPy arrays that `in_specs` splits."""
        call = Arguments(self._fn, args, kwargs)
        if len(call.leaves) == len(call.tensors) or not any(isinstance(leaf, np.ndarray) for leaf in call.leaves):
            return call
        given = argument_specs(args, self._in_specs, self._options.name)
        values = [splittable(leaf).value for leaf in given]
        if all(value is leaf.value for value, leaf in zip(values, given)):
            return call
        return Arguments(self._fn, trees.flatten(args)[1].unflatten(values), kwargs)

    def _mesh_for(self, call: Arguments) -> Mesh:
        return mesh_for(self._mesh, (self._in_specs, self._out_specs), call.leaves, self._options.name)

    def _traced_on(self, mesh: Mesh) -> Mesh:
        return mesh

    def _entry(self, call: Arguments, *args: Any) -> Entry:
        return Entry(*args)

    def _bind(self, call: Arguments) -> tuple[Function, list[Leaf]]:
        """The function with its specs checked against these arguments, and each argument with its spec."""
        name, mesh = self._options.name, self._traced_on(self._mesh_for(call))
        count, keywords = len(call.args), list(call.kwargs)

        def checked(leaf: Leaf) -> Leaf:
            if isinstance(leaf.value, np.ndarray) and isinstance(leaf.spec, P) and leaf.spec.axis_names:
                raise ShardingError(f"{leaf.path} is a NumPy array. Convert it with torch.as_tensor.")
            if not isinstance(leaf.value, Tensor):
                return leaf
            is_free = leaf.spec is None or leaf.spec is AUTO
            _, spec = resolved(leaf._replace(spec=P()) if is_free else leaf, mesh)
            return leaf if is_free else leaf._replace(spec=spec)

        def run(roots: Roots) -> Any:
            return roots[0](*roots[1 : 1 + count], **dict(zip(keywords, roots[1 + count :])))

        def result_specs(value: Any) -> list[Spec]:
            return [checked(leaf).spec for leaf in with_specs(value, self._out_specs, f"{name}: result")]

        given = (*argument_specs(call.args, self._in_specs, name), *with_specs(call.kwargs, None, f"{name}: kwargs"))
        leaves = list(map(checked, given))
        specs = [leaf.spec for leaf in leaves if isinstance(leaf.value, Tensor)]
        root_names = name_of(self._fn), *(f"args[{at}]" for at in range(count)), *keywords
        return Function(run, mesh, specs, result_specs, self._source, root_names), leaves

    def _lookup(self, call: Arguments, transformed: bool, will_run: bool) -> Match | str:
        """The entry for a call, traced if there is none yet; or why the function is no longer traced."""
        mesh = self._mesh_for(call)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_state(), kernel_choices()
        context = call.key, mesh, modes, transformed, deferred_sums.is_open()
        key = context, *[signature(x) if isinstance(x, Tensor) else constant_key(x) for x in call.leaves]
        known = self._cache.by_arguments.get(key)
        if known and (found := known.given_up or known.match(call.roots)):
            return found
        with exclusion.alone():
            function, leaves = self._bind(call)
            facts = {
                path: Arrival.of(value, spec, function.mesh).key if isinstance(value, Tensor) else constant_key(value)
                for path, value, spec in leaves
            }
            known = self._cache.signature(key, (context, *facts.values()))
            if found := known.given_up or known.match(call.roots):
                return found
            reason = known.why_traced(call.roots)
            if not known.is_hopeless:
                self._cache.note_trace(facts, reason)
            elif self._give_up(known, mesh, f"{reason}, at {self._source}"):
                return known.given_up
            for leaf in leaves:
                warn_if_unapplied(leaf)
            return self._record(call, function, known, transformed, will_run)

    def _give_up(self, known: Signature, mesh: Mesh, reason: str) -> str:
        """A rank can't tell whether the others give up too, so on ranks a function that can be traced still is."""
        assert known.last
        if known.last.capture is None:
            known.given_up = known.last.obstacle
        elif self._options.fullgraph or peers_on(mesh) or mesh.has_outsiders:
            self._cache.warn_once(f"{self._options.name} is traced on every call: {reason}. Keep that in a tensor.")
        else:
            known.given_up = reason
        return known.given_up

    def _record(
        self, call: Arguments, function: Function, known: Signature, transformed: bool, will_run: bool
    ) -> Match:
        options = self._options._replace(memory_limit=self._options.memory_limit or device_memory(function.mesh))
        make_caller = functools.partial(
            JitFunction, operator.call, None, None, function.mesh, options._replace(derived=True)
        )
        donated = call.donated(self._donated, options.name)
        first = FirstState.MADE if will_run else FirstState.NOTED
        if transformed or self._cache.has_made_state:
            first = FirstState.IGNORED
        with progress.doing(f"Tracing {options.name}"), backward_code_watched():
            recording = record(function, call.roots, self._traces_backward and not transformed, first)
        self._cache.has_made_state |= recording.first_state is FirstState.MADE
        known.add(entry := self._entry(call, function, options, recording, donated, make_caller))
        return Match(entry, recording.values)

    def _op_by_op(self, obstacle: Obstacle, call: Arguments) -> Any:
        if self._options.fullgraph:
            raise ShardingError(f"{self._options.name} can't be traced, and fullgraph=True: {obstacle.reason}.")
        self._cache.warn_once(f"{self._options.name} can't be traced, so it runs op by op: {obstacle.reason}.")
        return self._inline(call, split=not obstacle.sets_up)

    def _inline(self, call: Arguments, split: bool = True) -> Any:
        return run_inline(self._bind(call)[0], self._inlined, call.args, call.kwargs, split)

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.arguments(args, kwargs)
        if is_staged() or proofs.running.get():
            return self._inline(call)
        if dispatcher.is_fx_tracing():
            raise fx_refusal()
        with exclusion.calling():
            with dispatcher.hidden_from_checkpoints():
                outcome = self._run(call)
            return self._op_by_op(outcome, call) if isinstance(outcome, Obstacle) else outcome

    def _run(self, call: Arguments) -> Any:
        """The result of the planned function, or an `Obstacle`."""
        transformed, arguments = functorch.transforms_active(), (call.args, call.kwargs)
        try:
            self._mesh_for(call).check_can_run(self._options.name)
            found = self._lookup(call, transformed, will_run=True)
            if isinstance(found, str):
                return Obstacle(found)
            entry, values = found
            if entry.closed_over_meta or any(tensor.is_meta for tensor in call.tensors):
                which = entry.closed_over_meta or "an argument"
                raise ShardingError(f"{self._options.name} got a meta tensor, {which}. Those are for f.plan(...) only.")
        except Exception as error:
            self._ranks.refused(error, lambda: self._mesh_for(call), arguments)
            raise
        inputs = entry.inputs(values)
        exclusion.wait_for_traces(inputs)
        self._ranks.check(entry, values, inputs, arguments, planned=not transformed)
        if entry.capture is None:
            return Obstacle(entry.obstacle, entry.is_passing)
        if entry.needs_history(inputs):
            return Obstacle(f"it takes a gradient through the history of an input, at {self._source}")
        if transformed or (functorch.forward_mode_active() and any(map(functorch.has_tangent, inputs))):
            if entry.capture.writes_inputs:
                return Obstacle(f"it writes to an input under a transform, at {self._source}")
            if entry.unrepeatable:
                return Obstacle(f"it calls {entry.unrepeatable} under a transform, at {self._source}")
            return entry.run_transformed(values)
        if entry.writes_an_alias(inputs):
            return Obstacle(f"it writes to an input that shares memory with another, at {self._source}")
        if entry.may_skip_a_hook(inputs):
            return Obstacle(f"a tensor with a hook gets a gradient on some branches only, at {self._source}")
        return entry.run(values, inputs)

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match:
        """The trace for these arguments. Nothing runs, so it does not count as wasted."""
        call = self.arguments(args, kwargs)
        with exclusion.calling():
            found = self._lookup(call, transformed=False, will_run=False)
        if isinstance(found, str):
            with exclusion.alone():
                return self._record(call, self._bind(call)[0], Signature(), transformed=False, will_run=False)
        found.entry.has_served_again = True
        return found
