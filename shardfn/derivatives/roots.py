"""`custom_root`: derivatives of a solver's result by the implicit function theorem."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import functorch, trees
from shardfn._dtensor_core.transforms.control import numbers
from shardfn._dtensor_core.transforms.control.running import check_callable
from shardfn._dtensor_core.transforms.custom import Tensors, is_differentiated, rehearse, undifferentiated
from shardfn.derivatives.custom import closure_converted, repeatable
from shardfn.derivatives.gradients import stop_gradient
from shardfn.derivatives.implicit import Equation, Operator
from shardfn.derivatives.outlines import checked_pair, taken_apart, with_tensors


@torch.compiler.disable
def custom_root(
    f: Callable[[Any], Any],
    initial_guess: Any,
    solve: Callable[[Callable[[Any], Any], Any], Any],
    tangent_solve: Callable[[Callable[[Any], Any], Any], Any],
    has_aux: bool = False,
) -> Any:
    """`solve(f, initial_guess)`, a root of `f`, with derivatives by the tensors that `f` closes over.

    `solve` is never differentiated. `tangent_solve(g, y)` must return the `x` for which the linear `g(x)` is `y`. If it
    is not itself linear in `y`, as an iterative solver is not, reverse mode calls it on the transpose of `g`. With
    `has_aux`, `solve` returns `(root, aux)`, and so does this.
    """
    check_callable("custom_root", f=f, solve=solve, tangent_solve=tangent_solve)
    # A Python float takes the precision of what it meets, as in a loop's carry.
    guess = with_tensors(trees.map_only(float, numbers.weak, stop_gradient(initial_guess)))
    with undifferentiated():
        solution, aux = solve(f, guess), None
    if has_aux:
        solution, aux = checked_pair(solution, "custom_root: with has_aux, solve must return (root, aux)")
    root: Tensors
    root, outline = taken_apart(stop_gradient(with_tensors(solution)))

    def like_the_root(tree: Any, what: str) -> tuple[Tensor, ...]:
        found = outline.derivatives_in(tree, f"custom_root: {what}", "the result of solve")
        return tuple(own.filled(x) for own, x in zip(outline.types.values(), found))

    def flat(*point: Tensor) -> tuple[Tensor, ...]:
        return like_the_root(f(outline.rebuilt(point)), "the result of f")

    def solve_linear(g: Operator, y: Tensors) -> Tensors:
        def on_trees(tangent: Any) -> Any:
            return outline.rebuilt(g(like_the_root(tangent, "the argument of g")))

        return like_the_root(tangent_solve(on_trees, outline.rebuilt(y)), "the result of tangent_solve")

    like_the_root(guess, "initial_guess")
    if torch.is_grad_enabled() or functorch.forward_mode_active():
        closed = closure_converted("custom_root: f", flat, root, [f])
        if is_differentiated(closed.closure):
            equation = Equation(repeatable(closed.again, closed.random), len(root), solve_linear, [tangent_solve])
            rehearse(equation.push, [*root, *closed.closure], [*[None] * len(root), *closed.closure])
            root = equation.root([*root, *closed.closure])
    return (outline.rebuilt(root), stop_gradient(aux)) if has_aux else outline.rebuilt(root)
