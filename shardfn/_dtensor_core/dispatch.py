"""Where every op on a sharded tensor arrives, in either driver.

This layer gives views, writes and random ops their meaning, and leaves the driver pure calls. Those are resolved by a
rule, else by a decomposition, else by gathering the operands with a warning.
"""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core import aliasing, compat, propagator, sampling, schemas
from shardfn._dtensor_core.aliasing import driver
from shardfn._dtensor_core.cell import Sharded, aval_of, hooks, state, wrap
from shardfn._dtensor_core.eager import driver as eager
from shardfn._dtensor_core.origin import warn
from shardfn._dtensor_core.propagator import ShapesUnknown, extracted, filled, mapped, rules_version
from shardfn._dtensor_core.rule import DECOMPOSITIONS, Primitive, op_names
from shardfn._dtensor_core.rules.primitives import restride
from shardfn.errors import ShardingError

aten: Any = torch.ops.aten
Handler = Callable[[Any, Any, Any], Any]

warned: set[str] = set()
"""The ops that have been gathered for want of a rule."""


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.ops: list[Any] = []


_decomposing = _Decomposing()


def warn_of_gather(op: Any) -> None:
    if (name := str(op)) not in warned:
        warned.add(name)
        warn(
            f"{name} has no sharding rule, so its operands are gathered and every device runs it whole. "
            f"To keep it split, give it one: shardfn.register_rule(torch.ops.{name}, 'b i -> b j')."
        )


