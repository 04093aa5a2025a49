"""A function as one opaque op to autograd and `torch.func`.

Its backward, jvp and vmap rules are the same kind of op, made from the transformed function. So transforms nest to
any depth, nothing but the inputs is saved, and a partitioned program is never itself differentiated or batched.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.capture import presence
from shardfn._dtensor_core.host import autograd, functorch
from shardfn._dtensor_core.host.ambient import RandomState
from shardfn._dtensor_core.primitives.placement import is_inexact, placed_like
from shardfn.errors import ShardingError

Flat = Callable[..., tuple[Tensor | None, ...]]


class Staged(Protocol):
    @property
    def flat(self) -> Flat:
        """The pure function, from tensors to tensors."""

    def run(self, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the results, with nothing being differentiated."""

    def derive(self, name: Hashable, flat: Flat) -> "Staged":
        """The same treatment for `flat`, which is the transform of this function that `name` stands for."""


def kind_of(name: Any) -> str:
    """Which transform a name that `derive` gets stands for: `vjp`, `jvp` or `vmap`."""
    return name[0]


def of_some(flat: Flat, tensors: Sequence[Tensor], chosen: Sequence[int], kept: Callable[[int, Any], bool]) -> Flat:
    """`flat` as a function of the `chosen` inputs that returns the `kept` outputs."""

    def part(*some: Tensor) -> tuple[Tensor | None, ...]:
        given = dict(zip(chosen, some))
        return tuple(
            out for i, out in enumerate(flat(*(given.get(i, t) for i, t in enumerate(tensors)))) if kept(i, out)
        )

    return part


def pull_back(
    fn: Flat, primals: Sequence[Tensor], cotangents: Sequence[Tensor], higher: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of the `primals`. One that no cotangent reaches is `None`, but under `torch.func` it is zeros."""
    if functorch.transforms_active():
        return torch.func.vjp(fn, *primals)[1](tuple(cotangents))
    # Plain autograd also takes checkpoints, and Functions that have no `setup_context`.
    with torch.enable_grad():
        alive = map(functorch.unwrapped_if_dead, primals)
        leaves = [t.view_as(t) if higher and t.requires_grad else t.detach().requires_grad_() for t in alive]
        outputs = fn(*leaves)
    return leaf_gradients(outputs, leaves, cotangents, create_graph=higher)


def leaf_gradients(
    outputs: Sequence[Tensor | None], leaves: Sequence[Tensor], cotangents: Sequence[Tensor], **options: bool
) -> tuple[Tensor | None, ...]:
    """The leaves' gradients, with what a `backward()` within the pass adds, as in a hand-written checkpoint."""
    found = list(presence.pulled_back(outputs, leaves, cotangents, **options))
    for at, leaf in enumerate(leaves):
        if (more := autograd.stored_grad(leaf)) is not None:
            found[at], leaf.grad = more if (own := found[at]) is None else own + more, None
    return tuple(found)


def vjp(
    staged: Staged,
    random: RandomState | None,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Tensor | None],
    samples: Tensor | None = None,
) -> list[Tensor | None]:
    if functorch.in_older_vmap():
        raise ShardingError(
            "is_grads_batched=True and vectorize=True use an older vmap, which can't run a function again, as remat "
            "does. Use torch.func.jacrev, or torch.func.vmap over a vjp."
        )
    chosen = tuple(i for i, needed in enumerate(wanted) if needed)
    seeded = tuple(i for i, cotangent in enumerate(cotangents) if is_inexact(cotangent))
    count, flat = len(tensors), staged.flat

    def backward(*args: Tensor) -> tuple[Tensor | None, ...]:
        part = of_some(flat, args[:count], chosen, lambda i, _: i in seeded)
        # The gradient may be differentiated in turn by any argument, not only by those that it is the gradient of.
        higher = torch.is_grad_enabled() and any(arg.requires_grad for arg in args)
        return pull_back(part, [args[i] for i in chosen], args[count:], higher)

    gradients: list[Tensor | None] = [None] * count
    if seeded and chosen:
        call = _StagedCall(staged.derive(("vjp", chosen, seeded), backward), random, again=True)
        for i, gradient in zip(chosen, _OpaqueOp.apply(call, samples, *tensors, *(cotangents[i] for i in seeded))):
            gradients[i] = placed_like(gradient, tensors[i])
    return gradients


