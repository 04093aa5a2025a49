"""Functions with derivatives of the user's own."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.capture.closure import Closed
from shardfn._dtensor_core.guards.reach import tensors_within
from shardfn._dtensor_core.host import autograd, functorch, trees
from shardfn._dtensor_core.host.ambient import RandomState
from shardfn._dtensor_core.jit.function import name_of, parameter_names
from shardfn._dtensor_core.layout.layout import in_mesh_order
from shardfn._dtensor_core.primitives import effects
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.surroundings import current_manual
from shardfn._dtensor_core.transforms import func_rules, staged, varying
from shardfn._dtensor_core.transforms.control.running import check_callable
from shardfn._dtensor_core.transforms.custom import (
    Derivatives,
    Tensors,
    is_differentiated,
    present,
    refusing_derivatives,
    rehearse,
    spread,
    with_derivative,
)
from shardfn.derivatives.gradients import stop_gradient
from shardfn.derivatives.outlines import Outline, checked_pair, conjugated, taken_apart, with_tensors
from shardfn.errors import ShardingError


def repeatable(fn: Callable[..., Any], random: RandomState) -> Callable[..., Any]:
    """`fn`, for a derivative to run again: with the draws from `random` on, and without its callbacks."""
    transformed = functorch.transforms_active()

    def again(*tensors: Tensor) -> Any:
        outlines: list[Outline] = []

        def flat() -> list[Tensor]:
            results, outline = taken_apart(fn(*tensors))
            outlines.append(outline)
            return results

        with random.replayed(), effects.muted():
            results = func_rules.drawing_as(transformed, flat)
        return outlines[0].rebuilt(results)

    return again


def closure_converted(where: str, fn: Callable[..., Any], tensors: Tensors, roots: Sequence[Any]) -> Closed:
    """Run `fn` on detached tensors, to find all else that it uses."""
    with functorch.forward_mode(False):
        closed = Closed(varying.rerun(fn), [x.detach() for x in tensors], roots=roots)
    if closed.obstacle:
        raise ShardingError(
            f"{where} must run again for the derivative, but it {closed.obstacle}. Make it a pure function."
        )
    return closed


class _CustomFunction:
    """What `custom_jvp` and `custom_vjp` share: a function, its rules, and the arguments that have no derivative."""

    def __init__(
        self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        check_callable(type(self).__name__, fun=fun)
        functools.update_wrapper(self, fun, updated=())
        self.fun, self._where, names = fun, f"{type(self).__name__}({name_of(fun)})", parameter_names(fun)
        are_lists = isinstance(nondiff_argnums, tuple | list | range) and isinstance(nondiff_argnames, tuple | list)
        if not are_lists or not all(type(n) is int for n in nondiff_argnums) or set(nondiff_argnames) - set(names):
            raise ShardingError(
                f"{self._where}: nondiff_argnums must be a tuple of positions, and nondiff_argnames one of names among "
                f"{names}; got {nondiff_argnums!r} and {nondiff_argnames!r}."
            )
        self.nondiff_argnums = tuple(sorted({*nondiff_argnums, *map(names.index, nondiff_argnames)}))
        try:
            self.__signature__ = inspect.signature(fun)
        except ValueError:  # a built-in
            self.__signature__ = inspect.signature(lambda *args: None)
        self._define()

    def _define(self, *rules: Callable[..., Any], symbolic_zeros: bool = False) -> None:
        """A guard looks at `__wrapped__` alone, so that holds all the functions whose state a trace may read."""
        if symbolic_zeros:
            raise ShardingError(f"{self._where} has no symbolic_zeros. Leave it out, and the rule gets real zeros.")
        self._rules, self.__wrapped__ = rules, (self.fun, self.nondiff_argnums, *rules)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        if only_by_name := sorted(kwargs.keys() & bound.kwargs.keys()):
            raise ShardingError(f"{self._where}: its rules take arguments by position, and {only_by_name} have none.")
        if any(not -len(bound.args) <= number < len(bound.args) for number in self.nondiff_argnums):
            raise ShardingError(
                f"{self._where}: nondiff_argnums is {self.nondiff_argnums}, but it has {len(bound.args)} arguments."
            )
        return bound.args

    def _closure_error(self) -> str:
        return (
            f"{self._where} is differentiated by a tensor that it closes over, for which its rule has no derivative. "
            "Pass that tensor as an argument, or detach it outside the function."
        )

    def _differentiable(self, fixed: tuple[Any, ...], free: tuple[Any, ...], merged: Callable[..., Any]) -> Any:
        """The call, with its derivative. `merged(fixed, free)` puts the two kinds of argument in the user's order."""
        raise NotImplementedError

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._rules:
            raise ShardingError(f"{self._where} has no rule yet. Call its def{type(self).__name__[-3:]} first.")
        args = self._positional(args, kwargs)
        nondiff = sorted({number % len(args) for number in self.nondiff_argnums})
        order = [*nondiff, *(number for number in range(len(args)) if number not in nondiff)]
        fixed = stop_gradient(tuple(args[number] for number in nondiff))
        free = with_tensors(tuple(args[number] for number in order[len(nondiff) :]))

        def merged(fixed: Sequence[Any], free: Sequence[Any]) -> list[Any]:
            return spread([*fixed, *free], order, len(order))

        tensors = [leaf for leaf in trees.leaves(free) if isinstance(leaf, Tensor)]
        # As in JAX, where it is a part of a linear function the transpose is that of `fun`, whatever the rule says.
        if proofs.any_varies(tensors) or not is_differentiated(tensors):
            return self.fun(*merged(fixed, free))
        proofs.refuse(f"{self._where} in a traced loop or branch, where its rule would be taken for it", tensors)
        return self._differentiable(fixed, free, merged)


