"""torch's random ops, written with the engine's two random primitives so that no layout changes what they draw."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core import propagator, schemas
from shardfn._dtensor_core.aliasing import driver
from shardfn._dtensor_core.aval import Aval
from shardfn._dtensor_core.cell import Sharded, aval_of, hooks
from shardfn._dtensor_core.eager.driver import mesh_of
from shardfn._dtensor_core.propagator import extracted, filled, mapped
from shardfn._dtensor_core.rule import op_names
from shardfn._dtensor_core.rules.random import sample, seeded

aten: Any = torch.ops.aten


@attrs.frozen
class Draw:
    """Random values with the shape, layout and varying axes of `like`, all from one key."""

    key: Tensor
    like: Tensor

    def __call__(self, kind: str, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or torch.promote_types(self.like.dtype, torch.float32)
        if dtype.is_complex:
            pairs = self.like.new_empty(()).expand(2) + self.like.unsqueeze(-1)
            parts = Draw(self.key, pairs)(kind, dtype.to_real())
            return torch.view_as_complex(parts.contiguous()) * (math.sqrt(0.5) if kind == "normal" else 1)
        result = aval_of(self.like).dense()._replace(dtype=dtype)
        return hooks.dispatch(sample, (self.key, self.like, result, kind), {})


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _uniform(draw: Draw, low: float = 0.0, high: float = 1.0) -> Tensor:
    _require(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    if (low, high) == (0, 1):
        return draw("uniform", draw.like.dtype)
    shift = complex(low, low) if draw.like.is_complex() else low
    values = (draw("uniform") * (high - low) + shift).to(draw.like.dtype)
    return values if values.is_complex() else values.masked_fill(values == high, low)


def _normal(draw: Draw, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    _require(isinstance(std, Tensor) or std >= 0, f"normal expects std >= 0.0, but found std {std}")
    values = draw("normal")
    return (
        values
        if not isinstance(mean, Tensor) and not isinstance(std, Tensor) and (mean, std) == (0, 1)
        else values * std + mean
    )


def _bernoulli(draw: Draw, p: Any = 0.5) -> Tensor:
    _require(isinstance(p, Tensor) or 0 <= p <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return draw("uniform", torch.float32) < p


def _integers(draw: Draw, low: int = 0, high: int | None = None) -> Tensor:
    dtype, bits = draw.like.dtype, draw("bits", torch.int64)
    if high is None:
        exact = (
            2 / torch.finfo(dtype).eps
            if dtype.is_floating_point
            else 1
            if dtype == torch.bool
            else torch.iinfo(dtype).max
        )
        high = int(exact) + 1
    _require(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    if high - low > 1 << 63:
        raise RuntimeError(f"a sharded random_ draws from at most 2**63 integers, but got from={low}, to={high}")
    return (bits if high - low == 1 << 63 else bits % (high - low)) + low


def _exponential(draw: Draw, rate: float = 1.0) -> Tensor:
    _require(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return -torch.log1p(-draw("uniform", torch.float64)) / rate


def _geometric(draw: Draw, p: float) -> Tensor:
    _require(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    return (torch.log1p(-draw("uniform", torch.float64)) / math.log1p(-p)).floor() + 1


Sampler = Callable[[Draw, dict[str, Any]], Tensor]

_SAMPLERS: dict[str, Sampler] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), lambda draw, a: _uniform(draw, a.get("from", 0), a.get("to", 1))),
    **dict.fromkeys(
        ("randn", "randn_like", "normal", "normal_functional"),
        lambda draw, a: _normal(draw, a.get("mean", 0), a.get("std", 1)),
    ),
    **dict.fromkeys(("randint", "randint_like"), lambda draw, a: _integers(draw, a.get("low", 0), int(a["high"]))),
    "random": lambda draw, a: _integers(draw, a.get("from", 0), a.get("to")),
    "bernoulli": lambda draw, a: _bernoulli(draw, a.get("p", a["self"])),
    "exponential": lambda draw, a: _exponential(draw, a["lambd"]),
    "geometric": lambda draw, a: _geometric(draw, a["p"]),
    "log_normal": lambda draw, a: _normal(draw, a["mean"], a["std"]).exp(),
    "cauchy": lambda draw, a: torch.tan((draw("uniform", torch.float64) - 0.5) * math.pi) * a["sigma"] + a["median"],
}


def _sampler(op: Any) -> Sampler | None:
    return _SAMPLERS.get(schemas.out_of_place_name(op_names(op)[1]).removeprefix("aten::"))


def _has_generator(op: Any) -> bool:
    return "generator" in schemas.by_name(op, (), {})


def is_sampler(op: Any) -> bool:
    """Whether `sampled` takes the op. Other random ops are decomposed into these."""
    if torch.Tag.nondeterministic_seeded not in op.tags or schemas.out_arguments(op):
        return False
    single = len(schemas.returned_arguments(op)) == 1 and not schemas.written(op)
    return bool(_sampler(op)) or op_names(op)[1] == "aten::randperm" or (single and _has_generator(op))


@attrs.frozen
class _WholeDraw:
    op: Any
    key: Any
    template: Any = attrs.field(eq=False)

    def __call__(self, generator: torch.Generator, *tensors: Tensor) -> Tensor:
        named = schemas.by_name(self.op, *filled(self.template, tensors)) | {"generator": generator}
        return (self.op if _has_generator(self.op) else aten.randperm.generator)(**named)


def sampled(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], blank: Callable[[Aval], Tensor] | None = None
) -> Tensor:
    """Run a random op. `blank` gives a sharded tensor of an aval, for a factory, which has no operand to follow."""
    named = schemas.by_name(op, args, kwargs)
    template, tensors = extracted(mapped(lambda _: None, (args, kwargs), torch.Generator))
    if schemas.written(op):
        result = aval_of(named["self"])
    else:
        (result,) = filter(None, propagator.describe(op, *template, list(map(aval_of, tensors))).results)
    operands = [t for t in tensors if isinstance(t, Sharded)] or [blank(result)]  # type: ignore[misc]
    key = driver().key(named.get("generator"), mesh_of(operands, op))
    if not (sampler := _sampler(op)):
        return hooks.dispatch(seeded, (key, tensors, result, _WholeDraw(op, propagator.exact(template), template)), {})
    like = operands[0]
    if (like.shape, like.dtype, like.device, aval_of(like).varying) != (
        result.shape,
        result.dtype,
        result.device,
        result.varying,
    ):
        for other in tensors[1:]:
            like = like + torch.zeros_like(other, dtype=like.dtype)
        like = torch.empty_like(like.expand(result.shape), dtype=result.dtype, device=result.device)
    values = sampler(Draw(key, like), named)
    return named["self"].copy_(values) if schemas.written(op) else values.to(result.dtype)
