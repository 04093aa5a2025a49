"""Activation checkpointing that works under every transform."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.host.keywords import jax_keywords
from shardfn._dtensor_core.transforms.recompute import checkpointed
from shardfn._dtensor_core.transforms.saving import Policy, named
from shardfn._dtensor_core.transforms.varying import backward_code_watched, rerun
from shardfn.errors import ShardingError


@jax_keywords(fun="fn")
def remat(
    fn: Callable[..., Any], *, policy: Policy | None = None, prevent_cse: Any = True, static_argnums: Any = ()
) -> Callable[..., Any]:
    """`fn`, keeping only its inputs for the backward pass, which runs it again with the same random draws.

    Gradients reach the tensors that it closes over. A `policy` from `checkpoint_policies` keeps more. JAX's
    `prevent_cse` and `static_argnums` are not needed here, and change nothing.
    """
    if not callable(fn):
        raise ShardingError(f"remat takes a function; got {fn!r}.")
    if not isinstance(policy, Policy | None):
        raise ShardingError(
            f"remat: policy must be one from checkpoint_policies, such as dots_saveable; got {policy!r}."
        )

    @functools.wraps(fn, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        with backward_code_watched():
            return checkpointed(fn, rerun(fn), args, kwargs, policy)

    return torch.compiler.disable(recomputed)


def checkpoint_name(x: Any, name: str) -> Any:
    """A copy of the tensors in `x`, which `checkpoint_policies.save_only_these_names` knows by `name`."""
    if not isinstance(name, str):
        raise ShardingError(f"checkpoint_name takes a value and then its name, a string; got {type(name).__name__}.")
    return trees.tree_map(lambda leaf: named(leaf, name) if isinstance(leaf, torch.Tensor) else leaf, x)
