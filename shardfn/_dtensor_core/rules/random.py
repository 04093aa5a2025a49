"""The two primitives beneath every random op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.aval import Aval
from shardfn._dtensor_core.blocks import place_in_group
from shardfn._dtensor_core.rule import Primitive, Rule, Site, rule
from shardfn._dtensor_core.threefry import WORD, threefry

# Elements drawn at a time: the int64 temporaries then stay small beside the block, and in a CPU's cache.
_CHUNK = {"cpu": 1 << 16}

sample = Primitive("sample", lambda key, like, result, kind: result)
"""`uniform` in [0, 1), `normal`, or 63 random `bits`, with the aval `result` and if possible the layout of `like`."""

seeded = Primitive("seeded", lambda key, tensors, result, draw: result)
"""`draw(generator, *tensors)`, run whole, for the samplers that have no form by elements."""


def _device_key(block: Any, key: Tensor) -> Tensor:
    """Where the result varies, each device has a stream of its own."""
    key = key.to(block.result.device)
    if not block.result.varying:
        return key
    place = key.new_full((), place_in_group(block.result.varying, block.point))
    return torch.stack(threefry(key, key.new_full((), WORD), place))


def _convert(high: Tensor, low: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    bits = (high << 31) | (low >> 1)
    if kind == "bits":
        return bits
    if kind == "normal":
        return torch.special.ndtri(((bits >> 11).double() + 0.5) * 2.0**-52)
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return (bits >> (63 - digits)).to(torch.promote_types(dtype, torch.float32)) * 2.0**-digits


@rule("shardfn::sample")
def _sample(site: Site, key: Tensor, like: Tensor | None, result: Aval, kind: str) -> Rule:
    def local(block: Any, key: Tensor, *args: Any) -> Tensor:
        key, out = _device_key(block, key), torch.empty(block.shape, dtype=result.dtype, device=result.device)
        rows = key.new_zeros(1)
        for dim, size in enumerate(result.shape[:-1]):
            rows = (rows[:, None] * size + block.indices(dim)).view(-1)
        columns, width = (block.indices(len(result.shape) - 1), result.shape[-1]) if result.shape else (rows, 1)
        chunk = _CHUNK.get(result.device.type, 1 << 22)
        grid, height = out.view(len(rows), len(columns)), max(chunk // max(len(columns), 1), 1)
        for top in range(0, len(rows) if result.device.type != "meta" else 0, height):
            for left in range(0, len(columns), chunk):
                index = rows[top : top + height, None] * width + columns[left : left + chunk]
                words = threefry(key, index >> 32, index & WORD)
                grid[top : top + height, left : left + chunk] = _convert(*words, kind, result.dtype)
        return out if result.order == tuple(range(out.ndim)) else block.empty().copy_(out)

    dims = range(len(result.shape))
    return Rule({like: dims}, [dims], shape_only=[like], local=local)


@rule("shardfn::seeded")
def _seeded(site: Site, key: Tensor, tensors: Sequence[Tensor], result: Aval, draw: Any) -> Rule:
    def local(block: Any, key: Tensor, tensors: Sequence[Tensor], *args: Any) -> Tensor:
        high, low = _device_key(block, key).tolist()
        generator = torch.Generator(result.device).manual_seed(high << 32 | low)
        return draw(generator, *(tensor.contiguous() for tensor in tensors))

    return Rule(local=local)
