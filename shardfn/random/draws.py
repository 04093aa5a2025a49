"""What every keyed draw does: checking its arguments, and drawing bits in the layout asked for."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardfn._dtensor_core.layout.mesh import NamedSharding, checked_shape
from shardfn._dtensor_core.layout.spec_trees import Leaf, array_as_tensor
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.primitives.specs import resolved
from shardfn._dtensor_core.rules.ops.keyed_draws import keyed_draw
from shardfn.errors import ShardingError
from shardfn.partition_spec import P
from shardfn.with_sharding import with_sharding_constraint

Shape = Sequence[int] | int
Sharding = NamedSharding | P | None
INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32


def from_numpy(name: str, value: Any, **to: Any) -> Any:
    """A NumPy array as a tensor, with the dtype or device in `to`, or as a number if it is 0-d. Anything else stays."""
    if not isinstance(value, np.ndarray):
        return value
    tensor = array_as_tensor(value, f"random.{name}: a parameter")
    return tensor.to(**to) if value.ndim else value.item()


def described(value: object) -> str:
    return f"a {value.dtype} tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)


def key_words(name: str, key: Tensor) -> Tensor:
    if not isinstance(key, Tensor) or key.dtype not in (torch.int64, torch.uint32) or key.shape != (2,):
        is_batch = isinstance(key, Tensor) and key.ndim > 1 and key.shape[-1] == 2
        remedy = "Map over a batch of keys with torch.vmap." if is_batch else "Make one with random.key(seed)."
        raise ShardingError(f"random.{name} takes one key first; got {described(key)}. {remedy}")
    return key.long()


def as_int64(what: str, value: int | Tensor, device: torch.device | str | None) -> Tensor:
    """One integer as an int64 tensor."""
    if isinstance(value, Tensor) and value.dtype in INTEGERS and not value.ndim:
        return value.to(device, torch.int64)
    if isinstance(value, Tensor) or not hasattr(value, "__index__") or not -(1 << 63) <= value < 1 << 64:
        raise ShardingError(f"{what} must be one integer of at most 64 bits; got {described(value)}.")
    signed = (operator.index(value) + (1 << 63)) % (1 << 64) - (1 << 63)
    return torch.full((), signed, dtype=torch.int64, device=device)


def checked_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> torch.dtype:
    if dtype not in allowed:
        raise ShardingError(f"random.{name}: dtype is {dtype!r}, and must be one of {', '.join(map(str, allowed))}.")
    return dtype


def result_shape(name: str, shape: Shape, *parameters: object) -> tuple[int, ...]:
    """The result's shape, to which the tensors among `parameters` must broadcast."""
    shape = tuple(checked_shape(shape if isinstance(shape, Sequence) else [shape], f"random.{name}"))
    for parameter in parameters:
        given = tuple(parameter.shape) if isinstance(parameter, Tensor) else ()
        if len(given) > len(shape) or any(own not in (1, size) for own, size in zip(given[::-1], shape[::-1])):
            raise ShardingError(f"random.{name}: a parameter of shape {given} does not broadcast to the shape {shape}.")
    return shape


def constrained(values: Tensor, out_sharding: Sharding) -> Tensor:
    return values if out_sharding is None else with_sharding_constraint(values, out_sharding)


def draw(key: Tensor, shape: Sequence[int], kind: str, out_sharding: Sharding, *parameters: object) -> Tensor:
    """Laid out as `out_sharding` says, or else as the first sharded parameter is."""
    like = None
    if out_sharding is not None:
        # A number that is expanded holds no memory, and has a layout for the draw to follow.
        mesh, spec = resolved(Leaf("out_sharding: the result", key[0].expand(shape), out_sharding))
        if placement.mesh_under(key) != mesh:
            key = with_sharding_constraint(key, NamedSharding(mesh, P()))
        like = with_sharding_constraint(key[0].expand(shape), NamedSharding(mesh, spec))
    elif sharded := [p for p in parameters if isinstance(p, Tensor) and p.ndim and placement.mesh_under(p)]:
        like = sharded[0].detach().expand(shape)
    return keyed_draw(key, like, list(shape), kind)
