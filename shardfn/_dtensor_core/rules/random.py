"""The primitives beneath every random op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.aval import Aval
from shardfn._dtensor_core.blocks import Point, place_in_group, span
from shardfn._dtensor_core.layout import Dim
from shardfn._dtensor_core.rule import Primitive, Rule, Site, decomposition, rule
from shardfn._dtensor_core.threefry import WORD, threefry

# Elements drawn at a time: the int64 temporaries then stay small beside the block, and in a CPU's cache.
_CHUNK = {"cpu": 1 << 16}

sample = Primitive("sample", lambda key, like, result, kind: result)
"""`uniform` in [0, 1), `open` in (0, 1), `normal`, or 64 random `bits`, with the aval `result`, laid out as `like`."""

quantile = Primitive("quantile", lambda level, parameter, kind: level.dense())
"""The inverse of the `gamma` or `poisson` distribution function, in float64."""

checked = Primitive("checked", lambda x, holds, message: x.dense())
"""`x`, once each device has seen that its block of `holds` is true."""

seeded = Primitive("seeded", lambda key, tensors, result, draw: result)
"""`draw(seed, device, tensors)`, run whole, for the samplers that have no form by elements."""


def _device_key(block: Any, key: Tensor) -> Tensor:
    """Where the result varies, each device has a stream of its own."""
    key = key.to(block.result.device)
    if not block.result.varying:
        return key
    place = key.new_full((), place_in_group(block.result.varying, block.point))
    return torch.stack(threefry(key, key.new_full((), WORD), place))


def _convert(high: Tensor, low: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    if kind == "bits":
        return (high << 32) | low
    bits = (high << 31) | (low >> 1)
    if kind == "uniform":
        digits = 1 - round(math.log2(torch.finfo(dtype).eps))
        return (bits >> (63 - digits)).to(torch.promote_types(dtype, torch.float32)) * 2.0**-digits
    inside = ((bits >> 11).double() + 0.5) * 2.0**-52
    return torch.special.ndtri(inside) if kind == "normal" else inside


def _runs(dims: Sequence[Dim], point: Point) -> tuple[int, list[tuple[int, int]]]:
    """A block as a strided window on the row-major indices: its first, and lengths and strides, innermost first."""
    first, stride, runs = 0, 1, [(1, 1)]
    for part in reversed([part for dim in dims for part in dim]):
        start, stop = span(part, point)
        first += start * stride
        if math.prod(runs[-1]) == stride:
            runs[-1] = runs[-1][0] * (stop - start), runs[-1][1]
        elif stop - start != 1:
            runs.append((stop - start, stride))
        stride *= part.size
    return first, runs


@rule("shardfn::sample")
def _sample(site: Site, key: Tensor, like: Tensor, result: Aval, kind: str) -> Rule:
    dims = range(len(result.shape))

    def local(block: Any, key: Tensor, *args: Any) -> Tensor:
        out = torch.empty(block.shape, dtype=result.dtype, device=result.device)
        key, flat, chunk = _device_key(block, key), out.view(-1), _CHUNK.get(result.device.type, 1 << 22)
        first, (*inner, outer) = _runs([block.strategy.dim(dim) for dim in dims], block.point)
        for start in range(0, 0 if out.is_meta else len(flat), chunk):
            places = torch.arange(start, min(start + chunk, len(flat)), device=out.device)
            index: Tensor | int = first
            for length, stride in inner:
                places, index = places // length, index + places % length * stride
            counter = index + places * outer[1]
            flat[start : start + chunk] = _convert(*threefry(key, counter >> 32, counter & WORD), kind, result.dtype)
        return out if result.order == tuple(dims) else block.empty().copy_(out)

    return Rule({like: dims}, [dims], shape_only=[like], local=local, sizes=dict(enumerate(result.shape)))


def _quantile_of(block: Any, level: Tensor, parameter: Tensor, kind: str) -> Tensor:
    """By bisection: slow, but unlike rejection it takes the same one random number for every element."""
    bound = parameter + 12 * parameter.sqrt() + 50
    if kind == "gamma":  # in logarithms, since a small shape gives very small values
        low, high = torch.full_like(level, -745.0), bound.log()
        for _ in range(56):
            middle = (low + high) / 2
            enough = torch.special.gammainc(parameter, middle.exp()) >= level
            low, high = low.where(enough, middle), middle.where(enough, high)
        return high.exp()
    low, high = torch.full_like(level, -1.0), bound.ceil()
    for _ in range(int(high.nan_to_num(0, 0).max()).bit_length() + 1 if high.numel() else 0):
        middle = ((low + high) / 2).ceil()
        enough = torch.special.gammaincc(middle + 1, parameter) >= level
        low, high = low.where(enough, middle), middle.where(enough, high)
    return high.abs()


@rule("shardfn::quantile")
def _quantile(site: Site, level: Tensor, parameter: Tensor, kind: str) -> Rule:
    return Rule.elementwise(site, local=_quantile_of)


@rule("shardfn::checked")
def _checked(site: Site, x: Tensor, holds: Tensor, message: str) -> Rule:
    def local(block: Any, x: Tensor, holds: Tensor, message: str) -> Tensor:
        torch.ops.aten._assert_async.msg(holds.all(), message)
        return block.empty().copy_(x)

    return Rule.elementwise(site, local=local)


@rule("shardfn::seeded")
def _seeded(site: Site, key: Tensor, tensors: Sequence[Tensor], result: Aval, draw: Any) -> Rule:
    def local(block: Any, key: Tensor, tensors: Sequence[Tensor], *args: Any) -> Tensor:
        high, low = _device_key(block, key).tolist()
        return draw(high << 32 | low, result.device, [tensor.contiguous() for tensor in tensors])

    return Rule(local=local)


@decomposition("rrelu_with_noise")
def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return x * noise.copy_(torch.empty_like(x).uniform_(lower, upper, generator=generator).where(x <= 0, 1))


@decomposition("rrelu_with_noise_")
def _rrelu_in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(_rrelu(x, *args, **kwargs))
