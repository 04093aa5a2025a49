"""Where every op on a sharded tensor arrives, in either driver.

This layer gives views, writes and random ops their meaning, and leaves the driver pure calls. Those are resolved by a
rule, else by a decomposition, else by gathering the operands with a warning.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import caches, dispatcher, operators, schemas
from shardfn._dtensor_core.host.origin import warn
from shardfn._dtensor_core.lowering.steps import is_foreach
from shardfn._dtensor_core.rules import propagator
from shardfn._dtensor_core.rules.call import extracted, filled, mapped
from shardfn._dtensor_core.rules.ops.primitives import restride
from shardfn._dtensor_core.rules.ops.reductions import square_sum
from shardfn._dtensor_core.rules.propagator import ShapesUnknown
from shardfn._dtensor_core.rules.rule import DECOMPOSITIONS, Primitive, op_names
from shardfn._dtensor_core.tensor import (
    aliasing,
    fused_dropout,  # noqa: F401
    proofs,
    sampling,
    stale_views,
)
from shardfn._dtensor_core.tensor.aliasing import current_driver
from shardfn._dtensor_core.tensor.cell import Sharded, aval_of, root_of, wrap
from shardfn._dtensor_core.tensor.driver import Args, Driver, Kwargs
from shardfn._dtensor_core.tensor.eager import across_meshes, foreach
from shardfn._dtensor_core.tensor.eager import driver as eager
from shardfn._dtensor_core.tensor.process_groups import is_collective, run_collective
from shardfn._dtensor_core.tensor.surroundings import current_tracer
from shardfn.errors import ShardingError

aten: Any = torch.ops.aten
Handler = Callable[[Driver, Any, Args, Kwargs], Any]

warned: set[str] = set()
"""The ops that have been gathered for want of a rule."""


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.ops: list[Any] = []


_decomposing = _Decomposing()


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """No schema nests lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _sharded_in(args: Any, kwargs: Any) -> list[Sharded]:
    return [tensor for tensor in _tensors_in((*args, *kwargs.values())) if isinstance(tensor, Sharded)]


def warn_of_gather(op: Any) -> None:
    if (name := str(op)) not in warned:
        warned.add(name)
        warn(
            f"{name} has no sharding rule, so its operands are gathered and every device runs it whole. "
            f"To keep it split, give it one: shardfn.register_rule(torch.ops.{name}, 'b i -> b j')."
        )


