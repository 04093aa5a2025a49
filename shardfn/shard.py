"""`shard`: trace a function written for one device, plan the whole graph, and run a local program."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardfn._dtensor_core import compat, placement, staged
from shardfn._dtensor_core.ambient import autocast_state
from shardfn._dtensor_core.cell import Sharded, root_of, state
from shardfn._dtensor_core.compat import pytree
from shardfn._dtensor_core.fallback import Factories
from shardfn._dtensor_core.lower import Pause
from shardfn._dtensor_core.origin import user_line, warn
from shardfn._dtensor_core.propagator import exact, rules_version
from shardfn._dtensor_core.traced.capture import Function
from shardfn._dtensor_core.traced.entry import Entry, Options, signature
from shardfn._dtensor_core.traced.fingerprint import Fingerprints
from shardfn._dtensor_core.traced.fit import device_memory
from shardfn._dtensor_core.trees import Leaf, argument_specs, with_specs
from shardfn.errors import ShardingError
from shardfn.mesh import Mesh, NamedSharding, checked_mesh
from shardfn.partition_spec import AUTO, P
from shardfn.plan import Plan
from shardfn.with_sharding import ambient_mesh, resolved

MAX_SIGNATURES = 64
"""Plans kept for each function; the one used longest ago goes first."""

_TRACES_BEFORE_WARNING = 8


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", None) or getattr(getattr(fn, "func", None), "__name__", type(fn).__name__)


def mesh_for(mesh: Mesh | None, specs: Any, values: Sequence[Any], where: str) -> Mesh:
    """The mesh given, else the one that the specs name, the ambient one, or that of a sharded argument."""
    if mesh is None:
        named = (spec.mesh for spec in pytree.tree_leaves(specs) if isinstance(spec, NamedSharding))
        own = filter(None, (placement.mesh_under(value) for value in values if isinstance(value, Tensor)))
        mesh = next(named, None) or ambient_mesh() or next(own, None)
    if mesh is None:
        raise ShardingError(f"{where} has no mesh. Pass mesh=..., call set_mesh(mesh), or give it a sharded argument.")
    return mesh


def _constant(value: Any, depth: int = 8) -> Hashable:
    """A key for an argument that is not a tensor. One that can't be hashed is compared by what it holds."""
    if isinstance(value, Tensor):
        return Tensor  # the search of the closure finds it
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, Hashable) and not isinstance(value, tuple):
        return type(value), exact(value)
    if not depth:
        return id(value)
    if isinstance(value, Mapping):
        items: Iterable[Any] = value.items()
    elif isinstance(value, list | tuple | set | bytearray):
        items = value
    else:
        items = [object.__getstate__(value) or id(value)]
    return type(value), *(_constant(item, depth - 1) for item in items)


def _writes(tensor: Tensor) -> int:
    bare = compat.unwrapped(tensor)
    return root_of(bare).writes if isinstance(bare, Sharded) else 0