def _as_the_op_gives(results: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """A decomposition's results, with the strides and the freedom from aliases that the op's own have."""
    template, operands = extracted((args, kwargs))
    shell, tensors = extracted(tuple(results) if isinstance(results, tuple) else results)
    try:
        expected = list(filter(None, propagator.describe(op, *template, list(map(aval_of, operands))).results))
    except ShapesUnknown:
        expected = []
    for index, (tensor, aval) in enumerate(zip(tensors, expected if len(expected) == len(tensors) else ())):
        given = aval_of(tensor)
        if (
            isinstance(tensor, Sharded)
            and given.shape == aval.shape
            and (given[1], given[3], given[5]) != (aval[1], aval[3], aval[5])
        ):
            tensors[index] = dispatch(restride, (tensor, aval.dense()), {})
    return filled(shell, aliasing.unshared(tensors, operands))


def _decomposed(op: Any, args: Any, kwargs: Any) -> Any:
    # torch's decompositions go round in circles: `a` is written with `b`, and `b` with `a`.
    for decompose in () if op in _decomposing.ops else propagator.decompositions_for(op):
        _decomposing.ops.append(op)
        try:
            results = decompose(*args, **kwargs)
        finally:
            _decomposing.ops.pop()
        if results is not NotImplemented:
            as_is = schemas.returns_view(op) or schemas.written(op) or compat.composite_kernel(op)
            return results if as_is else _as_the_op_gives(results, op, args, kwargs)
    return NotImplemented


def _whole(op: Any, args: Any, kwargs: Any) -> Any:
    if not state.trace and propagator.rule_for(op) is None and any(map(eager.is_split, extracted((args, kwargs))[1])):
        warn_of_gather(op)
    return driver().run_whole(op, args, kwargs)


def _pure(op: Any, args: Any, kwargs: Any) -> Any:
    results = (state.trace or eager).by_rule(op, args, kwargs)
    if results is not NotImplemented:
        return results
    needs_parts = state.trace or torch.Tag.nondeterministic_seeded in op.tags or compat.composite_kernel(op)
    if needs_parts or any(map(eager.is_split, extracted((args, kwargs))[1])):
        results = _decomposed(op, args, kwargs)
    return _whole(op, args, kwargs) if results is NotImplemented else results


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    results = (state.trace or eager).by_rule(op, args, kwargs)
    if results is NotImplemented:
        if (views := _decomposed(op, args, kwargs)) is not NotImplemented:
            return views
        results = _whole(op, args, kwargs)
    return aliasing.as_view(results, op, args[0], args[1:], kwargs)


def _returned(op: Any, named: dict[str, Any], fresh: Any = None) -> Any:
    names = schemas.returned_arguments(op)
    if len(names) == 1:
        return named[names[0]] if names[0] else fresh
    return tuple(named[name] if name else fresh[index] for index, name in enumerate(names)) or None


def _store(target: Tensor, result: Tensor, op: Any) -> None:
    if target.shape != result.shape:
        raise RuntimeError(f"{op}: output with shape {list(target.shape)} doesn't match the shape {list(result.shape)}")
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"{op}: result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    aliasing.write(target, result)


def _write_directly(op: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
    """Eagerly, a root whose layout suits the op is written where it lies."""
    roots = [t._cell for t in targets if isinstance(t, Sharded) and t._cell.link is None]
    if state.trace or len(roots) < len(targets):
        return NotImplemented
    for root in roots:
        eager.own_blocks(root)
    results = eager.by_rule(op, args, kwargs, direct=True)
    for root in roots if results is not NotImplemented else ():
        root.writes += 1
    return results


def _writing(op: Any, args: Any, kwargs: Any) -> Any:
    names = schemas.written(op)
    named = {"self": args[0]} if names == ("self",) else schemas.by_name(op, args, kwargs)
    targets = extracted([named[name] for name in names])[1]
    results = _write_directly(op, args, kwargs, targets)
    if results is not NotImplemented:
        return _returned(op, named, results[1])
    if twin := schemas.out_of_place(op):
        results = extracted(dispatch(twin, args, kwargs))[1], None
    elif (results := driver().by_rule(op, args, kwargs)) is NotImplemented:
        if (returned := _decomposed(op, args, kwargs)) is not NotImplemented:
            return returned
        results = _whole(op, args, kwargs)
    for target, result in zip(targets, results[0], strict=True):
        _store(target, result, op)
    return _returned(op, named, results[1])


def _out(op: Any, args: Any, kwargs: Any) -> Any:
    twin, names = schemas.out_of_place(op), schemas.out_arguments(op)
    if twin is None:
        return _writing(op, args, kwargs)
    targets, rest = extracted([kwargs[name] for name in names])[1], {k: v for k, v in kwargs.items() if k not in names}
    if "dtype" in schemas.by_name(twin, (), {}) and len(args) <= list(schemas.by_name(twin, (), {})).index("dtype"):
        exempt = op_names(op)[1].endswith("norm")  # there `dtype` is the input's, and may be complex
        rest["dtype"] = rest.get("dtype") or (None if exempt else targets[0].dtype)
    for target, result in zip(targets, compat.pytree.tree_leaves(twin(*args, **rest)), strict=True):
        if (
            target.numel() == 0
            and isinstance(target, Sharded)
            and isinstance(result, Sharded)
            and target.shape != result.shape
        ):
            aliasing.become(target, torch.empty_like(result, dtype=target.dtype))  # type: ignore[arg-type]
        _store(aliasing.resize(op, (target, result.shape), {}), result, op)
    return _returned(op, kwargs)


def _each_of_lists(op: Any, args: Any, kwargs: Any) -> Any:
    """A foreach or fused op, one member of its lists at a time: each may have a layout of its own."""
    count = max(len(arg) for arg in args if isinstance(arg, list | tuple))
    if op_names(op)[0].endswith(("addcdiv.Tensor", "addcmul.Tensor", "addcdiv_.Tensor", "addcmul_.Tensor")):
        return op.overloadpacket.ScalarList(*args[:3], args[3].tolist())
    results = []
    for index in range(count):
        member = [arg[index : index + 1] if isinstance(arg, list | tuple) else arg for arg in args]
        if state.trace or any(isinstance(t, Sharded) for t in extracted((member, kwargs))[1]):
            single = DECOMPOSITIONS.get(op_names(op)[1])
            results.append(
                single(*member, **kwargs)
                if single
                else (_writing if schemas.written(op) else _pure)(op, member, kwargs)
            )
        else:
            results.append(op(*member, **kwargs))
    if not schemas.returned_arguments(op):
        return None
    if len(schemas.returned_arguments(op)) == 1:
        return [tensor for result in results for tensor in result]
    return tuple([tensor for part in parts for tensor in part] for parts in zip(*results))


def _copy(op: Any, args: Any, kwargs: Any) -> Tensor:
    aliasing.write(args[0], args[1])
    return args[0]


def _reshape_in_place(op: Any, args: Any, kwargs: Any) -> Tensor:
    twin = schemas.out_of_place(op)
    return aliasing.become(args[0], dispatch(twin, (wrap(args[0]._cell), *args[1:]), kwargs))


def _set(op: Any, args: Any, kwargs: Any) -> Tensor:
    if len(args) != 2 or not all(isinstance(arg, Sharded) for arg in args):
        raise ShardingError(
            f"{op}: a sharded tensor has no storage of its own, and can be set only to another sharded one."
        )
    return aliasing.become(*args)


def _on_values(op: Any, args: Any, kwargs: Any) -> Any:
    """`.item()`, `torch.equal` and the like."""
    what = "A Python value (.item(), or a branch)" if op is aten._local_scalar_dense.default else str(op)
    plain = mapped(lambda tensor: driver().gather(tensor, what), args, Tensor)
    with compat.plain_torch():
        return op(*plain, **kwargs)


def _always_decomposed(op: Any, args: Any, kwargs: Any) -> Any:
    return propagator.decompositions_for(op)[0](*args, **kwargs)


def _lift_fresh(op: Any, args: Any, kwargs: Any) -> Tensor:
    return args[0] if isinstance(args[0], Sharded) else state.trace.constant(args[0])


_HANDLERS: dict[str, Handler] = {
    "copy_": _copy,
    "as_strided": aliasing.as_strided,
    "set_": _set,
    "lift_fresh": _lift_fresh,
    "is_same_size": lambda op, args, kwargs: args[0].shape == args[1].shape,
    "_has_same_storage_numel": lambda op, args, kwargs: True,
    "is_pinned": lambda op, args, kwargs: False,
    "detach_": lambda op, args, kwargs: args[0],
    **dict.fromkeys(("resize_", "resize_as_"), aliasing.resize),
    **dict.fromkeys(("_local_scalar_dense", "equal", "allclose"), _on_values),
    **dict.fromkeys(("detach", "alias"), lambda op, args, kwargs: aliasing.alias_of(args[0], args[0]._cell)),
    # These write their running statistics without saying so in their schemas.
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), _always_decomposed),
}


@lru_cache(maxsize=1 << 13)
def _handler(op: Any, version: int) -> Handler:
    if isinstance(op, Primitive):
        return lambda op, args, kwargs: (state.trace or eager).by_rule(op, args, kwargs)
    name = op_names(op)[1].removeprefix("aten::")
    if (composite := compat.composite_kernel(op)) and propagator.rule_for(op) is None and name not in _HANDLERS:
        return lambda op, args, kwargs: composite(*args, **kwargs)
    if schemas.out_arguments(op):
        return _out
    if name in _HANDLERS:
        return _HANDLERS[name]
    if torch.Tag.inplace_view in op.tags:
        return _reshape_in_place
    if sampling.is_sampler(op):
        return lambda op, args, kwargs: sampling.sampled(op, args, kwargs, state.trace and state.trace.blank)
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")):
        return _each_of_lists
    return _writing if schemas.written(op) else _view if schemas.returns_view(op) else _pure


def dispatch(op: Any, args: Any, kwargs: Any) -> Any:
    """Run `op`. The caller is below autograd, and either a trace is on or some operand is sharded."""
    return _handler(op, rules_version[0])(op, args, kwargs)


hooks.dispatch = dispatch
