"""Giving values that are already computed a derivative of the user's own.

The user's function runs outside the `autograd.Function`, on detached arguments, so it may close over the tensors of
any transform. A rule is given for one mode, and its transpose serves the other.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.capture import exclusion
from shardfn._dtensor_core.capture.rerun import all_swapped, in_present_reruns
from shardfn._dtensor_core.capture.trace import current_scope
from shardfn._dtensor_core.guards.reach import tensors_within
from shardfn._dtensor_core.host import functorch
from shardfn._dtensor_core.primitives import effects
from shardfn._dtensor_core.primitives.placement import (
    carries_gradient,
    is_inexact,
    placed_like,
)
from shardfn._dtensor_core.tensor.surroundings import current_tracer
from shardfn._dtensor_core.transforms import staged, varying
from shardfn._dtensor_core.transforms.linearity import run_if_linear, still_proving
from shardfn.errors import ShardingError

Tensors = Sequence[Tensor]
Derivatives = Sequence[Tensor | None]
"""Tangents or cotangents, in which `None` stands for zeros."""

Linear = Callable[[Tensors, Derivatives], Derivatives]
"""A linear map of derivatives, at the inputs that it gets first."""

_NO_FORWARD_MODE = (
    "Forward mode, as in jvp, jacfwd or hessian, needs the bwd of a custom_vjp to be linear in its cotangent, but this "
    "one {why}. Use reverse mode, or write a custom_jvp."
)
_NO_REVERSE_MODE = (
    "Reverse mode, as in grad or backward, needs the rule of a custom_jvp to be linear in its tangent, but this one "
    "{why}. Write a custom_vjp, or for an iterative solver a custom_root."
)


def is_differentiated(tensors: Tensors) -> bool:
    """Whether a derivative may be taken through one of these."""
    return (torch.is_grad_enabled() or functorch.forward_mode_active()) and any(map(carries_gradient, tensors))


@contextlib.contextmanager
def undifferentiated() -> Iterator[None]:
    with torch.no_grad(), functorch.forward_mode(False):
        yield


def spread(values: Sequence[Any], places: Sequence[int], count: int) -> list[Any]:
    """A list of `count` entries, with the `values` at their `places`, and `None` elsewhere."""
    return list(map(dict(zip(places, values)).get, range(count)))


def present(derivatives: Derivatives) -> tuple[list[int], list[Tensor]]:
    """The places of the derivatives that are there, and those derivatives."""
    found = {at: x for at, x in enumerate(derivatives) if x is not None and is_inexact(x)}
    return list(found), list(found.values())


def transposed(
    linear: Callable[[Derivatives], Derivatives],
    likes: Derivatives,
    seeds: Derivatives,
    refusal: str,
    may_be_affine: bool = False,
) -> Derivatives:
    """The transpose of `linear`, applied to `seeds`. `likes` have the types of its arguments, or `None` for zeros.

    Unless its ops show `linear` to be linear, this raises `NotLinear` with the text `refusal`.
    """
    (chosen, points), (seeded, cotangents) = present(likes), present(seeds)

    def part(*some: Tensor) -> tuple[Tensor, ...]:
        results = linear(spread(some, chosen, len(likes)))
        return tuple(
            torch.zeros_like(seed) if (x := results[at]) is None else x for at, seed in zip(seeded, cotangents)
        )

    if not chosen or not seeded:
        return [None] * len(likes)
    proved = functools.partial(run_if_linear, part, refusal, may_be_affine=may_be_affine)
    pulled = staged.pull_back(proved, list(map(torch.zeros_like, points)), cotangents, torch.is_grad_enabled())
    return spread(pulled, chosen, len(likes))


@attrs.frozen
class DerivativeRule:
    """From the inputs' tangents to the results', or with `is_reverse` from the results' cotangents to the inputs'."""

    linear: Linear
    is_reverse: bool
    transpose: Callable[[Sequence[bool]], "DerivativeRule"] | None = None
    """If a forward rule has a reverse one of its own, this gives that for the inputs whose gradients are wanted."""

    def batched(self, dims: Sequence[int | None], size: int, randomness: str) -> "DerivativeRule":
        """The rule for results that are batched along their first dim, and inputs with these `dims`, 0 or `None`."""

        def linear(inputs: Tensors, given: Derivatives) -> Derivatives:
            (places, values), outline = present(given), list[Any]()

            def one(_: Tensor, own: Tensors, some: Tensors) -> list[Tensor]:
                results = self.linear(own, spread(some, places, len(given)))
                outline[:] = present(results)[0], len(results)
                return present(results)[1]

            given_dims = [0 if self.is_reverse else dims[at] for at in places]
            mapped = torch.func.vmap(one, (0, list(dims), given_dims), randomness=randomness)
            results = spread(mapped(torch.empty(size), list(inputs), values), *outline)
            if not self.is_reverse:
                return results
            return [x.sum(0) if x is not None and dim is None else x for x, dim in zip(results, dims)]

        if (transpose := self.transpose) is None:
            return DerivativeRule(linear, self.is_reverse)
        return DerivativeRule(linear, False, lambda wanted: transpose(wanted).batched(dims, size, randomness))


class _Custom(torch.autograd.Function):
    """It takes `count` inputs and then the results, which it hands back."""

    @staticmethod
    def forward(rule: DerivativeRule, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        def results() -> tuple[Tensor, ...]:
            return tuple(x.detach() for x in tensors[count:])

        return tracer.custom_function(results, tensors[:count]) if (tracer := current_tracer()) else results()

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        ctx.rule, ctx.count, *tensors = args
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[: ctx.count])
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        if not present(cotangents)[0]:
            return (None,) * len(ctx.needs_input_grad)
        # After a `vjp` these are its wrappers, which every op sees through, but a transform in the rule does not.
        inputs = list(map(functorch.unwrapped_if_dead, ctx.saved_tensors))
        needs = ctx.needs_input_grad[2 : 2 + ctx.count]
        wanted = [x if is_needed else None for x, is_needed in zip(inputs, needs)]
        rule = ctx.rule.transpose(needs) if ctx.rule.transpose else ctx.rule
        linear = functools.partial(rule.linear, inputs)
        gradients = linear(cotangents) if rule.is_reverse else transposed(linear, wanted, cotangents, _NO_REVERSE_MODE)
        placed = (None if x is None else placed_like(gradient, x) for gradient, x in zip(gradients, wanted))
        return None, None, *placed, *[None] * len(cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> Any:
        # torch turns forward mode off here, which would hide the rule from an outer `jvp`.
        with functorch.forward_mode(True):
            saved = [functorch.without_tangent(x) for x in ctx.saved_tensors]
            inputs, results, given = saved[: ctx.count], saved[ctx.count :], tangents[: ctx.count]
            linear = functools.partial(ctx.rule.linear, inputs)
            # A reverse rule need not be linear: it may clip a gradient.
            found = transposed(linear, results, given, _NO_FORWARD_MODE) if ctx.rule.is_reverse else linear(given)
            return tuple(
                None if not is_inexact(x) else torch.zeros_like(x) if tangent is None else tangent.clone()
                for tangent, x in zip(found, results)
            )

    @staticmethod
    def vmap(info: Any, in_dims: Any, rule: DerivativeRule, count: int, *tensors: Tensor) -> Any:
        dims = [None if dim is None else 0 for dim in in_dims[2:]]
        moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, in_dims[2:])]
        results = [
            x.expand(info.batch_size, *x.shape).clone() if dim is None else x
            for x, dim in zip(moved[count:], dims[count:])
        ]
        rule = rule.batched(dims[:count], info.batch_size, info.randomness)
        return _Custom.apply(rule, count, *moved[:count], *results), (0,) * len(results)


def _with_closure(
    linear: Linear, is_reverse: bool, wrapped: Tensors, inputs: Tensors, given: Derivatives
) -> Derivatives:
    """Run a rule whose last inputs take the places of the `wrapped` tensors, whose transforms may have ended."""
    count = len(inputs) - len(wrapped)
    swaps = [(x, new.view_as(new)) for x, new in zip(wrapped, inputs[count:]) if new is not x]
    with exclusion.alone(), all_swapped(swaps):
        found = linear(inputs[:count], given if is_reverse else given[:count])
        found = [x if x is None else x.view_as(x) for x in found]  # one of them may be about to be swapped back
    return [*found, *[None] * len(wrapped)] if is_reverse else found


def _run_rule(linear: Linear, is_reverse: bool, wrapped: Tensors, inputs: Tensors, given: Derivatives) -> Derivatives:
    with still_proving():
        return _with_closure(linear, is_reverse, wrapped, inputs, given) if wrapped else linear(inputs, given)


def with_derivative(
    results: Tensors,
    inputs: Tensors,
    linear: Linear,
    is_reverse: bool,
    roots: Sequence[Any] = (),
    transpose: Callable[[Sequence[bool], Tensors, Derivatives], Derivatives] | None = None,
) -> Tensors:
    """The `results`, as a function of the `inputs` with this derivative. It runs with the axes that are manual now.

    `roots` are the user's functions that `linear` calls, if those may close over the tensors of a running transform.
    `transpose(wanted, inputs, cotangents)` serves reverse mode for a forward rule that autograd can't transpose.
    """
    if not results:
        return ()
    wrapped = (
        list(filter(functorch.is_transform_wrapper, tensors_within(roots))) if functorch.transforms_active() else []
    )
    run, count = varying.rerun(in_present_reruns(_run_rule)), len(inputs)

    def reverse(wanted: Sequence[bool]) -> DerivativeRule:
        assert transpose
        return DerivativeRule(functools.partial(run, functools.partial(transpose, wanted[:count]), True, wrapped), True)

    rule = DerivativeRule(functools.partial(run, linear, is_reverse, wrapped), is_reverse, transpose and reverse)
    return _Custom.apply(rule, len(inputs) + len(wrapped), *inputs, *wrapped, *results)


def rehearse(linear: Linear, inputs: Tensors, likes: Derivatives) -> None:
    """In a body that is being recorded, run a rule once, so that the tensors it closes over become the body's inputs.

    The graph drops these ops. An error is left for the derivative to meet, which may never be taken.
    """
    if current_scope():
        with undifferentiated(), effects.muted(), contextlib.suppress(Exception):
            linear([x.detach() for x in inputs], [None if x is None else torch.ones_like(x) for x in likes])


class _Refused(torch.autograd.Function):
    """The identity, whose derivative is an error. Autograd runs it only if that derivative is really asked for."""

    @staticmethod
    def forward(x: Tensor, message: str) -> Tensor:
        return x.detach()

    @staticmethod
    def setup_context(ctx: Any, args: tuple[Tensor, str], result: Tensor) -> None:
        ctx.message = args[1]

    @staticmethod
    def backward(ctx: Any, *derivatives: Tensor | None) -> NoReturn:
        raise ShardingError(ctx.message)

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, message: str) -> tuple[Tensor, int]:
        return _Refused.apply(x, message), in_dims[0]


def refusing_derivatives(tensors: Tensors, message: str) -> list[Tensor]:
    """The same values. To take a derivative through one of them is a `ShardingError` with this message."""
    return [_Refused.apply(x, message) if is_differentiated([x]) else x for x in tensors]