class ShardedFunction:
    """What `shard` returns."""

    def __init__(
        self,
        fn: Callable[..., Any],
        in_specs: Any,
        out_specs: Any,
        mesh: Mesh | None,
        options: Options,
        donated: Sequence[int] = (),
        search: bool = True,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._in_specs, self._out_specs, self._mesh = fn, in_specs, out_specs, mesh
        self._options, self._donated, self._search = options, donated, search
        self._entries: dict[Hashable, list[Entry]] = {}
        self._source, self._traces, self._last_key = user_line(), 0, ()
        self._obstacles: set[str] = set()
        self._ranks = Fingerprints(options.name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        method = functools.partial(self, instance)
        method.plan = functools.partial(self.plan, instance)  # type: ignore[attr-defined]
        return method

    def _mesh_for(self, leaves: Sequence[Any]) -> Mesh:
        return self._mesh or mesh_for(None, (self._in_specs, self._out_specs), leaves, self._options.name)

    def _spec(self, leaf: Leaf, mesh: Mesh) -> Any:
        if not isinstance(leaf.value, Tensor) or leaf.spec is AUTO:
            return leaf.spec
        spec = resolved(leaf._replace(spec=leaf.spec or P()), mesh)[1]
        return None if leaf.spec is None else spec

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], mesh: Mesh) -> list[Leaf]:
        name = self._options.name
        leaves = [*argument_specs(args, self._in_specs, name), *with_specs(kwargs, None, f"{name}: kwargs")]
        for leaf in leaves:
            if (
                isinstance(leaf.spec, P)
                and leaf.spec.axis_names
                and type(leaf.value).__module__ == "numpy"
                and leaf.value.shape
            ):
                raise ShardingError(
                    f"{leaf.path} is a NumPy array of shape {leaf.value.shape}. Convert it with torch.as_tensor."
                )
        return [leaf._replace(spec=self._spec(leaf, mesh)) for leaf in leaves]

    def _result_specs(self, value: Any, mesh: Mesh) -> list[Any]:
        return [self._spec(leaf, mesh) for leaf in with_specs(value, self._out_specs, f"{self._options.name}: result")]

    def _lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any], transformed: bool) -> tuple[Entry, list[Tensor]]:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        mesh = self._mesh_for(leaves)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        roots = (self._fn, *(leaf for leaf in leaves if not isinstance(leaf, Tensor)))
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_state(), torch.get_default_dtype()
        facts = [signature(leaf) if isinstance(leaf, Tensor) else _constant(leaf) for leaf in leaves]
        key = (structure, mesh, modes, transformed, rules_version[0], *facts)
        entries = self._entries[key] = self._entries.pop(key, [])
        for entry in entries:
            if (inputs := entry.inputs(roots, tensors)) is not None:
                return entry, inputs

        described = self._arguments(args, kwargs, mesh)
        self._note_trace(key, described)
        is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]

        def call(roots: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
            constants, rest = iter(roots[1:]), iter(tensors)
            args, kwargs = pytree.tree_unflatten([next(rest if flag else constants) for flag in is_tensor], structure)
            return roots[0](*args, **kwargs)

        specs = [leaf.spec for leaf, flag in zip(described, is_tensor) if flag]
        function = Function(call, mesh, specs, lambda value: self._result_specs(value, mesh), self._source)
        options = self._options._replace(memory_limit=self._options.memory_limit or device_memory(mesh))
        entry = Entry(
            function, options, roots, tensors, self._donations(args), search=self._search, backward=not transformed
        )
        entries[:] = [entry, *entries[: _TRACES_BEFORE_WARNING - 1]]
        if len(self._entries) > MAX_SIGNATURES:
            del self._entries[next(iter(self._entries))]
        inputs = entry.inputs(roots, tensors)
        if inputs is None:
            entry.capture, entry.obstacle = None, f"it changes what it closes over, at {self._source}"
        return entry, inputs or tensors

    def _donations(self, args: tuple[Any, ...]) -> list[int]:
        if beyond := [number for number in self._donated if not -len(args) <= number < len(args)]:
            raise ShardingError(
                f"{self._options.name}: donate_argnums has {beyond[0]}, but there are {len(args)} positional arguments."
            )
        owners = [
            number for number, arg in enumerate(args) for leaf in pytree.tree_leaves(arg) if isinstance(leaf, Tensor)
        ]
        return [
            at for at, number in enumerate(owners) if number in self._donated or number - len(args) in self._donated
        ]

    def _note_trace(self, key: tuple[Any, ...], described: Sequence[Leaf]) -> None:
        self._traces += 1
        if self._traces == _TRACES_BEFORE_WARNING and self._search:
            same_tree = key[0] == self._last_key[0]
            changed = (
                leaf.path.rpartition(": ")[2] for leaf, a, b in zip(described, key[5:], self._last_key[5:]) if a != b
            )
            what = (
                next(changed, "something that it closes over, or a mode,")
                if same_tree
                else "the structure of the arguments"
            )
            warn(
                f"{self._options.name} has been traced {self._traces} times, last because {self._with_name(what)} changed. "
                "Pass a number that changes as a tensor, and pad inputs to a few fixed shapes."
            )
        self._last_key = key

    def _with_name(self, path: str) -> str:
        try:
            names = list(inspect.signature(self._fn).parameters)
        except (TypeError, ValueError):
            return path
        return next((f"{path} ({name})" for at, name in enumerate(names) if path.startswith(f"args[{at}]")), path)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the function as it is, with the specs as constraints: inside a trace, or op by op."""
        given, structure = pytree.tree_flatten((args, kwargs))
        mesh = self._mesh_for(given)

        def place(value: Any, spec: Any) -> Any:
            if not isinstance(value, Tensor) or (not isinstance(spec, P) and placement.mesh_under(value) == mesh):
                return value
            return placement.constrained(value, mesh, spec if isinstance(spec, P) else P())

        placed: dict[int, Any] = {}  # an argument that is passed twice stays one tensor
        values = [
            placed.setdefault(id(leaf.value), place(leaf.value, leaf.spec))
            for leaf in self._arguments(args, kwargs, mesh)
        ]
        args, kwargs = pytree.tree_unflatten(values, structure)
        if state.trace or state.manual:
            result = self._fn(*args, **kwargs)
        else:
            with mesh, Factories(mesh, split=True):
                result = self._fn(*args, **kwargs)
        for original, value in zip(given, values):
            if value is not original and _writes(value):
                with torch.set_grad_enabled(
                    torch.is_grad_enabled() and not (original.requires_grad and original.is_leaf)
                ):
                    original.copy_(value)
        outputs, shape = pytree.tree_flatten(result)
        specs = self._result_specs(result, mesh)
        if not (state.trace or state.manual):
            layouts = [placement.visible_layout(out) if isinstance(out, Tensor) else None for out in outputs]
            specs = [
                spec if isinstance(spec, P) or not layout else layout.plain().pending(()).spec
                for spec, layout in zip(specs, layouts)
            ]
        return pytree.tree_unflatten(list(map(place, outputs, specs)), shape)

    def _op_by_op(self, obstacle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._options.fullgraph:
            raise ShardingError(f"{self._options.name} can't be traced, and fullgraph=True: {obstacle}.")
        if obstacle not in self._obstacles:
            self._obstacles.add(obstacle)
            warn(f"{self._options.name} can't be traced, so it runs op by op: {obstacle}.")
        return self._inline(args, kwargs)

    def _child(self, mesh: Mesh) -> Callable[[staged.Flat], staged.Flat]:
        return lambda flat: ShardedFunction(flat, None, None, mesh, self._options, search=False)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.trace or state.manual:
            return self._inline(args, kwargs)
        transformed = compat.transforms_active()
        try:
            entry, inputs = self._lookup(args, kwargs, transformed)
        except Exception as error:
            self._ranks.refused(error, lambda: self._mesh_for(pytree.tree_leaves((args, kwargs))), (args, kwargs))
            raise
        self._ranks.check(entry, inputs, (args, kwargs), planned=not (transformed or entry.has_meta_input))
        capture = entry.capture
        if capture is None:
            return self._op_by_op(entry.obstacle, args, kwargs)
        if entry.has_meta_input:
            raise ShardingError(
                f"{self._options.name} got a meta tensor, which has no values. Those are for f.plan(...)."
            )
        if transformed or (compat.forward_mode_active() and any(map(compat.has_tangent, inputs))):
            if capture.written or capture.uses_grads:
                return self._op_by_op(f"it writes to an input under a transform, at {self._source}", args, kwargs)
            return capture.results.rebuilt(
                staged.apply(entry.staged(self._child(entry.function.mesh)), entry.random_state(), inputs)
            )
        if entry.writes_an_alias(inputs):
            return self._op_by_op(
                f"it writes to an input that shares memory with another, at {self._source}", args, kwargs
            )
        return entry(inputs, self._child(entry.function.mesh))

    @torch.compiler.disable
    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arguments. It runs nothing, and a meta tensor stands for one on the mesh's device."""
        entry, _ = self._lookup(args, kwargs, transformed=False)
        if entry.capture is None:
            raise ShardingError(f"{self._options.name} can't be traced, so it has no plan: {entry.obstacle}.")
        steps, inputs, outputs = entry.program.unscheduled
        results = next((step.ins for step in steps if isinstance(step, Pause)), outputs)
        wanted = (layout.spec if layout else slot.layout.spec for layout, slot in zip(entry.capture.in_layouts, inputs))
        in_specs = pytree.tree_map(lambda leaf: next(wanted) if isinstance(leaf, Tensor) else None, args)
        out_specs = entry.capture.results.rebuilt([slot and slot.layout.spec for slot in results])
        return Plan(self._options.name, entry.program, in_specs, out_specs)


@torch.compiler.disable
def shard(
    fn: Callable[..., Any] | None = None,
    *,
    in_specs: Any = None,
    out_specs: Any = None,
    mesh: Mesh | None = None,
    compile: bool = False,
    fullgraph: bool = False,
    memory_limit: float | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> Any:
    """Run `fn`, written for one device, on a mesh. Use it as a call or as a decorator.

    `in_specs` has an entry for each positional argument: `None` keeps what the argument has, and `AUTO` lets the
    planner choose, as `None` does in `out_specs`. `compile` hands the local program to `torch.compile`. `fullgraph`
    makes a function that can't be traced an error. `memory_limit` is bytes for each device. The arguments in
    `donate_argnums` give up their memory, and can't be used after the call.
    """
    donated = [donate_argnums] if not isinstance(donate_argnums, Sequence) else list(donate_argnums)
    if not all(type(number) is int for number in donated):
        raise ShardingError(
            f"shard: donate_argnums must be positions of arguments, such as (0, 1); got {donate_argnums!r}."
        )
    if memory_limit is not None and (
        isinstance(memory_limit, bool) or not isinstance(memory_limit, Real) or not memory_limit > 0
    ):
        raise ShardingError(f"shard: memory_limit must be a positive number of bytes; got {memory_limit!r}.")
    checked_mesh(mesh, "shard")

    def decorate(fn: Callable[..., Any]) -> ShardedFunction:
        if not callable(fn):
            raise ShardingError(f"shard takes a function first, and the rest by keyword, as in mesh=...; got {fn!r}.")
        options = Options(f"shard({name_of(fn)})", compile, fullgraph, memory_limit)
        return ShardedFunction(fn, in_specs, out_specs, mesh, options, donated)

    return decorate if fn is None else decorate(fn)
