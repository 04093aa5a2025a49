"""Exchanging the C++ tensors behind two Python objects, also while C++ code holds them weakly.

torch refuses a swap while there is a weak reference, and a profiler that records shapes keeps one to every operand of
every op for as long as its results live. Such a reference is to the C++ tensor, which a swap neither moves nor frees.
"""

import ctypes
import functools
import operator
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import dispatcher, patches
from shardfn.errors import ShardingError

_C: Any = torch._C
_swap = _C._swap_tensor_impl


class _Counts(ctypes.Structure):
    """The start of a `c10::intrusive_ptr_target`. All the strong references together hold one weak one."""

    _fields_ = (
        ("vtable", ctypes.c_void_p),
        ("strong", ctypes.c_uint32),
        ("weak", ctypes.c_uint32, 31),
        ("has_python_object", ctypes.c_uint32, 1),
    )


def _counts(tensor: Tensor) -> _Counts:
    with dispatcher.without_function_modes():
        return _Counts.from_address(tensor._cdata)


@functools.cache
def _check_layout() -> None:
    with dispatcher.plain_torch():
        probe = torch.empty(0, device="cpu")
    counts = _counts(probe)
    before, references = counts.weak, [_C._WeakTensorRef(probe) for _ in range(2)]
    if (counts.weak, counts.has_python_object) != (before + len(references), 1):
        raise patches.unsupported("tensors count their references in another way")


def exchange_insides(a: Tensor, b: Tensor) -> None:
    """Exchange what two tensor objects stand for. If it has worked once, it can't fail."""
    _check_layout()
    counts = [_counts(a), _counts(b)]
    hide = [functools.partial(setattr, count, "weak", 1) for count in counts]
    restore = [functools.partial(setattr, count, "weak", count.weak) for count in counts]
    # No bytecode runs between these calls, so no other thread, signal or collection sees the wrong counts.
    list(map(operator.call, [*hide, functools.partial(_swap, a, b), *restore]))


def _holders(tensor: Any) -> int:
    """The references to the C++ tensor, of which the Python object is one."""
    return tensor._use_count()


def _accumulator(leaf: Tensor) -> Any:
    """The node that adds to the leaf's `.grad`, if anything may hold that. It holds the leaf in turn."""
    if _holders(leaf) == 1 or not leaf.requires_grad:
        return None
    with torch.inference_mode(False):
        return torch.autograd.graph.get_gradient_edge(leaf).node


def is_held(leaf: Tensor) -> bool:
    """Whether a view or a graph's saved tensor refers to it. A swap would leave those with the old insides."""
    accumulator = _accumulator(leaf)
    return _holders(leaf) > (1 if accumulator is None else 2)


def _refuse_gradient(gradients: Any) -> None:
    raise ShardingError(
        "This backward pass reaches a weight as it was before it was sharded, so its gradient would be lost. Run the "
        "forward pass again, and take any view of the weight again."
    )


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Make the leaf `tensor` into `other`, keeping the user's hooks on it. Older graphs can no longer reach it."""
    accumulator = _accumulator(tensor)
    exchange_insides(tensor, other)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    tensor.__dict__, other.__dict__ = vars(other), vars(tensor)
    if accumulator is not None:
        accumulator.register_prehook(_refuse_gradient)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            ours = [key for key, hook in hooks.items() if str(getattr(hook, "__module__", "")).startswith("shardfn.")]
            for key in ours:
                del hooks[key]
            setattr(tensor, name, hooks)  # the setter is what connects them to the new insides
