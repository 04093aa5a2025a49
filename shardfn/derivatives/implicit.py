"""The implicit function theorem on flat tensors.

Each derivative of a root solves a linear system. That solution is a root too, so no order differentiates a solver.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.host import functorch
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.surroundings import is_tracing
from shardfn._dtensor_core.transforms import staged
from shardfn._dtensor_core.transforms.control import masking
from shardfn._dtensor_core.transforms.control.branch import BranchPair
from shardfn._dtensor_core.transforms.custom import (
    Derivatives,
    Tensors,
    is_differentiated,
    present,
    spread,
    transposed,
    undifferentiated,
    with_derivative,
)
from shardfn._dtensor_core.transforms.linearity import NotLinear, raise_if
from shardfn.errors import ShardingError

Operator = Callable[[Tensors], Tensors]
Solver = Callable[[Operator, Tensors], Tensors]
"""Takes `g` and `y`, and gives the `x` for which `g(x)` is `y`."""

_POOR_RESIDUAL = 0.01
"""A solver that leaves more of the right-hand side has either been cut short, or has solved another system."""

_SOLVE_WHAT_IT_GETS = (
    "custom_root: reverse mode calls tangent_solve on the transpose of g, since it {why}. But it {fault}. "
    "It must solve the system that it is given, and not one that it closes over or takes for granted."
)


def _filled(derivatives: Derivatives, likes: Tensors) -> list[Tensor]:
    return [torch.zeros_like(like) if x is None else x for x, like in zip(derivatives, likes)]


def _norm(tensors: Tensors) -> Tensor:
    """That of them all, in `shard_map` over all their devices."""
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)
    total = functools.reduce(torch.add, (x.abs().square().sum() for x in wide))
    if mesh := placement.mesh_under(total):
        total = placement.summed(total, mesh, placement.varying_axes(total))
    return total.sqrt()


def _residual(g: Operator, x: Tensors, y: Tensors) -> Tensor:
    return _norm(list(map(torch.sub, g(x), y)))


def _check_solution(solve: Solver, g: Operator, y: Tensors, residual: Tensor, message: str) -> None:
    """Raise if `solve` has left a poor `residual` on the transpose of `g`, and does ten times better on `g` itself."""
    is_poor = residual > _POOR_RESIDUAL

    def compare() -> None:
        raise_if(is_poor & (residual > 10 * _residual(g, solve(g, y), y)), message)

    flag = masking.anywhere(is_poor)
    if is_tracing():
        BranchPair(compare, lambda: None, ()).traced(flag)
    elif not flag.is_meta and flag:
        compare()


class _Noted:
    """An operator that knows whether it was called. A loop's body may change this, unlike a variable of a closure."""

    def __init__(self, operator: Operator) -> None:
        self.__wrapped__, self.is_used = operator, False

    def __call__(self, x: Tensors) -> Tensors:
        self.is_used = True
        return self.__wrapped__(x)


def _solve_transposed(solve: Solver, g: Operator, transpose: Operator, y: Tensors) -> Tensors:
    """The `x` for which `transpose(x)` is `y`, by a solver for `g`.

    As in JAX, a solver that is linear in `y` is transposed. Any other gets the transposed system, and a right-hand side
    of norm 1, so that an absolute tolerance does not swallow a small cotangent.
    """
    try:
        return _filled(transposed(lambda b: solve(g, _filled(b, y)), y, y, "{why}", may_be_affine=True), y)
    except NotLinear as error:
        refusal = functools.partial(_SOLVE_WHAT_IT_GETS.format, why=f"takes y and {error}")
    size, noted = _norm(y), _Noted(transpose)
    unit = [(x / size.masked_fill(size == 0, 1)).to(x.dtype) for x in y]
    found = solve(noted, unit)
    if not noted.is_used:
        raise ShardingError(refusal(fault="never calls g"))
    message = refusal(fault="solves that system far worse than it solves g")
    _check_solution(solve, g, unit, _residual(transpose, found, unit), message)
    return [torch.where(size == 0, 0, x * size).to(x.dtype) for x in found]


@attrs.frozen
class Equation:
    """`residual(*root, *parameters)` is zero. The root has `count` tensors, and with the parameters makes a point."""

    residual: staged.Flat
    count: int
    solve: Solver
    functions: Sequence[Any]
    """The user's own, which `solve` calls."""
    is_transposed: bool = False
    """Whether `solve` was written for the transpose of this equation's Jacobian."""

    def root(self, point: Tensors) -> Tensors:
        """The root, as a differentiable function of the parameters."""
        return with_derivative(point[: self.count], point, self.push, False, self.functions, self._pull)

    def _jvp(self, point: Tensors, tangents: Derivatives) -> Tensors:
        chosen, given = present(tangents)
        part = staged.of_some(self.residual, point, chosen, lambda *_: True)
        with functorch.own_dual_level():
            return torch.func.jvp(part, tuple(point[at] for at in chosen), tuple(given))[1]

    def _vjp(self, point: Tensors, cotangents: Tensors, chosen: Sequence[int]) -> Derivatives:
        part = staged.of_some(self.residual, point, chosen, lambda *_: True)
        return staged.pull_back(part, [point[at] for at in chosen], cotangents, torch.is_grad_enabled())

    def _times(self, transposes: bool, point: Tensors, x: Tensors) -> Tensors:
        """`x` times the Jacobian by the root, or times its transpose."""
        return _filled(self._vjp(point, x, range(self.count)), x) if transposes else self._jvp(point, x)

    def _solved(self, transposes: bool, point: Tensors, y: Tensors) -> Tensors:
        """The inverse of `_times`."""
        count, is_other_way = self.count, transposes != self.is_transposed

        def solution(point: Tensors, y: Tensors) -> Tensors:
            own, other = (functools.partial(self._times, way, point) for way in (transposes, not transposes))
            return _solve_transposed(self.solve, other, own, y) if is_other_way else self.solve(own, y)

        def mismatch(*tensors: Tensor) -> tuple[Tensor, ...]:
            x, y, point = tensors[:count], tensors[count : 2 * count], tensors[2 * count :]
            return tuple(map(torch.sub, self._times(transposes, point, x), y))

        if proofs.any_varies(y):  # this is a part of a linear function, and so must itself be linear
            return solution(point, y)
        with undifferentiated():
            x = [each.detach() for each in solution([at.detach() for at in point], [each.detach() for each in y])]
        system = attrs.evolve(self, residual=mismatch, is_transposed=is_other_way)
        return system.root([*x, *y, *point]) if is_differentiated([*y, *point]) else x

    def push(self, inputs: Tensors, tangents: Derivatives) -> Derivatives:
        if not present(tangents)[0]:
            return [None] * self.count
        point = [*self.root(inputs), *inputs[self.count :]]  # a higher derivative moves the root too
        return [-x for x in self._solved(False, point, self._jvp(point, tangents))]

    def _pull(self, wanted: Sequence[bool], inputs: Tensors, cotangents: Derivatives) -> Derivatives:
        chosen = [at for at in range(self.count, len(inputs)) if wanted[at]]
        if not chosen:
            return [None] * len(inputs)
        point = [*self.root(inputs), *inputs[self.count :]]
        adjoint = self._solved(True, point, _filled(cotangents, point))
        return spread(self._vjp(point, [-x for x in adjoint], chosen), chosen, len(inputs))
