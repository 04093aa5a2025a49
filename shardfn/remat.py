"""Activation checkpointing that works under every transform."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core import ambient, compat, staged, varying
from shardfn._dtensor_core.cell import state
from shardfn._dtensor_core.closure import Closure
from shardfn._dtensor_core.compat import pytree
from shardfn.errors import ShardingError


@attrs.frozen
class _Recomputed:
    flat: staged.Flat

    def run(self, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        return self.flat(*tensors)

    def derive(self, name: Hashable, flat: staged.Flat) -> "_Recomputed":
        return _Recomputed(flat)


def remat(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, keeping only its inputs for the backward pass, which runs it again with the same random draws.

    Gradients reach the tensors that it closes over.
    """
    if not callable(fn):
        raise ShardingError(f"remat takes a function; got {fn!r}.")

    @functools.wraps(fn, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() and not compat.transforms_active():
            return fn(*args, **kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_tensor, count = [isinstance(leaf, Tensor) for leaf in leaves], len(given)
        roots = (fn, *(leaf for leaf in leaves if not isinstance(leaf, Tensor)))
        closure = Closure(roots)
        hidden, random = closure.tensors, ambient.RandomState(closure.generators)
        closure.release()
        manual, autocast, shape = state.manual, ambient.autocast_state(), []

        def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
            constants, rest = iter(roots[1:]), iter(tensors)
            args, kwargs = pytree.tree_unflatten([next(rest if flag else constants) for flag in is_tensor], structure)
            with closure.swapped(roots, tensors[count:]), ambient.autocast(autocast), varying.inside(manual):
                outputs, tree = pytree.tree_flatten(fn(*args, **kwargs))
            shape[:] = [Tensor if isinstance(out, Tensor) else out for out in outputs], tree
            return tuple(out for out in outputs if isinstance(out, Tensor))

        results = iter(staged.apply(_Recomputed(flat), random, [*given, *hidden]))
        return pytree.tree_unflatten([next(results) if out is Tensor else out for out in shape[0]], shape[1])

    return torch.compiler.disable(recomputed)
