"""Giving a tensor object the insides of another for a while.

The function that is traced or run again then meets the user's own objects, with their classes and attributes, by
whichever way it reaches them: as keys of a dict, or in a tuple.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from shardfn._dtensor_core.capture import exclusion
from shardfn._dtensor_core.guards import access
from shardfn._dtensor_core.guards.checks import ENGINE_ATTRIBUTES
from shardfn._dtensor_core.host import autograd, dispatcher, swaps
from shardfn._dtensor_core.tensor.cell import Sharded, plain_class, sharded_class


def users_attributes(tensor: Tensor) -> dict[str, object]:
    return {name: item for name, item in vars(tensor).items() if name not in ENGINE_ATTRIBUTES}


def has_own_ops(tensor: Tensor) -> bool:
    """Whether the tensor's class changes what ops mean, so that nothing can stand in for it."""
    bases = plain_class(tensor).__mro__
    own = bases[: bases.index(Tensor)]
    functions = [vars(base).get("__torch_function__", dispatcher.no_torch_function) for base in own]
    return any(fn is not dispatcher.no_torch_function for fn in functions) or any(
        "__torch_dispatch__" in vars(base) for base in own
    )


def _exchange_cells(a: Tensor, b: Tensor) -> None:
    first, second = vars(a).pop("_cell", None), vars(b).pop("_cell", None)
    for tensor, cell in ((a, second), (b, first)):
        if cell is not None:
            vars(tensor)["_cell"] = cell


def exchange(a: Tensor, b: Tensor) -> None:
    """Make each of two tensors that the engine has made into the other, for good."""
    swaps.exchange_insides(a, b)
    _exchange_cells(a, b)
    a.__class__, b.__class__ = type(b), type(a)


in_place: dict[int, list[Tensor]] = {}
"""By its `id`, each tensor that is swapped now, followed by the objects that hold what it was, oldest first."""


def depth(tensor: Tensor) -> int:
    """How many swaps the tensor is under."""
    return len(in_place.get(id(tensor), [tensor])) - 1


def _forget_swap(tensor: Tensor) -> None:
    in_place[id(tensor)].pop()
    if len(in_place[id(tensor)]) == 1:
        del in_place[id(tensor)]


class CannotSwap(Exception):
    """The tensor has `retain_grad()`, and the gradient that it keeps would be hidden with its insides."""


def _restore_marks(tensor: Tensor, marks: dict[str, object]) -> None:
    for name, mark in marks.items():
        access.put_name(vars(tensor), name, access.MISSING if mark is None else mark)


@contextlib.contextmanager
def swapped(tensor: Tensor, other: Tensor, retain_grad: Callable[[], None] = lambda: None) -> Iterator[None]:
    """In this block the object `tensor` is what `other` was, and has no hooks. Leave `other` alone meanwhile.

    `retain_grad` takes the place of that method. Each change is undone even if making or undoing another one fails.
    """
    if tensor.retains_grad:
        raise CannotSwap
    own_class, other_class = type(tensor), type(other)
    marks = {name: vars(tensor).get(name) for name in ("_is_param", "retain_grad")}
    is_parameter, kind = isinstance(tensor, nn.Parameter), plain_class(tensor)
    hooks = autograd.hooks_of(tensor)
    with contextlib.ExitStack() as undo:
        undo.enter_context(exclusion.swapping(tensor))
        undo.callback(_restore_marks, tensor, marks)
        undo.callback(setattr, other, "__class__", other_class)
        undo.callback(setattr, tensor, "__class__", own_class)
        for exchange in (swaps.exchange_insides, _exchange_cells):
            exchange(tensor, other)
            undo.callback(exchange, tensor, other)
        tensor.__class__, other.__class__ = sharded_class(kind) if isinstance(other, Sharded) else kind, own_class
        if is_parameter:
            vars(tensor)["_is_param"] = True
            if type(tensor) is Tensor:
                tensor.__class__ = nn.Parameter
        vars(tensor)["retain_grad"] = retain_grad
        vars(other)["_is_set_aside"] = True
        undo.callback(vars(other).pop, "_is_set_aside")
        in_place.setdefault(id(tensor), [tensor]).append(other)
        undo.callback(_forget_swap, tensor)
        undo.callback(autograd.set_hooks, tensor, hooks)
        autograd.set_hooks(tensor, (None, None))
        torch.clear_autocast_cache()  # a cast weight must not be used on the other side of a swap
        undo.callback(torch.clear_autocast_cache)
        yield
        if tensor.retains_grad:  # by `Tensor.retain_grad(tensor)`
            retain_grad()
