"""Telling the running proofs of linearity what they can't see by themselves. `transforms/linearity.py` makes them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.tensor.driver import Args, Kwargs


class Proof(Protocol):
    """Follows the values that are computed from the arguments of a function which has to be linear."""

    def note(self, op: Any, args: Args, kwargs: Kwargs, returned: Any) -> None:
        """Take in an op that has run."""

    def varies(self, x: Tensor) -> bool:
        """Whether the tensor is known by now to depend on the arguments. In a loop that is being traced, none is."""

    def refuse(self, what: str, *groups: Sequence[Tensor]) -> None:
        """Refuse the function, now or at its end, if each group has a tensor that depends on the arguments."""


running = PassLocal[tuple[Proof, ...]]("proofs of linearity", ())


def paused() -> contextlib.AbstractContextManager[None]:
    return running.holding(())


def as_one_op(run: Callable[[], Any], op: Any, args: Args, kwargs: Kwargs) -> Any:
    """`run()`, which the proofs take for this call, whatever ops it is made of."""
    if not (proofs := running.get()):
        return run()
    with paused():
        returned = run()
        for proof in proofs:
            proof.note(op, args, kwargs, returned)
    return returned


def as_copy_of(x: Tensor, run: Callable[[], Tensor]) -> Tensor:
    """`run()`, which has only values of `x`, and detaches none but those that are dropped later."""
    return as_one_op(run, torch.ops.aten.clone.default, (x,), {})


def any_varies(tensors: Sequence[Tensor]) -> bool:
    return any(proof.varies(x) for proof in running.get() for x in tensors)


def refuse(what: str, *groups: Sequence[Tensor]) -> None:
    for proof in running.get():
        proof.refuse(what, *groups)
