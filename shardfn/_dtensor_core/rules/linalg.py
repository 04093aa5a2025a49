"""Matrix products."""

import math
from typing import Any

from torch import Tensor

from shardfn._dtensor_core.rule import Rule, Site, rule


def product(site: Site, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Rule:
    """`bias + a @ b`, where either may be a vector and leading dims broadcast."""
    batch = list(range(max(a.ndim, b.ndim, 2) - 2))
    rows, columns = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1)
    out = [*batch, *rows, *columns]
    operands = {a: [*batch, *rows, "k"], b: [*batch, "k", *columns], bias: out}
    return Rule(operands, [out], summed="k", addends=[bias], flops=2 * math.prod(site.out.shape) * a.shape[-1])


@rule("mm bmm mv dot vdot _int_mm")
def _mm(site: Site, a: Tensor, b: Tensor, *args: Any) -> Rule:
    return product(site, a, b)


@rule("addmm baddbmm addmv")
def _addmm(site: Site, bias: Tensor, a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Rule:
    return product(site, a, b, bias)
