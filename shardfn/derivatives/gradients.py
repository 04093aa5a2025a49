"""Gradients and transposes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.jit.function import name_of
from shardfn._dtensor_core.primitives.placement import is_inexact
from shardfn._dtensor_core.transforms.control.running import check_callable
from shardfn._dtensor_core.transforms.custom import present, spread
from shardfn._dtensor_core.transforms.linearity import run_if_linear
from shardfn.derivatives.outlines import Outline, checked_pair, conjugated, taken_apart, with_tensors
from shardfn.errors import ShardingError

_NOT_LINEAR = (
    "linear_transpose needs a linear function of its argument, but this one {why}. For the transpose of the "
    "derivative at a point, use torch.func.vjp."
)


def _check_differentiable(where: str, number: int, tree: Any, allow_int: bool = False) -> None:
    for path, leaf in trees.with_paths(tree):
        is_integer = isinstance(leaf, int) or (isinstance(leaf, Tensor) and not is_inexact(leaf))
        if not (allow_int if is_integer else isinstance(leaf, Tensor | None)):
            remedy = (
                "Pass dict(module.named_parameters()), and call torch.func.functional_call."
                if isinstance(leaf, torch.nn.Module)
                else "Make it a float, pass it in another argument, or mark its field with tree.static()."
            )
            raise ShardingError(
                f"{where}: args[{number}]{trees.path_text(path)} is a {getattr(leaf, 'dtype', type(leaf).__name__)}, "
                f"and only real and complex tensors have derivatives. {remedy}"
            )


def _checked_scalar(where: str, value: Any, holomorphic: bool) -> Tensor:
    value = with_tensors(value)
    if not isinstance(value, Tensor) or value.ndim:
        found = f"one of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ShardingError(
            f"{where} needs a function that returns a 0-d tensor; got {found}. Reduce it with .sum(), or pass "
            "has_aux=True to return more."
        )
    if not (value.is_complex() if holomorphic else value.is_floating_point()):
        raise ShardingError(f"{where} needs a real result, or a complex one with holomorphic=True; got {value.dtype}.")
    return value


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., tuple[Any, Any]]:
    """The function that gives `(value, gradient)` of `fun`, which returns a scalar, by the arguments at `argnums`.

    With `has_aux`, `fun` returns `(value, aux)`, and this gives `((value, aux), gradient)`. With `holomorphic`, the
    arguments and the value are complex. With `allow_int`, an integer leaf gets zeros, and is no error.
    """
    check_callable("grad", fun=fun)
    given, where = list(argnums) if isinstance(argnums, Sequence) else [argnums], f"grad({name_of(fun)})"
    if not all(hasattr(number, "__index__") for number in given):
        raise ShardingError(f"{where}: argnums must be positions of arguments, such as (0, 1); got {argnums!r}.")

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        numbers = [operator.index(n) % len(args) for n in given if -len(args) <= n < len(args)]
        if len(set(numbers)) < len(given):
            raise ShardingError(
                f"{where}: argnums is {argnums}, but the call has {len(args)} positional arguments. Name each once, "
                "and pass it by position."
            )
        chosen = with_tensors([args[number] for number in numbers])
        for number, tree in zip(numbers, chosen):
            _check_differentiable(where, number, tree, allow_int)
        tensors, outline = taken_apart(chosen)
        (places, floats), extras = present(tensors), list[Outline]()
        if holomorphic and not all(x.is_complex() for x in floats):
            raise ShardingError(f"{where}: with holomorphic=True the arguments must be complex.")

        def flat(own: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            new = dict(zip(places, own))
            replaced = dict(zip(numbers, outline.rebuilt(new.get(at, x) for at, x in enumerate(tensors))))
            value, aux = fun(*(replaced.get(at, arg) for at, arg in enumerate(args)), **kwargs), None
            if has_aux:
                value, aux = checked_pair(value, f"{where}: with has_aux the function must return (value, aux)")
            value = _checked_scalar(where, value, holomorphic)
            results, extra = taken_apart((value, aux))
            extras.append(extra)
            return value.real if holomorphic else value, results

        gradients, results = torch.func.grad(flat, has_aux=True)(floats) if floats else ([], flat([])[1])
        found = spread(list(map(conjugated, gradients)), places, len(tensors))
        slopes = outline.rebuilt(torch.zeros_like(x) if slope is None else slope for slope, x in zip(found, tensors))
        slopes = trees.map_only(int, lambda _: 0, slopes) if allow_int else slopes
        value, aux = extras[0].rebuilt(results)
        return (value, aux) if has_aux else value, tuple(slopes) if isinstance(argnums, Sequence) else slopes[0]

    return torch.compiler.disable(differentiated)


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[..., Any]:
    """As `value_and_grad`, without the value. With `has_aux` it gives `(gradient, aux)`."""
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated


def stop_gradient(x: Any) -> Any:
    """The tree `x` with its tensors detached."""
    return trees.map_only(Tensor, Tensor.detach, x)


def linear_transpose(fun: Callable[..., Any], *primals: Any) -> Callable[[Any], tuple[Any, ...]]:
    """The transpose of `fun`, which must be linear: it maps a tree like the result to a tuple like the `primals`.

    Their values are not read, so they may be meta tensors. As in JAX, a complex transpose is not conjugated.
    """
    check_callable("linear_transpose", fun=fun)
    primals = with_tensors(primals)
    for number, tree in enumerate(primals):
        _check_differentiable("linear_transpose", number, tree)

    @torch.compiler.disable
    def transpose(cotangent: Any) -> tuple[Any, ...]:
        (likes, outline), outputs = taken_apart(primals), list[Outline]()
        device = next((x.device for x in taken_apart(cotangent)[0]), None)

        def flat(*points: Tensor) -> list[Tensor]:
            results, output = taken_apart(with_tensors(fun(*outline.rebuilt(points))))
            outputs.append(output)
            return present(results)[1]

        zeros = [
            torch.zeros(x.shape, dtype=x.dtype, device=device) if x.is_meta else torch.zeros_like(x) for x in likes
        ]
        pull = torch.func.vjp(lambda *points: run_if_linear(flat, _NOT_LINEAR, *points), *zeros)[1]
        seeds = outputs[0].derivatives_in(cotangent, "linear_transpose: the cotangent", "the function's result")
        filled = present([own.filled(seed) for own, seed in zip(outputs[0].types.values(), seeds)])[1]
        return outline.rebuilt(map(conjugated, pull(tuple(map(conjugated, filled)))))

    return transpose