@attrs.frozen
class _StagedCall:
    staged: Staged
    random: RandomState | None
    again: bool
    """Whether the function has run before, and must repeat its draws."""
    known: int = 0
    """How many tensors after the inputs are results that have been computed already."""


class _OpaqueOp(torch.autograd.Function):
    """The opaque op. `samples` is a dummy, batched by the `vmap`s under which the first run drew for each sample."""

    @staticmethod
    def forward(call: _StagedCall, samples: Tensor | None, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        with call.random.replayed() if call.random and call.again else contextlib.nullcontext():
            outputs = tensors[-call.known :] if call.known else call.staged.run(*tensors)
        return tuple(out if out is None else out.detach() for out in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor | None, ...]) -> None:
        ctx.call, *saved = inputs[: len(inputs) - inputs[0].known]
        ctx.inexact = list(map(is_inexact, outputs))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        call, (samples, *tensors) = ctx.call, ctx.saved_tensors
        wanted = ctx.needs_input_grad[2 : 2 + len(tensors)]
        return None, None, *vjp(call.staged, call.random, tensors, wanted, cotangents, samples), *[None] * call.known

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        staged, random, (samples, *tensors) = ctx.call.staged, ctx.call.random, ctx.saved_tensors
        flat, count, tangents = staged.flat, len(tensors), tangents[2:]
        chosen, inexact = tuple(i for i in range(count) if is_inexact(tangents[i])), ctx.inexact
        if not any(inexact):
            return (None,) * len(inexact)

        def forward_mode(*args: Tensor) -> tuple[Tensor | None, ...]:
            part = of_some(flat, args[:count], chosen, lambda at, _: inexact[at])
            with functorch.own_dual_level():
                return torch.func.jvp(part, tuple(args[i] for i in chosen), args[count:])[1]

        call = _StagedCall(staged.derive(("jvp", chosen), forward_mode), random, again=True)
        results = iter(_OpaqueOp.apply(call, samples, *tensors, *(tangents[i] for i in chosen)))
        return tuple(next(results) if has_tangent else None for has_tangent in inexact)

    @staticmethod
    def vmap(info: Any, in_dims: Any, call: _StagedCall, samples: Tensor | None, *tensors: Tensor) -> Any:
        count, flat = len(tensors) - call.known, call.staged.flat
        # A batch of cotangents shares the draws of the forward pass that it repeats.
        randomness = "same" if (call.again or call.known) and in_dims[1] is None else info.randomness
        dims, size = tuple(in_dims[2:][:count]), info.batch_size

        def batched(*args: Tensor) -> tuple[Tensor | None, ...]:
            sized = torch.func.vmap(lambda _, *args: flat(*args), (0, *dims), randomness=randomness)
            return sized(torch.empty(size), *args)  # there may be nothing else to map over

        known = [
            out.expand(size, *out.shape).clone() if dim is None else out.movedim(dim, 0)
            for out, dim in zip(tensors[count:], in_dims[2:][count:])
        ]
        call = attrs.evolve(call, staged=call.staged.derive(("vmap", dims, size, randomness), batched))
        samples = samples if samples is None or in_dims[1] is None else samples.select(in_dims[1], 0)
        outputs = _OpaqueOp.apply(call, samples, *tensors[:count], *known)
        return outputs, tuple(None if out is None else 0 for out in outputs)


def apply(
    staged: Staged, random: RandomState | None, tensors: Sequence[Tensor], known: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """`staged.flat(*tensors)`, which is not run if its results are `known`. Every recomputation repeats its draws."""
    samples = functorch.batched_where_draws_differ() if random else None
    return _OpaqueOp.apply(_StagedCall(staged, random, False, len(known)), samples, *tensors, *known)
