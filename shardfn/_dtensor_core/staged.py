"""A function as one opaque op to autograd and `torch.func`.

Its backward, jvp and vmap rules are the same kind of op, made from the transformed function. So transforms nest to
any depth, nothing but the inputs is saved, and a partitioned program is never itself differentiated or batched.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardfn._dtensor_core import compat, placement
from shardfn._dtensor_core.ambient import RandomState
from shardfn._dtensor_core.cell import state

Flat = Callable[..., tuple[Tensor | None, ...]]


class Staged(Protocol):
    flat: Flat
    """The pure function, from tensors to tensors."""

    def run(self, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        """Its results, where nothing is being differentiated."""

    def derive(self, name: Hashable, flat: Flat) -> "Staged":
        """The same treatment for `flat`, which is the transform of this function that `name` stands for."""


def is_inexact(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


def _of_some(flat: Flat, tensors: Sequence[Tensor], chosen: Sequence[int], kept: Callable[[int, Any], bool]) -> Flat:
    """`flat` as a function of the `chosen` inputs that returns the `kept` outputs."""

    def part(*some: Tensor) -> tuple[Tensor | None, ...]:
        given = dict(zip(chosen, some))
        return tuple(
            out for i, out in enumerate(flat(*(given.get(i, t) for i, t in enumerate(tensors)))) if kept(i, out)
        )

    return part


def _pull_back(fn: Flat, primals: Sequence[Tensor], cotangents: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    if compat.transforms_active():
        return torch.func.vjp(fn, *primals)[1](tuple(cotangents))
    # Plain autograd also takes checkpoints, and Functions that have no `setup_context`.
    higher = torch.is_grad_enabled() and any(t.requires_grad for t in (*primals, *cotangents))
    with torch.enable_grad():
        leaves = [t.view_as(t) if higher and t.requires_grad else t.detach().requires_grad_() for t in primals]
        live = [
            (out, cotangent) for out, cotangent in zip(fn(*leaves), cotangents) if out is not None and out.requires_grad
        ]
    if not live:
        return tuple(map(torch.zeros_like, primals))
    outputs, seeds = zip(*live)
    return torch.autograd.grad(outputs, leaves, seeds, create_graph=higher, materialize_grads=True)


def vjp(
    staged: Staged,
    random: RandomState | None,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor | None]:
    chosen = tuple(i for i, needed in enumerate(wanted) if needed)
    seeded = tuple(i for i, cotangent in enumerate(cotangents) if is_inexact(cotangent))
    count, flat = len(tensors), staged.flat

    def backward(*args: Tensor) -> tuple[Tensor | None, ...]:
        part = _of_some(flat, args[:count], chosen, lambda i, _: i in seeded)
        return _pull_back(part, [args[i] for i in chosen], args[count:])

    gradients: list[Tensor | None] = [None] * count
    if seeded:
        child = staged.derive(("vjp", chosen, seeded), backward)
        for i, gradient in zip(chosen, _Apply.apply(child, random, True, *tensors, *(cotangents[i] for i in seeded))):
            gradients[i] = placed_like(gradient, tensors[i])
    return gradients


def placed_like(gradient: Tensor | None, primal: Tensor) -> Tensor | None:
    """The gradient of a plain tensor is plain."""
    is_plain = placement.mesh_under(primal) is None and not state.trace
    return placement.gathered(gradient) if gradient is not None and is_plain else gradient


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(staged: Staged, random: RandomState | None, again: bool, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        with random.replayed() if random and again else contextlib.nullcontext():
            return tuple(out if out is None else out.detach() for out in staged.run(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor | None, ...]) -> None:
        ctx.staged, ctx.random, _, *tensors = inputs
        ctx.inexact = list(map(is_inexact, outputs))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, None, None, *vjp(ctx.staged, ctx.random, ctx.saved_tensors, ctx.needs_input_grad[3:], cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        tensors, flat, count = ctx.saved_tensors, ctx.staged.flat, len(tangents) - 3
        chosen = tuple(i for i, tangent in enumerate(tangents[3:]) if is_inexact(tangent))

        def forward_mode(*args: Tensor) -> tuple[Tensor | None, ...]:
            part = _of_some(flat, args[:count], chosen, lambda _, out: is_inexact(out))
            with compat.own_dual_level():
                return torch.func.jvp(part, tuple(args[i] for i in chosen), args[count:])[1]

        child = ctx.staged.derive(("jvp", chosen), forward_mode)
        results = iter(_Apply.apply(child, ctx.random, True, *tensors, *(tangents[3 + i] for i in chosen)))
        return tuple(next(results) if inexact else None for inexact in ctx.inexact)

    @staticmethod
    def vmap(info: Any, in_dims: Any, staged: Staged, random: RandomState | None, again: bool, *tensors: Tensor) -> Any:
        # A batch of cotangents shares the draws of the forward pass that it repeats.
        randomness = "same" if again and info.randomness == "error" else info.randomness
        dims = tuple(in_dims[3:])
        child = staged.derive(("vmap", dims, randomness), torch.func.vmap(staged.flat, dims, randomness=randomness))
        outputs = _Apply.apply(child, random, again, *tensors)
        return outputs, (0,) * len(outputs)


def apply(staged: Staged, random: RandomState | None, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`staged.flat(*tensors)`. Every recomputation draws from `random` again."""
    return _Apply.apply(staged, random, False, *tensors)
