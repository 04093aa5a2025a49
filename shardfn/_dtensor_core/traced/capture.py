"""One trace of one call: its inputs, hidden ones included, what it returns, and what it writes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfn._dtensor_core import ambient, compat, placement
from shardfn._dtensor_core.aval import Aval
from shardfn._dtensor_core.cell import Sharded, current
from shardfn._dtensor_core.closure import Closure
from shardfn._dtensor_core.compat import pytree
from shardfn._dtensor_core.dispatch import dispatch
from shardfn._dtensor_core.eager.value import value_of
from shardfn._dtensor_core.layout import Layout
from shardfn._dtensor_core.rules.primitives import hold
from shardfn._dtensor_core.traced.graph import Var
from shardfn._dtensor_core.traced.trace import Trace, Untraceable, is_traced
from shardfn._dtensor_core.world import local_device
from shardfn.errors import ShardingError
from shardfn.mesh import Mesh, layout_of
from shardfn.partition_spec import AUTO, P

Spec = Any
"""A `P`, `AUTO`, or `None`."""


class Function(NamedTuple):
    """What `shard` was asked to run, for one structure of arguments."""

    call: Callable[[tuple[Any, ...], Sequence[Tensor]], Any]
    """Given the roots (the function, then its constant arguments) and the tensors among its arguments."""
    mesh: Mesh
    in_specs: Sequence[Spec]
    out_specs: Callable[[Any], Sequence[Spec]]
    """For a result, the spec of each leaf."""
    source: str


class Results:
    """The shape of what a function returns. Tensors inside objects that are not pytrees, such as caches, count too."""

    def __init__(self, value: Any, specs: Sequence[Spec]) -> None:
        leaves, self._structure = pytree.tree_flatten(value)
        held = [
            [leaf] if isinstance(leaf, Tensor) else list(filter(is_traced, Closure((leaf,)).tensors)) for leaf in leaves
        ]
        self.tensors = [tensor for tensors in held for tensor in tensors]
        self.specs = [
            spec if isinstance(leaf, Tensor) else None
            for leaf, spec, tensors in zip(leaves, specs, held)
            for _ in tensors
        ]
        self._leaves = [
            (None, None) if isinstance(leaf, Tensor) else (leaf, tensors) for leaf, tensors in zip(leaves, held)
        ]

    def rebuilt(self, tensors: Sequence[Any]) -> Any:
        rest = iter(tensors)
        leaves = [
            next(rest) if inner is None else copy.deepcopy(leaf, {id(t): next(rest) for t in inner}) if inner else leaf
            for leaf, inner in self._leaves
        ]
        return pytree.tree_unflatten(leaves, self._structure)


def has_grad_slot(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _var(tensor: Any) -> Var:
    return current(tensor._cell)


class Capture:
    """Traces on construction, or raises `Untraceable`.

    The graph's inputs are the arguments, then the `hidden` tensors of the closure, then with `with_grads` the `.grad`s
    that exist. Its outputs are the results, then the new values of the `written` inputs, then the `regraded` `.grad`s.
    """

    def __init__(
        self,
        function: Function,
        roots: tuple[Any, ...],
        closure: Closure,
        args: Sequence[Tensor],
        *,
        with_grads: bool,
        backward: bool,
    ) -> None:
        self.function, self.closure, self.count = function, closure, len(args)
        self.autocast = ambient.autocast_state()
        self.trace = trace = Trace(function.mesh, closure.generators)
        self.graph = graph = trace.graph
        given, specs = [*args, *closure.tensors], [*function.in_specs, *[None] * len(closure.tensors)]
        facts = [self._facts(tensor, spec) for tensor, spec in zip(given, specs)]
        grads = {
            i: self._facts(t.grad, None)
            for i, t in enumerate(given)
            if with_grads and has_grad_slot(t) and t.grad is not None
        }
        undo, leaf_flags = closure.snapshot(), [(t.requires_grad, t.is_leaf) for t in given]
        try:
            with trace.recording(), ambient.autocast(self.autocast):
                sources = [trace.input(*fact[:2]) for fact in (*facts, *grads.values())]
                variables = list(map(_var, sources))
                leaves = [
                    self._leaf(source, fact[2].spec if fact[2] else spec, *flags)
                    for source, fact, spec, flags in zip(sources, facts, specs, leaf_flags)
                ]
                for index, grad in zip(grads, sources[len(given) :]):
                    leaves[index].grad = grad
                inputs = [
                    leaf if is_leaf else leaf.clone() for leaf, (_, is_leaf) in zip(leaves, leaf_flags)
                ] + sources[len(given) :]
                cells, trace.uses_grads = [tensor._cell for tensor in inputs], False
                trace.touched.clear()
                with closure.swapped(roots, inputs[len(args) : len(given)]) as rebound:
                    value = function.call(roots, inputs[: len(args)])
                self._check_state(roots, rebound, inputs, cells)
                self.results = Results(value, function.out_specs(value))
                uses_grads = trace.uses_grads
                for tensor in self.results.tensors:
                    trace.lift(tensor)
                new_grads = {i: leaf.grad for i, leaf in enumerate(leaves) if leaf_flags[i] == (True, True)}
                self.uses_grads = uses_grads or any(grad is not None for grad in new_grads.values())
                used = [
                    i
                    for i, cell in enumerate(cells)
                    if i < len(args) or i >= len(given) or cell in trace.touched or cell.writes or self.uses_grads
                ]
                self.hidden = [i - len(args) for i in used if len(args) <= i < len(given)]
                self.written = [at for at, i in enumerate(used) if cells[i].writes]
                old_grads = dict(zip(grads, inputs[len(given) :]))
                changed = {i: grad for i, grad in new_grads.items() if grad is not old_grads.get(i)}
                self.regraded = [(used.index(i), grad is not None) for i, grad in changed.items()]
                self.in_layouts = [facts[i][2] for i in range(len(args))]
                graph.inputs = [variables[i] for i in used]
                outputs = list(map(self._output, self.results.tensors, self.results.specs))
                updates = [(inputs[used[at]], used[at]) for at in self.written] + [
                    (g, i) for i, g in changed.items() if g is not None
                ]
                outputs += [self._as_input(t.detach() if t.is_leaf else t, variables[i]) for t, i in updates]
                graph.outputs = list(map(_var, outputs))
                self.differentiable = [out.requires_grad and torch.is_grad_enabled() for out in outputs]
                self.results.tensors = []
                self._tie_free_inputs()
                # Derivatives of a function that differentiates are seldom asked for, and are traced when they are.
                if (
                    backward
                    and any(self.differentiable)
                    and all(node.origin.phase == "forward" for node in graph.nodes)
                ):
                    self._trace_backward(outputs, [leaves[i] for i in used if i < len(given)])
            trace.check_keys(function.source)
        except BaseException:
            undo()
            raise
        self.undo: Callable[[], None] = undo
        graph.prune()

    def _facts(self, tensor: Tensor, spec: Spec) -> tuple[Aval, Layout | None, Layout | None]:
        """An input's aval, the layout in which it arrives, and the one that the function is to see."""
        mesh = self.function.mesh
        wanted = layout_of(mesh, spec, tensor.shape, "An argument") if isinstance(spec, P) else None
        device = local_device(mesh.device_type)
        if isinstance(tensor, Sharded) and tensor._cell.value.mesh == mesh:
            value = value_of(tensor)
            arrives, aval = value.layout, value.aval._replace(device=device)
        else:
            with compat.plain_torch():
                aval = (
                    Aval.of(tensor)
                    if not compat.is_transform_wrapper(tensor)
                    else Aval.contiguous(tensor.shape, tensor.dtype, device)
                )
            is_scalar = tensor.device.type == "cpu" and not tensor.ndim and spec is None
            arrives, aval = wanted or Layout.whole(tensor.shape), aval if is_scalar else aval._replace(device=device)
        if spec is AUTO or (isinstance(spec, P) and P.UNCONSTRAINED in spec.entries):
            return aval, None, None
        return aval, arrives, wanted or arrives

    def _leaf(self, source: Sharded, spec: Spec, requires_grad: bool, is_leaf: bool) -> Sharded:
        leaf: Any = source
        mesh, arrives = self.function.mesh, self.graph.layouts.get(_var(source))
        if isinstance(spec, P) and (arrives is None or arrives.spec != spec):
            leaf = placement.moved(source, mesh, spec)
            if arrives:
                self.graph.layouts[_var(leaf)] = layout_of(mesh, spec, leaf.shape, "An argument")
            else:
                self.graph.ties.append((_var(leaf), _var(source)))
        leaf._is_param = requires_grad and is_leaf
        return leaf.requires_grad_(requires_grad)

    def _check_state(
        self, roots: tuple[Any, ...], rebound: Sequence[int], inputs: Sequence[Sharded], cells: Sequence[Any]
    ) -> None:
        source = self.function.source
        if any(tensor._cell is not cell for tensor, cell in zip(inputs, cells)):
            raise Untraceable("it changes the shape or the storage of an input in place", source)
        if rebound:
            raise Untraceable(f"it rebinds {self.closure.path(rebound[0])}", source)
        with compat.plain_torch():
            after = Closure(roots)
        for index, tensor in enumerate(after.tensors):
            if is_traced(tensor) and compat.unwrapped(tensor)._cell.value.graph is self.graph:  # type: ignore[attr-defined]
                raise Untraceable(f"it stores a tensor in {after.path(index)}", source)

    def _output(self, tensor: Tensor, spec: Spec) -> Tensor:
        if varying := placement.varying_axes(tensor):
            raise ShardingError(
                f"A result varies over {[axis.name for axis in varying]}: it has escaped from shard_map."
            )
        if isinstance(spec, P):
            return placement.linear(tensor, placement.Place(self.function.mesh, spec), _Hold())
        return placement.linear(tensor, _Hold(), _Hold())

    def _as_input(self, tensor: Tensor, source: Var, pending: bool = True) -> Tensor:
        """`tensor` as an output in the layout of an input."""
        layout = self.graph.layouts.get(source)
        output = self._output(tensor, layout and (layout if pending else layout.pending(())).spec)
        self.graph.ties += [] if layout else [(_var(output), source)]
        return output

    def _tie_free_inputs(self) -> None:
        """An `AUTO` input is taken to be fed next time by the first output that is free and looks like it."""
        graph, free = self.graph, dict[Any, list[Var]]()
        for var, spec in zip(graph.outputs, self.results.specs):
            if not isinstance(spec, P):
                free.setdefault((var.aval.shape, var.aval.dtype), []).append(var)
        for var in graph.inputs:
            if var not in graph.layouts and (alike := free.get((var.aval.shape, var.aval.dtype))):
                graph.ties.append((alike.pop(0), var))

    def _trace_backward(self, outputs: Sequence[Any], leaves: Sequence[Sharded]) -> None:
        graph, pause, ties = self.graph, len(self.graph.nodes), len(self.graph.ties)
        live = [out for out, flag in zip(outputs, self.differentiable) if flag]
        seeds = [self.trace.input(_var(out).aval.dense(), None, "backward") for out in live]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        try:
            with ambient.autocast(()):
                found = iter(torch.autograd.grad(live, wanted, seeds, allow_unused=True))
            grads = [next(found) if leaf.requires_grad else None for leaf in leaves]
            graph.gradients = [
                None if g is None else _var(self._as_input(g, var, pending=False))
                for g, var in zip(grads, graph.inputs)
            ]
        except (Untraceable, RuntimeError, ShardingError):
            # The forward pass is fine, and may be all that is wanted. The backward pass meets this again if it is run.
            del graph.nodes[pause:], graph.ties[ties:]
            return
        graph.pause, graph.cotangents = pause, list(map(_var, seeds))
        graph.ties += zip(map(_var, live), graph.cotangents)

    def flat(self, roots: tuple[Any, ...]) -> Callable[..., tuple[Tensor, ...]]:
        """The function again, pure and from the graph's inputs to its outputs, for transforms to work on."""
        function, mesh = self.function, self.function.mesh

        def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
            specs = [*function.in_specs, *[None] * len(self.hidden)]
            inputs = [placement.constrained(t, mesh, s) if isinstance(s, P) else t for t, s in zip(tensors, specs)]
            for at in self.written:
                inputs[at] = inputs[at].clone()
            hidden = dict(zip(self.hidden, inputs[self.count :]))
            with (
                self.closure.swapped(roots, list(map(hidden.get, range(max(hidden, default=-1) + 1)))),
                ambient.autocast(self.autocast),
            ):
                value = function.call(roots, inputs[: self.count])
            results = Results(value, function.out_specs(value))
            outputs = [
                placement.constrained(t, mesh, s) if isinstance(s, P) else t
                for t, s in zip(results.tensors, results.specs)
            ]
            return (*outputs, *(inputs[at] for at in self.written))

        return flat


class _Hold:
    """Leaves the layout to the planner, without a pending sum."""

    def __call__(self, x: Tensor) -> Tensor:
        return dispatch(hold, (x, False), {})
