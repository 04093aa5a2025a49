"""Fused attention. Batch and heads split freely; so do the queries, unless the mask is implied by their position."""

import math
from typing import Any

from torch import Tensor

from shardfn._dtensor_core.rule import Rule, Site, rule

# With grouped queries, a query head is a key head `h` and a member `g` of its group.
QUERY, KEY, OUTPUT, VALUE = "b (h g) s d", "b h t d", "b (h g) s e", "b h t e"
MASK, ROW = "b (h g) s t", "b (h g) s"


def attention_flops(query: Tensor, key: Tensor, backward: bool) -> int:
    return (8 if backward else 4) * math.prod(query.shape) * key.shape[-2]


def with_unit_stride(block: Any, *args: Any, **kwargs: Any) -> Any:
    """The kernels take the last dim's stride to be 1 without looking."""
    packed = [a.contiguous() if isinstance(a, Tensor) and a.ndim == 4 and a.stride(-1) != 1 else a for a in args]
    return block.op(*packed, **kwargs)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(site: Site, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, **kwargs: Any) -> Rule:
    return Rule(
        {q: QUERY, k: KEY, v: VALUE, kwargs.get("attn_mask"): MASK},
        [OUTPUT, ROW],
        whole=[*"tde", *["s"] * causal],
        local=with_unit_stride,
        flops=attention_flops(q, k, backward=False),
    )


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(site: Site, *args: Any, **kwargs: Any) -> Rule:
    grad, q, k, v, out, logsumexp, _, causal = args
    return Rule(
        {grad: OUTPUT, q: QUERY, k: KEY, v: VALUE, out: OUTPUT, logsumexp: ROW, kwargs.get("attn_mask"): MASK},
        [QUERY, KEY, VALUE],
        summed="gs",
        whole=[*"tde", *["s"] * causal],
        local=with_unit_stride,
        flops=attention_flops(q, k, backward=True),
    )
