"""The distributions that are made of uniform and normal draws by a few ops."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardfn._dtensor_core.layout.mesh import NamedSharding
from shardfn._dtensor_core.primitives.placement import mesh_under
from shardfn.errors import ShardingError
from shardfn.partition_spec import P
from shardfn.random.draws import (
    Shape,
    Sharding,
    checked_dtype,
    constrained,
    described,
    from_numpy,
    key_words,
    result_shape,
)
from shardfn.random.samplers import FLOATS, checked_dim, normal, permutation, randint, uniform, with_whole_dim


def float_dtype(name: str, dtype: torch.dtype | None) -> torch.dtype:
    return checked_dtype(name, dtype or torch.get_default_dtype(), FLOATS)


def as_parameter(name: str, value: float | Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    value = from_numpy(name, value)
    if not isinstance(value, Tensor | int | float) and not hasattr(value, "__array__"):
        raise ShardingError(f"random.{name}: a parameter must be a number or a tensor; got {value!r}.")
    return (
        value.to(key.device, dtype)
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=dtype, device=key.device)
    )


def broadcast_shape(name: str, shape: Shape | None, *shapes: Sequence[int]) -> tuple[int, ...]:
    """The result's shape, to which the parameters' `shapes` must broadcast. By default it is the least such one."""
    if shape is None:
        columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        shape = [next((size for size in sizes if size != 1), 1) for sizes in columns][::-1]
    return result_shape(name, shape, *(torch.empty(own, device="meta") for own in shapes))


def exponential(
    key: Tensor, shape: Shape = (), dtype: torch.dtype | None = None, *, out_sharding: Sharding = None
) -> Tensor:
    """Exponential values with a mean of 1."""
    key, shape = key_words("exponential", key), result_shape("exponential", shape)
    unit = uniform(key, shape, float_dtype("exponential", dtype), out_sharding=out_sharding)
    return constrained(-(-unit).log1p(), out_sharding)


def gumbel(
    key: Tensor,
    shape: Shape = (),
    dtype: torch.dtype | None = None,
    mode: str | None = None,
    *,
    out_sharding: Sharding = None,
) -> Tensor:
    """Standard Gumbel values. With `mode="high"` each takes two draws, and the upper tail reaches twice as far."""
    key, shape, dtype = key_words("gumbel", key), result_shape("gumbel", shape), float_dtype("gumbel", dtype)
    limits = torch.finfo(dtype)
    if mode not in (None, "low", "high"):
        raise ShardingError(f"random.gumbel: mode must be 'low' or 'high'; got {mode!r}.")
    if mode != "high":
        unit = uniform(key, shape, dtype, out_sharding=out_sharding).clamp(min=limits.tiny)
        return constrained(-(-unit.log()).log(), out_sharding)
    coarse, fine = uniform(key, (2, *shape), dtype, out_sharding=with_whole_dim(out_sharding, 0))
    tail = torch.where(coarse >= 0.5, coarse, coarse + limits.eps * fine + limits.tiny)
    return constrained(-(-(-tail).log1p()).log(), out_sharding)


def truncated_normal(
    key: Tensor,
    lower: float | Tensor,
    upper: float | Tensor,
    shape: Shape | None = None,
    dtype: torch.dtype | None = None,
    *,
    out_sharding: Sharding = None,
) -> Tensor:
    """Standard normal values that lie strictly between the bounds. Differentiable in both."""
    name = "truncated_normal"
    key, dtype = key_words(name, key), float_dtype(name, dtype)
    bounds = low, high = [as_parameter(name, bound, key, dtype) for bound in (lower, upper)]
    first, last = ((bound / math.sqrt(2)).erf() for bound in bounds)
    shape = broadcast_shape(name, shape, low.shape, high.shape)
    values = uniform(key, shape, dtype, first, last, out_sharding=out_sharding).erfinv() * math.sqrt(2)
    low, high = low.detach(), high.detach()
    return constrained(values.maximum(low.nextafter(high)).minimum(high.nextafter(low)), out_sharding)


def multivariate_normal(
    key: Tensor,
    mean: Tensor,
    cov: Tensor,
    shape: Shape | None = None,
    dtype: torch.dtype | None = None,
    method: str = "cholesky",
    *,
    out_sharding: Sharding = None,
) -> Tensor:
    """Normal vectors, in a last dim after `shape`. `method` factors `cov`: "eigh" and "svd" take a singular one too."""
    name = "multivariate_normal"
    key, size = key_words(name, key), mean.shape[checked_dim(name, -1, mean)] if isinstance(mean, Tensor) else None
    if not isinstance(cov, Tensor) or cov.shape[-2:] != (size, size):
        raise ShardingError(
            f"random.{name} needs a mean of shape (..., n) and a cov of shape (..., n, n); got {described(mean)} and "
            f"{described(cov)}."
        )
    if method not in ("cholesky", "eigh", "svd"):
        raise ShardingError(f"random.{name}: method must be 'cholesky', 'eigh' or 'svd'; got {method!r}.")
    common = torch.promote_types(mean.dtype, cov.dtype)
    dtype = float_dtype(name, dtype or (common if common.is_floating_point else None))
    cov = cov.to(key.device, torch.promote_types(torch.promote_types(common, dtype), torch.float32))
    if method == "cholesky":
        factor = torch.linalg.cholesky(cov)
    else:
        vectors, values = torch.linalg.svd(cov)[:2] if method == "svd" else torch.linalg.eigh(cov)[::-1]
        factor = vectors * values.clamp(min=0).sqrt().unsqueeze(-2)
    shape = broadcast_shape(name, shape, mean.shape[:-1], cov.shape[:-2])
    noise = normal(key, (*shape, mean.shape[-1]), dtype, out_sharding=out_sharding).to(factor.dtype)
    return constrained((mean.to(key.device) + torch.einsum("...ij,...j->...i", factor, noise)).to(dtype), out_sharding)


def _weighted_places(key: Tensor, p: Tensor, shape: tuple[int, ...], replace: bool, mode: str | None) -> Tensor:
    p = p.detach().to(key.device, p.dtype if p.is_floating_point() else torch.get_default_dtype())
    if not replace:
        return (gumbel(key, p.shape, p.dtype, mode) + p.log()).topk(math.prod(shape)).indices.reshape(shape)
    if mesh := mesh_under(p):  # a sum by blocks would round otherwise, and move the edges
        p = constrained(p, NamedSharding(mesh, P()))
    edges = p.cumsum(0)
    return torch.searchsorted(edges, edges[-1] * (1 - uniform(key, shape, p.dtype)))


def choice(
    key: Tensor,
    a: int | Tensor,
    shape: Shape = (),
    replace: bool = True,
    p: Tensor | None = None,
    axis: int = 0,
    mode: str | None = None,
    *,
    out_sharding: Sharding = None,
) -> Tensor:
    """Slices of `a` along `axis`, or numbers below `a`, drawn with the weights `p`. `shape` takes that dim's place."""
    key, shape = key_words("choice", key), result_shape("choice", shape)
    a, p = from_numpy("choice", a, device=key.device), from_numpy("choice", p, dtype=torch.get_default_dtype())
    dim = checked_dim("choice", axis, a) if isinstance(a, Tensor) else 0
    (size,), count = (a.shape[dim],) if isinstance(a, Tensor) else result_shape("choice", [a]), math.prod(shape)
    if count > size and not (replace and size):
        raise ShardingError(f"random.choice can't draw {count} from {size}{'' if replace else ' without replacement'}.")
    if p is not None and (not isinstance(p, Tensor) or p.shape != (size,)):
        raise ShardingError(f"random.choice: p must be a tensor of shape ({size},); got {described(p)}.")
    if p is not None and count:
        places = _weighted_places(key, p, shape, replace, mode)
    else:
        places = randint(key, shape, 0, size) if replace else permutation(key, size)[:count].reshape(shape)
    if isinstance(a, Tensor):
        places = a.index_select(dim, places.flatten().to(a.device)).reshape(a.shape[:dim] + shape + a.shape[dim + 1 :])
    return constrained(places, out_sharding)