class custom_jvp(_CustomFunction):
    """`fun`, with the forward derivative that `defjvp` gives it. Reverse mode is the transpose of that.

    The arguments at `nondiff_argnums` have no derivative, and come first in the rule's arguments.
    """

    def defjvp(self, jvp: Callable[..., Any], symbolic_zeros: bool = False) -> Callable[..., Any]:
        """Set the rule: `jvp(*nondiff, primals, tangents)` returns `(result, tangent)`, and is linear in `tangents`."""
        check_callable("defjvp", jvp=jvp)
        self._define(jvp, symbolic_zeros=symbolic_zeros)
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """Set a rule for each argument, or `None`: `jvp(tangent, result, *primals)` is its share of the tangent."""
        check_callable("defjvps", **{f"jvps[{at}]": jvp for at, jvp in enumerate(jvps) if jvp is not None})
        if self.nondiff_argnums:
            raise ShardingError(f"{self._where} has nondiff_argnums, so it takes defjvp, and not defjvps.")
        self.defjvp(functools.partial(_sum_of_shares, self, jvps))

    def _differentiable(self, fixed: tuple[Any, ...], free: tuple[Any, ...], merged: Callable[..., Any]) -> Any:
        (rule,), outputs = self._rules, list[Outline]()
        (primals, of_free), (constants, of_fixed) = taken_apart(free), taken_apart(fixed)
        count = len(primals)

        def flat(*tensors: Tensor) -> tuple[list[Tensor], Derivatives]:
            tangents = of_free.of_derivatives(tensors[:count])
            pair = rule(*of_fixed.rebuilt(tensors[2 * count :]), of_free.rebuilt(tensors[count:]), tangents)
            result, tangent = checked_pair(pair, f"{self._where}: the rule must return (result, tangent)")
            results, output = taken_apart(with_tensors(result))
            outputs[:] = [output]
            found = output.derivatives_in(tangent, f"{self._where}: the rule's tangent", "its result")
            return results, [own.filled(x) for own, x in zip(output.types.values(), found)]

        # As in JAX the rule runs now, and gives the result. The tangents that it is tried on have no meaning.
        roots, inputs = [self, of_fixed.others, of_free.others], [*primals, *constants]
        closed = closure_converted(
            f"The rule of {self._where}", flat, [*map(torch.zeros_like, primals), *inputs], roots
        )
        again = repeatable(closed.again, closed.random)

        def push(inputs: Tensors, tangents: Derivatives) -> Derivatives:
            given = (
                torch.zeros_like(x) if tangent is None else tangent for tangent, x in zip(tangents, inputs[:count])
            )
            return again(*given, *inputs)[1]

        inputs += refusing_derivatives(closed.closure, self._closure_error())
        return outputs[0].rebuilt(with_derivative(stop_gradient(closed.result[0]), inputs, push, is_reverse=False))


