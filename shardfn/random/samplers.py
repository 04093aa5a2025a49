"""The distributions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardfn._dtensor_core.host.accelerator import widest_float
from shardfn._dtensor_core.layout.mesh import NamedSharding
from shardfn._dtensor_core.rules.threefry import WORD, digits_of
from shardfn.errors import ShardingError
from shardfn.partition_spec import P
from shardfn.random.draws import (
    INTEGERS,
    Shape,
    Sharding,
    checked_dtype,
    constrained,
    described,
    draw,
    from_numpy,
    key_words,
    result_shape,
)
from shardfn.random.keys import split

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_UNSIGNED = torch.uint8, torch.uint16, torch.uint32, torch.uint64


def bits(key: Tensor, shape: Shape = (), dtype: torch.dtype | None = None, *, out_sharding: Sharding = None) -> Tensor:
    """Random unsigned integers, by default uint32."""
    dtype = checked_dtype("bits", dtype or torch.uint32, _UNSIGNED)
    drawn = draw(
        key_words("bits", key), result_shape("bits", shape), "bits" if dtype.itemsize == 8 else "folded", out_sharding
    )
    return constrained(drawn.to(dtype), out_sharding)


def unit_uniform(
    key: Tensor, shape: Sequence[int], dtype: torch.dtype, out_sharding: Sharding, *parameters: object
) -> Tensor:
    """Uniform in [0, 1). JAX fills the mantissa from an integer as wide as the dtype, or from a byte if it fits."""
    mantissa = digits_of(dtype) - 1
    width = 8 if mantissa < 8 else 8 * dtype.itemsize
    drawn = draw(key, shape, "bits" if width == 64 else "folded", out_sharding, *parameters)
    return ((drawn >> (width - mantissa)) & ((1 << mantissa) - 1)).to(dtype) * 2.0**-mantissa


def _like(value: float | Tensor, other: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(other.device, other.dtype)
    return torch.full((), value, dtype=other.dtype, device=other.device)


def uniform(
    key: Tensor,
    shape: Shape = (),
    dtype: torch.dtype | None = None,
    minval: float | Tensor = 0.0,
    maxval: float | Tensor = 1.0,
    *,
    out_sharding: Sharding = None,
) -> Tensor:
    """Uniform in `[minval, maxval)`. Differentiable in both."""
    dtype = checked_dtype("uniform", dtype or torch.get_default_dtype(), FLOATS)
    minval, maxval = from_numpy("uniform", minval), from_numpy("uniform", maxval)
    unit = unit_uniform(
        key_words("uniform", key), result_shape("uniform", shape, minval, maxval), dtype, out_sharding, minval, maxval
    )
    if not isinstance(minval, Tensor) and not isinstance(maxval, Tensor) and (minval, maxval) == (0, 1):
        return constrained(unit, out_sharding)
    low, high = _like(minval, unit), _like(maxval, unit)
    # In float32 JAX rounds the product and the sum together.
    wide = widest_float(unit.device) if dtype == torch.float32 else dtype
    values = (unit.to(wide) * (high - low).to(wide) + low.to(wide)).to(dtype)
    return constrained(torch.maximum(values, low), out_sharding)


def normal(
    key: Tensor, shape: Shape = (), dtype: torch.dtype | None = None, *, out_sharding: Sharding = None
) -> Tensor:
    """Standard normal values. Complex ones have a variance of 1 in all."""
    dtype = checked_dtype("normal", dtype or torch.get_default_dtype(), (*FLOATS, torch.complex64, torch.complex128))
    key, shape = key_words("normal", key), result_shape("normal", shape)
    if dtype.is_complex:
        real, imaginary = (normal(part, shape, dtype.to_real(), out_sharding=out_sharding) for part in split(key))
        return torch.complex(real, imaginary) * math.sqrt(0.5)
    just_above_minus_one = torch.finfo(dtype).eps / 2 - 1
    level = unit_uniform(key, shape, dtype, out_sharding) * 2 + just_above_minus_one
    return constrained(level.erfinv() * math.sqrt(2), out_sharding)


def bernoulli(
    key: Tensor, p: float | Tensor = 0.5, shape: Shape | None = None, *, out_sharding: Sharding = None
) -> Tensor:
    """Bools that are true with probability `p`. The shape is by default that of `p`."""
    p = from_numpy("bernoulli", p, dtype=torch.get_default_dtype())
    dtype = checked_dtype("bernoulli", p.dtype if isinstance(p, Tensor) else torch.get_default_dtype(), FLOATS)
    if shape is None:
        shape = p.shape if isinstance(p, Tensor) else ()
    unit = unit_uniform(key_words("bernoulli", key), result_shape("bernoulli", shape, p), dtype, out_sharding, p)
    return constrained(unit < _like(p, unit), out_sharding)


def randint(
    key: Tensor,
    shape: Shape,
    minval: int | Tensor,
    maxval: int | Tensor,
    dtype: torch.dtype | None = None,
    *,
    out_sharding: Sharding = None,
) -> Tensor:
    """Integers in `[minval, maxval)`, by default in int64. An empty range gives `minval`."""
    minval, maxval = from_numpy("randint", minval), from_numpy("randint", maxval)
    dtype, shape = (
        checked_dtype("randint", dtype or torch.int64, INTEGERS),
        result_shape("randint", shape, minval, maxval),
    )
    first, second = (draw(k, shape, "bits", out_sharding, minval, maxval) for k in split(key_words("randint", key)))
    limits = torch.iinfo(dtype)
    low = _like(minval, first).clamp(limits.min, limits.max)
    high = _like(maxval, first).clamp(max=limits.max if dtype == torch.int64 else limits.max + 1)
    span = torch.where(high > low, high - low, 1)  # negative where it has wrapped past 63 bits

    # A span of up to 16 bits takes JAX's two words, and one of up to 32 bits its second word alone.
    upper, lower = (((drawn >> 32) ^ drawn) & WORD for drawn in (first, second))
    carry = torch.where((span > 0) & (span <= 1 << 16), (1 << 32) % span, 0)
    narrow = (upper % span * carry + lower % span) % span
    positive = second & ((1 << 63) - 1)
    widest = torch.where((second >= low) & (second < high), second, low + positive)
    values = torch.where(span < 0, widest, low + torch.where(span <= 1 << 32, narrow, positive % span))
    return constrained(values.to(dtype), out_sharding)


def checked_dim(name: str, axis: int, x: Tensor) -> int:
    if not isinstance(x, Tensor) or not -x.ndim <= axis < x.ndim:
        raise ShardingError(f"random.{name} needs a tensor that has the dim {axis}; got {described(x)}.")
    return axis % x.ndim


def categorical(
    key: Tensor,
    logits: Tensor,
    axis: int = -1,
    shape: Shape | None = None,
    replace: bool = True,
    *,
    out_sharding: Sharding = None,
) -> Tensor:
    """Indices along `axis`, with the probabilities `softmax(logits)`. `shape` ends in the other dims of `logits`."""
    key, dim = key_words("categorical", key), checked_dim("categorical", axis, logits)
    dtype, batch = checked_dtype("categorical", logits.dtype, FLOATS), logits.shape[:dim] + logits.shape[dim + 1 :]
    shape = result_shape("categorical", batch if shape is None else shape, torch.empty(batch, device="meta"))
    leading = len(shape) - len(batch)

    def perturbed(shape: Sequence[int], sharding: Sharding) -> Tensor:
        unit = unit_uniform(key, shape, dtype, sharding, logits).clamp(min=torch.finfo(dtype).tiny)
        return logits - (-unit.log()).log()

    if replace:
        dim += leading
        scores = perturbed((*shape[:dim], logits.shape[axis], *shape[dim:]), with_whole_dim(out_sharding, dim))
        return constrained(scores.argmax(dim), out_sharding)
    if (count := math.prod(shape[:leading])) > logits.shape[dim] or shape[leading:] != batch:
        raise ShardingError(
            f"random.categorical: without replacement, logits of shape {tuple(logits.shape)} can't give the shape "
            f"{shape}. It must end in {tuple(batch)}, after at most {logits.shape[dim]} draws."
        )
    return constrained(
        perturbed(logits.shape, None).topk(count, dim).indices.movedim(dim, 0).reshape(shape), out_sharding
    )


def with_whole_dim(sharding: Sharding, dim: int) -> Sharding:
    """The sharding of a tensor that has one more dim, at `dim`."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, with_whole_dim(sharding.spec, dim))
    if not isinstance(sharding, P) or len(entries := tuple(sharding)) <= dim:
        return sharding
    return P(*entries[:dim], None, *entries[dim:])


def _shuffled(key: Tensor, x: Tensor, dim: int) -> Tensor:
    """Sorted by random words, in enough rounds that a tie in all of them is unlikely."""
    for _ in range(math.ceil(3 * math.log(max(x.numel(), 1)) / math.log(WORD))):
        key, subkey = split(key)
        x = x.gather(dim, draw(subkey, x.shape, "folded", None, x).argsort(dim=dim, stable=True))
    return x


def permutation(
    key: Tensor, x: int | Tensor, axis: int = 0, independent: bool = False, *, out_sharding: Sharding = None
) -> Tensor:
    """`x` shuffled along `axis`, or `arange(x)` shuffled. With `independent`, each vector has an order of its own."""
    key = key_words("permutation", key)
    x = from_numpy("permutation", x, device=key.device)
    if not isinstance(x, Tensor):
        x = torch.arange(*result_shape("permutation", x), device=key.device)
    dim = checked_dim("permutation", axis, x)
    if independent:
        return constrained(_shuffled(key, x, dim), out_sharding)
    return constrained(
        x.index_select(dim, _shuffled(key, torch.arange(x.shape[dim], device=key.device), 0)), out_sharding
    )