def _as_the_op_gives(results: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """A decomposition's results, with the strides and the freedom from aliases that the op's own have."""
    (holed, holed_kwargs), operands = extracted((args, kwargs))
    shell, tensors = extracted(tuple(results) if isinstance(results, tuple) else results)
    try:
        expected = list(filter(None, propagator.describe(op, holed, holed_kwargs, [*map(aval_of, operands)]).results))
    except ShapesUnknown:
        expected = []
    for index, (tensor, aval) in enumerate(zip(tensors, expected if len(expected) == len(tensors) else ())):
        given = aval_of(tensor)
        differs = (given.stride, given.dtype, given.varying) != (aval.stride, aval.dtype, aval.varying)
        if differs and isinstance(tensor, Sharded) and given.shape == aval.shape:
            tensors[index] = aliasing.primitive(restride, tensor, aval.dense())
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
            as_is = schemas.returns_view(op) or schemas.written(op) or operators.composite_kernel(op)
            return results if as_is else _as_the_op_gives(results, op, args, kwargs)
    return NotImplemented


def _whole(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Any:
    # An op whose shapes depend on values has a rule only to say that gathering is what it needs.
    must_gather = propagator.rule_for(op) is not None and not eager.DATA_DEPENDENT.isdisjoint(op.tags)
    if driver is eager and not must_gather and any(map(eager.is_split, _sharded_in(args, kwargs))):
        warn_of_gather(op)
    if torch.Tag.nondeterministic_seeded in op.tags and not schemas.written(op):
        return sampling.drawn_whole(op, args, kwargs)
    return driver.run_whole(op, args, kwargs)


def _pure(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and args[0] is None and schemas.needs_first_tensor(op):  # a backward kernel, with an undefined cotangent
        return (None,) * len(operators.schema(op).returns)
    results = driver.by_rule(op, args, kwargs)
    if results is not NotImplemented:
        return results
    # On replicated operands torch's own kernel is best, unless it draws or we have a definition of our own.
    is_ours = torch.Tag.nondeterministic_seeded in op.tags or not DECOMPOSITIONS.keys().isdisjoint(op_names(op))
    may_be_split = driver is not eager or any(map(eager.is_split, _sharded_in(args, kwargs)))
    if may_be_split or is_ours or operators.composite_kernel(op):
        results = _decomposed(op, args, kwargs)
    return _whole(driver, op, args, kwargs) if results is NotImplemented else results


def _as_tensor(value: Any) -> Tensor:
    """The dispatcher hands over a tensor that it has made from a Python number as that number."""
    if isinstance(value, Tensor):
        return value
    wide = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    return aten.scalar_tensor(value, dtype=wide[type(value)], device="cpu")


def _view(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(args[0], Tensor):
        args = _as_tensor(args[0]), *args[1:]
    try:
        results = driver.by_rule(op, args, kwargs)
    except ValueError as error:
        if isinstance(error, ShardingError):
            raise
        raise RuntimeError(*error.args) from None  # what the op raises, where its shape function does not
    if results is NotImplemented:
        if (views := _decomposed(op, args, kwargs)) is not NotImplemented:
            return views
        results = _whole(driver, op, args, kwargs)
    return aliasing.as_view(driver, results, op, args, kwargs)


def _returned(op: Any, named: dict[str, Any], fresh: Any = None) -> Any:
    names = schemas.returned_arguments(op)
    if len(names) == 1:
        return named[names[0]] if names[0] else fresh
    if names and names[0] and isinstance(named[names[0]], list):  # the returns are the members of one list
        return tuple(named[names[0]])
    return tuple(named[name] if name else fresh[index] for index, name in enumerate(names)) or None


def _store(target: Tensor, result: Tensor, op: Any) -> None:
    if target.shape != result.shape:
        raise RuntimeError(f"{op}: output with shape {list(target.shape)} doesn't match the shape {list(result.shape)}")
    if result.dtype != target.dtype and not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"{op}: result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    aliasing.write(target, result)


def _write_directly(driver: Driver, op: Any, args: Args, kwargs: Kwargs, targets: Sequence[Tensor]) -> Any:
    """Eagerly, a tensor whose layout suits the op is written where it lies."""
    cells = [t._cell for t in targets if isinstance(t, Sharded)]
    if driver is not eager or len(cells) < len(targets) or (len(cells) > 1 and any(cell.link for cell in cells)):
        return NotImplemented
    # Another view of what is written must be read first, as it is when its blocks are copies.
    roots = [cell.top() for cell in cells]
    if any(t._cell not in cells and root_of(t) in roots for t in _sharded_in(args, kwargs)):
        return NotImplemented
    results = eager.by_rule(op, args, kwargs, direct=True) if all(map(eager.is_writable, cells)) else NotImplemented
    for cell in cells if results is not NotImplemented else ():
        eager.was_written(cell)
    return results


def _writing(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Any:
    names = schemas.written(op)
    named = {"self": args[0]} if names == ("self",) else schemas.by_name(op, args, kwargs)
    targets = _tensors_in(named[name] for name in names)
    results = _write_directly(driver, op, args, kwargs, targets)
    if results is not NotImplemented:
        return _returned(op, named, results[1])
    # On CPUs, some foreach ops round their scalar in place, and don't out of place.
    if twin := None if is_foreach(op) and propagator.rule_for(op) else schemas.out_of_place(op):
        made = dispatch(twin, args, kwargs)
        results = _tensors_in(made if type(made) is tuple else [made]), None
    elif (results := driver.by_rule(op, args, kwargs)) is NotImplemented:
        if (returned := _decomposed(op, args, kwargs)) is not NotImplemented:
            return returned
        results = _whole(driver, op, args, kwargs)
    for target, result in zip(targets, results[0], strict=True):
        if not twin and target.shape != result.shape:  # the kernel has resized it, as observers do their buffers
            aliasing.resize(target, result.shape)
        _store(target, result, op)
    return _returned(op, named, results[1])


def _fill(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    """Unlike other writes, these are allowed on an expanded tensor."""
    _writing(driver, op, (aliasing.without_repeats(args[0]), *args[1:]), kwargs)
    return args[0]


def _out(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Any:
    twin, names = schemas.out_of_place(op), schemas.out_arguments(op)
    if twin is None:
        return _writing(driver, op, args, kwargs)
    targets, rest = _tensors_in(kwargs[name] for name in names), {k: v for k, v in kwargs.items() if k not in names}
    parameters = list(schemas.by_name(twin, (), {}))
    # A norm's `dtype` is that of its input, and may be complex.
    if "dtype" in parameters[len(args) :] and not op_names(op)[1].endswith("norm"):
        rest["dtype"] = rest.get("dtype") or targets[0].dtype
    if "device" in parameters[len(args) :]:
        rest["device"] = targets[0].device
    if sampling.is_sampler(twin) and isinstance(targets[0], Sharded):
        results = sampling.sampled(twin, args, rest, lambda aval: targets[0])
    else:
        results = twin(*args, **rest)
    for target, result in zip(targets, dispatcher.pytree.tree_leaves(results), strict=True):
        if result is None:
            continue
        if isinstance(target, Sharded) and target.shape != result.shape and not root_of(target).value.aval.reach:
            like = result if isinstance(result, Sharded) else target.new_empty(result.shape)
            aliasing.become(target, torch.empty_like(like, dtype=target.dtype))  # it takes the result's layout
        _store(aliasing.resize(target, result.shape), result, op)
    return _returned(op, kwargs)


def _traced_norms(op: Any, args: Args, kwargs: Kwargs) -> list[Tensor] | None:
    """The 2-norms of a list, with one root for all of them. `None` for any other call."""
    if op is not aten._foreach_norm.Scalar:
        return None
    tensors, order, dtype = schemas.with_defaults(op, args, kwargs)
    if order != 2 or len({(x.dtype, x.device) for x in tensors}) > 1 or not tensors[0].is_floating_point():
        return None
    dtype = dtype or tensors[0].dtype
    wide = torch.promote_types(dtype, torch.float32)
    squares = [aliasing.primitive(square_sum, x, wide) for x in tensors]
    return list(torch.stack(squares).sqrt().to(dtype).unbind())


def _each_of_lists(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """A foreach or fused op. Each member of its lists may have a layout of its own."""
    name, family = op_names(op)
    if name.endswith(("addcdiv.Tensor", "addcmul.Tensor", "addcdiv_.Tensor", "addcmul_.Tensor")):
        return op.overloadpacket.ScalarList(*args[:3], args[3].tolist())
    if driver is eager and (made := across_meshes.mesh_by_mesh(dispatch, op, args, kwargs)) is not NotImplemented:
        return made
    if (norms := (foreach.norms if driver is eager else _traced_norms)(op, args, kwargs)) is not None:
        return norms
    members = foreach.members_of(args)
    results = foreach.run_fused(op, members, kwargs) if driver is eager else {}
    for index, member in enumerate(members):
        if index in results:
            continue
        if driver is eager and not _sharded_in(member, kwargs):
            results[index] = op(*member, **kwargs)
        elif family in DECOMPOSITIONS:
            results[index] = DECOMPOSITIONS[family](*member, **kwargs)
        else:
            results[index] = (_writing if schemas.written(op) else _pure)(driver, op, member, kwargs)
    if family.startswith("aten::_foreach_") and schemas.written(op):
        torch.autograd.graph.increment_version(args[0])  # torch leaves this to the kernels
    ordered = [results[index] for index in range(len(members))]
    if not schemas.returned_arguments(op):
        return None
    if len(schemas.returned_arguments(op)) == 1:
        return [tensor for result in ordered for tensor in result]
    return tuple([tensor for part in parts for tensor in part] for parts in zip(*ordered))


def _copy(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    aliasing.write(args[0], _as_tensor(args[1]))
    return args[0]


def _reshape_in_place(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    twin = schemas.out_of_place(op)
    return aliasing.become_view(args[0], dispatch(twin, (wrap(args[0]._cell), *args[1:]), kwargs))


def _resize(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    shape, memory_format = args[1].shape if isinstance(args[1], Tensor) else args[1], kwargs.get("memory_format")
    if memory_format == torch.preserve_format and isinstance(args[1], Tensor):
        is_channels_last = args[1].is_contiguous(memory_format=torch.channels_last)
        memory_format = torch.channels_last if is_channels_last else None
    return aliasing.resize(args[0], shape, memory_format)


def _set(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    if len(args) == 1:
        return aliasing.become(args[0], args[0].new_empty(0))
    if len(args) != 2 or not all(isinstance(arg, Sharded) for arg in args):
        raise ShardingError(
            f"{op}: a sharded tensor has no storage to share with a plain one, and can be set only to another sharded "
            "tensor. Use copy_, or device_put the source first."
        )
    if args[0].dtype != args[1].dtype:
        raise RuntimeError(f"Could not set tensor of type {args[1].dtype} to a tensor of type {args[0].dtype}")
    return aliasing.become(*args)


def _on_values(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """`.item()`, `torch.equal` and the like."""
    proofs.refuse("a conversion that takes its values to Python", _tensors_in(args))
    tracer = current_tracer()
    if tracer and op is aten._local_scalar_dense.default and (number := tracer.item(args[0])) is not None:
        return number
    what = "A Python value (.item(), or a branch)" if op is aten._local_scalar_dense.default else str(op)
    plain = mapped(lambda tensor: driver.gather(tensor, what), args, Tensor)
    with dispatcher.plain_torch():
        return op(*plain, **kwargs)


def _always_decomposed(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Any:
    return propagator.decompositions_for(op)[0](*args, **kwargs)


def _lift_fresh(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    tracer = current_tracer()
    return tracer.constant(args[0]) if tracer and not isinstance(args[0], Sharded) else args[0]


def _sample(driver: Driver, op: Any, args: Args, kwargs: Kwargs) -> Tensor:
    tracer = current_tracer()
    return sampling.sampled(op, args, kwargs, tracer.blank if tracer else None)


_HANDLERS: dict[str, Handler] = {
    "copy_": _copy,
    "as_strided": lambda driver, op, args, kwargs: aliasing.as_strided(op, args, kwargs),
    "set_": _set,
    "_unsafe_view": _view,  # an alias, though its schema hides that from autograd
    "lift_fresh": _lift_fresh,
    "is_same_size": lambda driver, op, args, kwargs: args[0].shape == args[1].shape,
    "_has_same_storage_numel": lambda driver, op, args, kwargs: True,
    "_cudnn_rnn_flatten_weight": lambda driver, op, args, kwargs: args[0][0].new_empty(0),  # blocks stay apart
    "is_pinned": lambda driver, op, args, kwargs: False,
    "detach_": lambda driver, op, args, kwargs: args[0],
    **dict.fromkeys(("resize_", "resize_as_"), _resize),
    **dict.fromkeys(("fill_", "zero_"), _fill),
    **dict.fromkeys(("_local_scalar_dense", "equal", "allclose"), _on_values),
    **dict.fromkeys(("detach", "alias"), lambda driver, op, args, kwargs: aliasing.alias_of(args[0], args[0]._cell)),
    # These write their running statistics without saying so in their schemas.
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), _always_decomposed),
}


def _handler(op: Any) -> Handler:
    if isinstance(op, Primitive):
        return _pure
    if is_collective(op):
        return run_collective
    name = op_names(op)[1].removeprefix("aten::")
    if (composite := operators.composite_kernel(op)) and propagator.rule_for(op) is None and name not in _HANDLERS:
        return lambda driver, op, args, kwargs: composite(*args, **kwargs)
    if schemas.out_arguments(op):
        return _out
    if name in _HANDLERS:
        return _HANDLERS[name]
    if torch.Tag.inplace_view in op.tags:
        return _reshape_in_place
    if sampling.is_sampler(op):
        return _sample
    if is_foreach(op):
        return _each_of_lists
    return _writing if schemas.written(op) else _view if schemas.returns_view(op) else _pure


def _check_replays(op: Any, args: Any, kwargs: Any) -> None:
    if op is aten.detach.default:
        return
    writes = not isinstance(op, Primitive) and torch.Tag.inplace_view not in op.tags and schemas.written(op)
    targets = _tensors_in(map(schemas.by_name(op, args, kwargs).get, writes)) if writes else ()
    stale_views.check(_sharded_in(args, kwargs), targets)


_known: dict[int, tuple[Handler, Any]] = {}
"""By the `id` of an op, which is far cheaper than its hash: its handler, and the op, which keeps that `id` its own."""


def dispatch(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run `op`. The caller is below autograd, and either a trace is on or some operand is sharded."""
    known = _known.get(id(op))
    if known is None:
        if len(_known) >= eager.MAX_ENTRIES:
            _known.clear()
        known = _known[id(op)] = _handler(op), op
    if stale_views.reshaped:
        _check_replays(op, args, kwargs)
    return known[0](current_driver(), op, args, kwargs)


caches.on_clear(_known.clear)


def fx_refusal() -> ShardingError:
    return ShardingError(
        "make_fx, which torch.func.linearize and torch.export use, can't record ops on sharded tensors. "
        "Call torch.func.jvp for each tangent, inside `shard` if it is called often."
    )
