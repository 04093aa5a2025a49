"""`custom_gradient` and `closure_convert`: rules that close over tensors, and functions that no longer do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.jit.function import name_of
from shardfn._dtensor_core.primitives import effects
from shardfn._dtensor_core.transforms.control.running import check_callable
from shardfn._dtensor_core.transforms.custom import present
from shardfn.derivatives.custom import closure_converted, custom_vjp
from shardfn.derivatives.outlines import checked_pair, taken_apart, with_tensors
from shardfn.errors import ShardingError


def custom_gradient(fun: Callable[..., Any]) -> Callable[..., Any]:
    """A `custom_vjp` in one function: `fun(*args)` returns its result, and a function from cotangent to gradients.

    That returns a tuple with a gradient for each argument, or a lone tensor.
    """
    check_callable("custom_gradient", fun=fun)

    def forward(*args: Any) -> tuple[Any, Any]:
        result, pull = checked_pair(fun(*args), f"custom_gradient: {name_of(fun)} must return (result, function)")
        check_callable("custom_gradient", **{f"the second result of {name_of(fun)}": pull})
        return result, pull

    def backward(pull: Callable[[Any], Any], cotangent: Any) -> Any:
        gradients = pull(cotangent)
        return gradients if isinstance(gradients, tuple | list) else (gradients,)

    @functools.wraps(fun, updated=())
    def result_alone(*args: Any) -> Any:
        return forward(*args)[0]

    differentiable = custom_vjp(result_alone)
    differentiable.defvjp(forward, backward)
    return differentiable


def closure_convert(fun: Callable[..., Any], *example_args: Any) -> tuple[Callable[..., Any], list[Tensor]]:
    """`(converted, consts)`: the float tensors that `fun` closes over, and `fun` as a function of `(*args, *consts)`.

    So a `custom_vjp` can take them as arguments, and give their gradients. `fun` runs once to find them, and the
    `args` must be like the examples.
    """
    check_callable("closure_convert", fun=fun)
    where, (examples, outline) = f"closure_convert({name_of(fun)})", taken_apart(with_tensors(example_args))
    with effects.muted():
        closed = closure_converted(where, lambda *xs: fun(*outline.rebuilt(xs)), examples, [fun, outline.others])
    closed.random.restore()
    again, closure, count = closed.again, closed.closure, len(example_args)
    places, consts = present(closure)
    types = {path: (own.shape, own.dtype) for path, own in outline.types.items()}

    def converted(*args: Any) -> Any:
        given = dict(trees.with_paths(with_tensors(args[:count])))
        found = {path: (x.shape, x.dtype) for path, x in given.items() if isinstance(x, Tensor)}
        others = {path: x for path, x in given.items() if path not in found}
        if (found, others, len(args)) != (types, outline.others, count + len(places)):
            raise ShardingError(
                f"{where} takes {count} arguments like the examples, and then {len(places)} consts. Tensors must have "
                "the examples' shapes and dtypes, and anything else but a float their values."
            )
        new = dict(zip(places, args[count:]))
        tensors = *(given[path] for path in types), *(new.get(at, x) for at, x in enumerate(closure))
        return again(*tensors, grad_enabled=torch.is_grad_enabled())

    return converted, consts
