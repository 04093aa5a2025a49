"""Making keys, and new keys from old ones."""

import torch
from torch import Tensor

from shardfn._dtensor_core.primitives.specs import ambient_mesh
from shardfn._dtensor_core.rules.threefry import WORD
from shardfn._dtensor_core.runtime.ranks.world import local_device
from shardfn.errors import ShardingError
from shardfn.random.draws import (
    Shape,
    as_int64,
    described,
    draw,
    key_words,
    result_shape,
)


def as_keys(drawn: Tensor) -> Tensor:
    return torch.stack([drawn >> 32, drawn], -1) & WORD


def key(seed: int | Tensor, *, impl: str | None = None, device: torch.device | str | None = None) -> Tensor:
    """The key of a seed. Draws are made on their key's device, which by default is that of the current mesh."""
    if impl not in (None, "threefry2x32"):
        raise ShardingError(f"random.key: the only generator is JAX's default, 'threefry2x32'; got impl={impl!r}.")
    if device is None and isinstance(seed, Tensor):
        device = seed.device
    elif device is None and (mesh := ambient_mesh()) and not mesh.is_abstract:
        device = local_device(mesh.device_type)
    number = as_int64("random.key: the seed", seed, device)
    fits_a_word = (number < 0) & (number >= -(1 << 31))  # JAX reads such a seed as an int32
    return as_keys(torch.where(fits_a_word, number & WORD, number))


PRNGKey = key


def key_data(keys: Tensor) -> Tensor:
    """The words of a key, or of a batch of keys, as JAX's uint32. Every function here takes those as keys too."""
    if not isinstance(keys, Tensor) or keys.dtype not in (torch.int64, torch.uint32) or keys.shape[-1:] != (2,):
        raise ShardingError(f"random.key_data takes keys; got {described(keys)}. Make one with random.key(seed).")
    return keys.to(torch.uint32)


def split(key: Tensor, num: Shape = 2) -> Tensor:
    """New keys, of shape `[*num, 2]`."""
    return as_keys(draw(key_words("split", key), result_shape("split", num), "bits", None))


def fold_in(key: Tensor, data: int | Tensor) -> Tensor:
    """A new key from this one and the low 32 bits of an integer, such as a step or an `axis_index`."""
    key = key_words("fold_in", key)
    if isinstance(data, Tensor) and key.device.type == "cpu":
        key = key.to(data.device)
    counter = as_int64("random.fold_in: the data", data, key.device) & WORD
    return as_keys(draw(torch.cat([key, counter[None]]), (), "bits", None))
