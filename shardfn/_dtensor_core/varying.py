"""The inside of `shard_map`: which axes are manual, and the implicit `pvary`.

When a value that is the same along an axis meets one that varies, its gradient is a sum over that axis. Autograd has to
record that, so the `pvary` goes in from a function mode, above autograd, and not from the dispatcher.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardfn._dtensor_core import compat, placement
from shardfn._dtensor_core.cell import state
from shardfn._dtensor_core.fallback import Factories
from shardfn._dtensor_core.layout import Axes, in_mesh_order, without
from shardfn._dtensor_core.placement import varying_axes
from shardfn._dtensor_core.propagator import extracted, mapped
from shardfn._dtensor_core.rules.primitives import Border
from shardfn.errors import ShardingError
from shardfn.mesh import Mesh


class Manual(NamedTuple):
    mesh: Mesh
    axes: Axes


def vary(x: Tensor, mesh: Mesh, axes: Axes) -> Tensor:
    """`x`, varying over `axes` too."""
    return placement.crossed(x, mesh, Border(True, ((),) * x.ndim, without(axes, varying_axes(x))))


def _carries_gradient(x: Tensor) -> bool:
    # A wrapper of `torch.func` reports only its own level's `requires_grad`.
    return x.requires_grad or (compat.is_transform_wrapper(x) and (x.is_floating_point() or x.is_complex()))


def unified(values: Any, mesh: Mesh, spared: Sequence[Any] = ()) -> Any:
    """`values` with every tensor that may carry a gradient varying over all the axes that any does."""
    axes = in_mesh_order(*map(varying_axes, extracted(values)[1]))
    if not axes or not torch.is_grad_enabled():
        return values
    return mapped(
        lambda x: vary(x, mesh, axes) if _carries_gradient(x) and all(x is not s for s in spared) else x, values, Tensor
    )


_READ_ONLY_THE_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as", "__get__", "__set__", "register_hook"}
_AUTOGRAD = {"grad", "backward", "_make_dual", "_unpack_dual"}
_AUGMENTED = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


class _ImplicitPvary(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if state.manual and name not in _READ_ONLY_THE_FIRST and name not in _AUTOGRAD:
            writes = name == "__setitem__" or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
            written = extracted([args[0] if writes and args else None, kwargs.get("out")])[1]
            args, kwargs = unified((args, kwargs), state.manual.mesh, written)
        return func(*args, **kwargs)


def _custom_function(cls: type, apply: Callable[..., Any], args: Sequence[Any]) -> Any:
    if not state.manual or cls.__module__.startswith(("shardfn.", "torch.utils.checkpoint")):
        return apply(*args)
    args = unified(tuple(args), state.manual.mesh)
    outputs = apply(*args)
    tensors = extracted(args)[1]
    axes = in_mesh_order(*map(varying_axes, extracted(outputs)[1]))
    if torch.is_grad_enabled() and any(_carries_gradient(x) and without(axes, varying_axes(x)) for x in tensors):
        names = tuple(axis.name for axis in axes)
        raise ShardingError(
            f"{cls.__name__}.forward returns a value that varies over {names} from arguments that don't, so its "
            f"gradient would lack a sum over devices. Pass it pvary(x, {names}), or pass the varying tensor as an argument."
        )
    return outputs


@contextlib.contextmanager
def inside(manual: Manual | None) -> Iterator[None]:
    """Run a body, or run it again for its gradient, with these axes manual."""
    outer, state.manual = state.manual, manual
    try:
        with contextlib.ExitStack() as stack:
            if manual and not compat.function_mode_on(_ImplicitPvary):
                stack.enter_context(_ImplicitPvary())
            if manual and not outer:
                stack.enter_context(compat.around_custom_functions(_custom_function))
            if manual and not state.trace and not compat.dispatch_mode_on(Factories):
                stack.enter_context(Factories(manual.mesh, split=False))
            yield
    finally:
        state.manual = outer
