"""The inside of `shard_map`: which axes are manual, and the implicit `pvary`.

When a value that is the same along an axis meets one that varies, its gradient is a sum over that axis. Autograd has to
record that, so the `pvary` goes in from a function mode, above autograd, and not from the dispatcher.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardfn._dtensor_core.capture.rerun import in_present_reruns
from shardfn._dtensor_core.host import autograd, dispatcher, functorch, patches
from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.layout.layout import Axes, in_mesh_order, without
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.primitives import dynamic_index
from shardfn._dtensor_core.primitives.placement import (
    carries_gradient,
    check_gradient,
    summed,
    tensors_in,
    vary,
    varying_axes,
)
from shardfn._dtensor_core.rules.call import mapped
from shardfn._dtensor_core.tensor import proofs, surroundings
from shardfn._dtensor_core.tensor.factory_mode import Factories
from shardfn._dtensor_core.tensor.surroundings import (
    Manual,
    current_manual,
    current_tracer,
    is_tracing,
)
from shardfn._dtensor_core.transforms.recompute import checkpointed
from shardfn.errors import ShardingError


def _names(axes: Axes) -> tuple[str, ...]:
    return tuple(axis.name for axis in axes)


def _same_type(name: str, given: Tensor, like: Tensor, mesh: Mesh) -> Tensor:
    """A tangent or cotangent with its primal's varying axes."""
    if extra := _names(without(varying_axes(given), varying_axes(like))):
        raise ShardingError(
            f"A {name} varies over {extra} in shard_map, but its tensor of shape {tuple(like.shape)} does not. "
            f"Apply pvary(x, {extra}) to that tensor, or psum to the {name}."
        )
    return vary(given, mesh, varying_axes(like))


