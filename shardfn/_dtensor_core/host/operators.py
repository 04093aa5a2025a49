"""What the engine asks of torch's operators: their schemas, kernels and decompositions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

_C: Any = torch._C
_Key = _C.DispatchKey


def schema(op: OpOverload) -> Any:
    return op._schema


_UNARY = ("neg", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid")
_BINDINGS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}.{form}": getattr(torch, name) for name in ("add", "sub", "mul") for form in ("Tensor", "out")},
    **{f"aten::{name}{form}": getattr(torch, name) for name in _UNARY for form in ("", ".out")},
    **{f"aten::{name}": getattr(torch, name) for name in ("mm", "bmm", "t", "cat", "roll", "unsqueeze", "clone")},
    **{f"aten::silu{form}": _C._nn.silu for form in ("", ".out")},
    "aten::mean.dim": torch.mean,
    "aten::transpose.int": torch.transpose,
    "aten::select.int": torch.select,
}
"""The commonest ops whose Python functions take just their arguments. Those cost about half of a boxed call."""


def _with_gradients_like_weights(op: OpOverload, weights: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    """A fused optimiser walks the memory of both without looking at their strides."""
    alike = [
        grad if grad.stride() == weight.stride() else torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
        for weight, grad in zip(weights, grads)
    ]
    return op._op(weights, alike, *args, **kwargs)


def kernel(op: Any) -> Callable[..., Any]:
    """The cheapest callable that runs `op`."""
    if not isinstance(op, OpOverload):
        return op
    if op.name().startswith(("aten::_fused_adam", "aten::_fused_sgd", "aten::_fused_adagrad")):
        return functools.partial(_with_gradients_like_weights, op)
    return _BINDINGS.get(op.name(), op._op)


def overloads(name: str) -> list[OpOverload]:
    """Every overload of the op `namespace::name` that the dispatcher knows."""
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in found if _C._dispatch_has_kernel(op.name())]


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The definition of `op` by other ops, if that is how torch itself runs it."""
    if not isinstance(op, OpOverload) or not _C._dispatch_has_kernel(op.name()):
        return None
    if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.CompositeImplicitAutograd):
        return None
    return lambda *args, **kwargs: op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def has_vmap_rule(op: Any) -> bool:
    return isinstance(op, OpOverload) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.FuncTorchBatched)


def torch_decomposition(op: Any) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return getattr(op, "impl_aten", None) or decomposition_table.get(op)


def as_operator(op: Any) -> Any:
    """The overload behind what `torch.library.custom_op` returned; anything else as it is."""
    return op._opoverload if isinstance(op, torch.library.CustomOpDef) else op


def has_hidden_effect(op: Any) -> bool:
    """Whether torch knows that the op does more than its schema says, or it takes an object with state."""
    from torch._higher_order_ops.effects import has_effects

    return has_effects(op)
