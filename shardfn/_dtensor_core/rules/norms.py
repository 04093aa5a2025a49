"""Softmax and normalisation. A split normalised dim costs an all-reduce of one or two numbers a row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.rule import Rule, Site, Stage, rule
from shardfn._dtensor_core.rules.reductions import accumulator, kept_dims, reduced_dims


@rule("_softmax _log_softmax _safe_softmax")
def _softmax(site: Site, x: Tensor, dim: int, *args: Any) -> Rule:
    dims, dtype, name = reduced_dims(x, dim), site.out.dtype, str(site.op)
    wide, row = accumulator(dtype), kept_dims(x, dims)

    def local(block: Any, top: Tensor, total: Tensor, x: Tensor, *args: Any) -> Tensor:
        if "log" in name:
            return (x.to(wide) - top - total.log()).to(dtype)
        weights = ((x.to(wide) - top).exp() / total).to(dtype)
        return weights.masked_fill(top == -math.inf, 0) if "safe" in name else weights

    top = Stage(lambda _, x, *args: x.amax(dims, True).to(wide), "max", row, wide)
    total = Stage(lambda _, top, x, *args: (x.to(wide) - top).exp().sum(dims, True), "sum", row, wide)
    return Rule.elementwise(site, across=dims, local=local if dims else None, stages=[top, total])


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(site: Site, grad: Tensor, out: Tensor, dim: int, input_dtype: torch.dtype) -> Rule:
    dims, dtype, log = reduced_dims(out, dim), site.out.dtype, "log" in str(site.op)
    wide = accumulator(out.dtype)

    def row_sum(block: Any, grad: Tensor, out: Tensor, *args: Any) -> Tensor:
        return (grad if log else grad.to(wide) * out).sum(dims, True, dtype=wide)

    def local(block: Any, total: Tensor, grad: Tensor, out: Tensor, *args: Any) -> Tensor:
        return (grad - out.to(wide).exp() * total if log else (grad - total) * out).to(dtype)

    stage = Stage(row_sum, "sum", kept_dims(out, dims), wide)
    return Rule.elementwise(site, across=dims, local=local if dims else None, stages=[stage])


@rule("native_layer_norm")
def _layer_norm(site: Site, x: Tensor, shape: Sequence[int], *args: Any) -> Rule:
    return Rule.elementwise(site, range(-len(shape), 0))


@rule("native_layer_norm_backward")
def _layer_norm_backward(site: Site, grad: Tensor, x: Tensor, shape: Sequence[int], *args: Any) -> Rule:
    dims, rows = range(x.ndim), x.ndim - len(shape)

    def local(block: Any, grad: Tensor, x: Tensor, shape: Any, mean: Tensor, rstd: Tensor, *args: Any) -> Any:
        return block.op(grad, x, shape, mean.contiguous(), rstd.contiguous(), *args)

    return Rule(dict.fromkeys(site.tensors, dims), [dims] * 3, summed=dims[:rows], whole=dims[rows:], local=local)