def _grad(manual: Manual, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    outermost = autograd.running_autograd_number() is None
    for x in tensors_in([inputs]) if manual.unchecked and outermost else ():
        if same := _names(without(manual.unchecked, varying_axes(x))):
            raise ShardingError(
                f"With check_vma=False a gradient is each device's own, but this tensor of shape {tuple(x.shape)} is "
                f"one for all devices. Pass it to shard_map as an argument, or differentiate by pvary(x, {same})."
            )
    seeds = [grad_outputs] if isinstance(grad_outputs, Tensor) else grad_outputs
    if seeds is not None and len(seeds) == len(outputs):
        grad_outputs = [
            _same_type("cotangent", seed, out, manual.mesh) if seed is not None and isinstance(out, Tensor) else seed
            for seed, out in zip(seeds, outputs)
        ]
    gradients = torch.autograd.grad(outputs, inputs, grad_outputs, **options)
    for gradient, x in zip(gradients, inputs):  # TorchScript and C++ extensions run their ops unseen by the mode
        if isinstance(gradient, Tensor) and isinstance(x, Tensor):
            check_gradient(gradient, varying_axes(x))
    return gradients


_LEFT_ALONE = {"__get__", "__set__", "to", "type_as", "view_as", "reshape_as", "expand_as", "backward"}
"""The functions that need no `pvary`, since they read the values of one tensor only."""

_AUGMENTED = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


def written_by(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that a call of torch's function with this name writes into."""
    name = name.partition(".")[0]
    writes = name == "__setitem__" or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
    return tensors_in([args[: int(writes)], kwargs.get("out")])


class _ImplicitPvary(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._varied = WeakIdKeyDictionary()

    def _vary(self, x: Tensor, mesh: Mesh, axes: Axes) -> Tensor:
        """`pvary` of `x`. All uses of one tensor share it, so that its gradient takes one all-reduce."""
        if varying_axes(x) == axes or not carries_gradient(x):
            return x
        layers = functorch.layers(x)
        cell = getattr(layers[-1], "_cell", None)  # which is another while the body of a loop is recorded
        key = axes, cell, autograd.version(layers[-1]), [layer.requires_grad for layer in layers]
        known, varied = self._varied.get(x, (None, None))
        if known != key or autograd.version(functorch.unwrapped(varied)):
            varied = vary(x, mesh, axes)
            # One that an inner transform has wrapped is good only until that returns. A leaf is held by its graph,
            # and so stays here until the body ends.
            if len(functorch.layers(varied)) == len(layers):
                self._varied[x] = key, varied
        return varied

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, manual = kwargs or {}, getattr(func, "__name__", ""), current_manual()
        if not manual or name in _LEFT_ALONE or name == "custom_function_call":  # for the last, see `_typed`
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return _grad(manual, *args, **kwargs)
        if name == "_make_dual":
            return func(args[0], _same_type("tangent", args[1], args[0], manual.mesh), *args[2:], **kwargs)
        operands = (*args, *kwargs.values())
        if indexing := dynamic_index.replacement(name, operands):
            with self:
                return indexing(*args, **kwargs)
        types = set(map(varying_axes, tensors_in(operands))) if torch.is_grad_enabled() else ()
        if len(types) > 1:
            axes, written = in_mesh_order(*types), set(map(id, written_by(name, args, kwargs)))
            args, kwargs = mapped(
                lambda x: x if id(x) in written else self._vary(x, manual.mesh, axes), (args, kwargs), Tensor
            )
        return func(*args, **kwargs)


def rerun(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with the axes that are manual now, for a backward pass that may run after `shard_map` has returned."""
    return functools.partial(_run_inside, current_manual(), fn)


def _run_inside(manual: Manual | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with inside(manual):
        return fn(*args, **kwargs)


def typed_gradient(rule: str, gradient: Tensor, mesh: Mesh, own: Axes, met: Axes) -> Tensor:
    """What the user's `rule` has returned for an argument that varies over `own`, and has met values that vary more."""
    if unexplained := _names(without(varying_axes(gradient), met)):
        raise ShardingError(
            f"{rule} returns a gradient that varies over {unexplained}, but none of the arguments does. Pass it "
            f"pvary(x, {unexplained}) to have the devices' gradients summed, or combine them there, with psum or "
            "all_gather(to='invarying')."
        )
    return vary(summed(gradient, mesh, without(varying_axes(gradient), own)), mesh, own)


@functools.lru_cache(maxsize=1 << 10)
def _typed(cls: Any, manual: Manual, types: tuple[Axes | None, ...]) -> type[Function]:
    """A user's `autograd.Function` for arguments that vary so. Its backward runs inside the `shard_map` too.

    The implicit `pvary` of an argument is left until then, because that backward may have done the sum itself.
    """
    name = "backward" if cls.vjp is Function.vjp else "vjp"
    met = in_mesh_order(*filter(None, types))

    def typed(gradient: Any, own: Axes | None) -> Any:
        if own is None or not isinstance(gradient, Tensor):
            return gradient
        return typed_gradient(f"{cls.__name__}.{name}", gradient, manual.mesh, own, met)

    def backward(ctx: Any, *cotangents: Any) -> Any:
        gradients = _run_inside(manual, getattr(cls, name), ctx, *cotangents)
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        return (*map(typed, gradients, types), *gradients[len(types) :])

    return type(cls.__name__, (cls,), {name: staticmethod(backward), "__module__": __name__})


_watched = PassLocal("backward code is watched", False)


def _choose_function(cls: type[Function], args: Sequence[Any]) -> type[Function]:
    if cls.__module__.startswith("shardfn."):
        return cls
    proofs.refuse(f"{cls.__name__}, whose backward is not known to be its transpose", list(tensors_in(args)))
    if not (manual := current_manual()):
        return cls
    return _typed(cls, manual, tuple(varying_axes(x) if isinstance(x, Tensor) else None for x in args))


def _told_to_the_trace(forward: Callable[..., Any]) -> Callable[..., Any]:
    tracer = current_tracer()
    if not tracer or str(getattr(forward, "__module__", "")).startswith("shardfn."):
        return forward

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        return tracer.custom_function(lambda: forward(*args, **kwargs), list(tensors_in([*args, *kwargs.values()])))

    return run


def _recomputation(fn: Callable[..., Any]) -> Callable[..., Any]:
    return rerun(in_present_reruns(fn)) if _watched.get() else fn


def _reentrant_checkpoint(torchs: Callable[[], Any], fn: Callable[..., Any], *args: Any) -> Any:
    """Run a reentrant checkpoint as `remat`, since torch's hides its backward pass and writes straight to `.grad`."""
    return checkpointed(fn, rerun(fn), args, {}) if _watched.get() else torchs()


@contextlib.contextmanager
def _hooked() -> Iterator[None]:
    patches.check_hooks_take_effect()
    with (
        patches.around_custom_functions(_choose_function, _told_to_the_trace),
        patches.around_checkpoints(_recomputation, _reentrant_checkpoint),
    ):
        yield


_hooks = patches.Shared(_hooked)


@contextlib.contextmanager
def backward_code_watched() -> Iterator[None]:
    """Users' code that the backward pass will run, in checkpoints and Functions, gets its present surroundings back."""
    with _hooks, _watched.holding(True):
        yield


@contextlib.contextmanager
def inside(manual: Manual | None) -> Iterator[None]:
    """Run a body, or run it again for its gradient, with these axes manual."""
    with backward_code_watched(), surroundings.manual.holding(manual), contextlib.ExitStack() as stack:
        stack.enter_context(dynamic_index.in_traces())
        if manual and not dispatcher.function_mode_on(_ImplicitPvary):
            stack.enter_context(_ImplicitPvary())
        if manual and not is_tracing() and not dispatcher.dispatch_mode_on(Factories):
            stack.enter_context(Factories(manual.mesh, split=False))
        yield