def _sum_of_shares(fun: custom_jvp, jvps: Sequence[Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    if len(jvps) != len(primals):
        raise ShardingError(f"defjvps got {len(jvps)} rules, but {name_of(fun)} has {len(primals)} arguments.")
    result = with_tensors(fun(*primals))
    tensors, outline = taken_apart(result)
    total = list(map(torch.zeros_like, tensors))
    for jvp, tangent in zip(jvps, tangents):
        shares = outline.derivatives_in(jvp and jvp(tangent, result, *primals), "defjvps: a tangent", "the result")
        total = [x if share is None else x + share for x, share in zip(total, shares)]
    return result, outline.rebuilt(total)


def _has_older_graph(x: Tensor, start: int) -> bool:
    """Whether `x` is differentiable, and was made before autograd's node number `start`, as a closed-over tensor is."""
    nodes = [layer.grad_fn for layer in functorch.layers(x) if layer.requires_grad]
    return bool(nodes) and all(node is None or autograd.autograd_number(node) < start for node in nodes)


class custom_vjp(_CustomFunction):
    """`fun`, with the reverse derivative that `defvjp` gives it. Forward mode is the transpose of that.

    The arguments at `nondiff_argnums` have no derivative, and come first in the arguments of `bwd`.
    """

    def defvjp(
        self,
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """`fwd(*args)` returns `(result, residuals)`, and `bwd(*nondiff, residuals, cotangent)` a tuple of gradients.

        That has one for each other argument, in which `None` stands for zeros. `optimize_remat` changes nothing here.
        """
        check_callable("defvjp", fwd=fwd, bwd=bwd)
        self._define(fwd, bwd, symbolic_zeros=symbolic_zeros)

    def _differentiable(self, fixed: tuple[Any, ...], free: tuple[Any, ...], merged: Callable[..., Any]) -> Any:
        (fwd, bwd), random = self._rules, RandomState()
        (primals, of_free), (constants, of_fixed) = taken_apart(free), taken_apart(fixed)
        inputs, count, total = [*primals, *constants], len(primals), len(primals) + len(constants)

        def arguments(tensors: Tensors) -> list[Any]:
            return merged(of_fixed.rebuilt(tensors[count:]), of_free.rebuilt(tensors))

        def forward(*tensors: Tensor) -> tuple[Any, Any]:
            return checked_pair(fwd(*arguments(tensors)), f"{self._where}: fwd must return (result, residuals)")

        # The residuals are computed in the backward pass in two cases. Forward mode would ask at once for their
        # tangents, and so for those of every call within `fwd`. And tensors within a pullback can't be replaced.
        is_lazy, again, detached = functorch.forward_mode_active(), repeatable(forward, random), stop_gradient(inputs)
        start = autograd.next_autograd_number()
        result, residuals = (self.fun(*arguments(detached)), None) if is_lazy else forward(*detached)
        is_lazy |= any(tensors_within(leaf) for leaf in trees.leaves(residuals) if not isinstance(leaf, Tensor))
        results, output = taken_apart(with_tensors(result))
        kept, of_residuals = taken_apart(None if is_lazy else residuals)

        def pull(saved: Tensors, cotangents: Derivatives) -> Derivatives:
            residuals = again(*saved)[1] if is_lazy else of_residuals.rebuilt(saved[total:])
            cotangent = output.of_derivatives([x if x is None else conjugated(x) for x in cotangents])
            gradients = bwd(*of_fixed.rebuilt(saved[count:]), residuals, cotangent)
            return [*self._checked(gradients, of_free, output), *[None] * (len(saved) - count)]

        def pull_residuals(saved: Tensors, cotangents: Derivatives) -> Derivatives:
            """Only a higher derivative reaches the residuals, and it runs `fwd` again."""
            (chosen, points), (seeded, seeds) = present(saved[:count]), present(cotangents)
            part = staged.of_some(
                lambda *xs: tuple(taken_apart(again(*xs)[1])[0]), saved, chosen, lambda i, _: i in seeded
            )
            return spread(staged.pull_back(part, points, seeds, torch.is_grad_enabled()), chosen, total)

        results = refusing_derivatives(results, self._closure_error())
        are_older, roots = [_has_older_graph(x, start) for x in kept], (fwd, bwd, of_fixed.others)
        computed = refusing_derivatives(
            [x.detach() if is_older else x for x, is_older in zip(kept, are_older)], self._closure_error()
        )
        tied = with_derivative(computed, inputs, pull_residuals, True, roots)
        saved = [*inputs, *(x if is_older else new for x, new, is_older in zip(kept, tied, are_older))]
        rehearse(pull, saved, results)
        return output.rebuilt(with_derivative(results, saved, pull, True, roots))

    def _checked(self, gradients: Any, of_free: Outline, output: Outline) -> Derivatives:
        """The gradients that `bwd` has returned, flat, and in `shard_map` varying as their arguments do."""
        count, what = len(of_free.rebuilt([])), f"{self._where}: the result of bwd"
        if not isinstance(gradients, tuple | list) or len(gradients) != count:
            found = f"{len(gradients)}" if isinstance(gradients, tuple | list) else f"a {type(gradients).__name__}"
            raise ShardingError(
                f"{what} must be a tuple of {count}, one for each argument with a gradient; got {found}."
            )
        flat = [x if x is None else conjugated(x) for x in of_free.derivatives_in(gradients, what, "the arguments")]
        if (manual := current_manual()) is None:
            return flat
        met = in_mesh_order(*(own.varying for own in (*of_free.types.values(), *output.types.values())))
        return [
            None if x is None else varying.typed_gradient(f"{self._where}: bwd", x, manual.mesh, own.varying, met)
            for x, own in zip(flat, of_free.types.values())
        ]
