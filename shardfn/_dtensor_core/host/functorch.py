"""What the engine asks of the private APIs of `torch.func` and of forward-mode autograd."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from shardfn._dtensor_core.host.dispatcher import plain_torch

_C: Any = torch._C

transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_transform_wrapper: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
unwrapped_if_dead: Callable[[Tensor], Tensor] = _C._functorch.unwrap_if_dead
level_of: Callable[[Tensor], int] = _C._functorch.maybe_get_level


def in_older_vmap() -> bool:
    """The one behind `is_grads_batched=True` and `vectorize=True`, which knows no tensor subclass."""
    return _C._dispatch_tls_is_dispatch_key_included(_C._parse_dispatch_key("VmapMode"))


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor beneath all of `torch.func`'s wrappers."""
    while is_transform_wrapper(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def unlifted(made: Tensor, source: Tensor) -> Tensor:
    """A copy or a view of `source`, without the wrappers that running transforms have put on it and `source` lacks.

    Those carry no derivative, and would be out of place in a custom rule, which runs beneath these transforms.
    """
    while level_of(made) > max(map(level_of, layers(source))):
        made = _C._functorch.get_unwrapped(made)
    return made


def is_boxed(tensor: Tensor) -> bool:
    """Whether it is the wrapper of a transform that has ended, as are the tensors that a `vjp` keeps."""
    return _C._functorch.is_dead_tensor_wrapper(tensor)


def unboxed(tensor: Tensor) -> Tensor:
    """Without all such wrappers. Under a running transform, an op takes off only one of them."""
    while is_boxed(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def boxed(tensor: Tensor) -> Tensor:
    """A new such wrapper. Ops take the tensor out of it, with its own history, whatever history the wrapper gets."""
    tensor = unboxed(tensor)
    with contextlib.ExitStack() as levels:
        level = 0
        while level <= max(_C._functorch.maybe_get_level(tensor), 0):
            level = _C._functorch._grad_increment_nesting()
            levels.callback(_C._functorch._grad_decrement_nesting)
        return _C._functorch._wrap_for_grad(tensor, level)


def batch_dims(tensor: Tensor) -> list[int]:
    """The dims that `vmap` hides, innermost wrapper first: deleting them in turn leaves the visible ones."""
    hidden = []
    while is_transform_wrapper(tensor):
        if _C._functorch.is_batchedtensor(tensor):
            hidden.append(_C._functorch.maybe_get_bdim(tensor))
        tensor = _C._functorch.get_unwrapped(tensor)
    return hidden[::-1]


def vmap_levels(tensor: Tensor) -> set[int]:
    """Those of the `vmap`s that batch it."""
    return {_C._functorch.maybe_get_level(layer) for layer in layers(tensor) if _C._functorch.is_batchedtensor(layer)}


def running_vmap_levels() -> set[int]:
    stack = _C._functorch.get_interpreter_stack() or ()
    return {level.level() for level in stack if level.key() == _C._functorch.TransformType.Vmap}


def is_differentiating() -> bool:
    """Whether a `grad`, `vjp` or `jvp` is running. Those refuse a write into a tensor that was made outside them."""
    kinds = _C._functorch.TransformType.Grad, _C._functorch.TransformType.Jvp
    return any(level.key() in kinds for level in _C._functorch.get_interpreter_stack() or ())


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0 and _C._is_fwd_grad_enabled()


def forward_mode(is_on: bool) -> contextlib.AbstractContextManager[None]:
    """Whether ops in the block compute tangents, as `torch.set_grad_enabled` says for gradients."""
    return forward_ad._set_fwd_grad_enabled(is_on)


def without_tangent(tensor: Tensor) -> Tensor:
    """Without that of the innermost `jvp`. Outer ones keep theirs."""
    return forward_ad.unpack_dual(tensor).primal


def is_dead_replay(error: RuntimeError) -> bool:
    """Whether autograd failed to replay a stale view, as it does once the view's `torch.func` transform has ended."""
    return str(error).startswith("new_fn INTERNAL ASSERT FAILED")


@contextlib.contextmanager
def own_dual_level() -> Iterator[None]:
    """Lets `torch.func.jvp` run inside a `forward_ad.dual_level`, as it does inside another `jvp`."""
    from torch._functorch import eager_transforms

    nested = forward_ad._current_level >= 0 and not eager_transforms.JVP_NESTING
    eager_transforms.JVP_NESTING += nested
    try:
        yield
    finally:
        eager_transforms.JVP_NESTING -= nested


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def layers(tensor: Tensor) -> list[Tensor]:
    """`tensor`, and what is beneath each of `torch.func`'s wrappers. Each layer has its own `requires_grad`."""
    found = [tensor]
    while is_transform_wrapper(found[-1]):
        found.append(_C._functorch.get_unwrapped(found[-1]))
    return found


def batched_where_draws_differ() -> Tensor | None:
    """A dummy tensor that is batched by each running `vmap` with `randomness="different"`, if there are any."""
    from torch._functorch import pyfunctorch

    running = pyfunctorch.retrieve_all_functorch_interpreters()
    maps = [i for i in running if isinstance(i, pyfunctorch.VmapInterpreter) and i.randomness() == "different"]
    if not maps:
        return None
    with plain_torch():
        dummy = torch.empty([i.batch_size() for i in maps])
    for interpreter in maps:
        dummy = _C._functorch._add_batch_dim(dummy, 0, interpreter.level())
    return dummy


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is running. It is the one transform that takes no `autograd.Function`."""
    stack = _C._functorch.get_interpreter_stack() or ()
    return any(level.key() == _C._functorch.TransformType.Functionalize for level in stack)
