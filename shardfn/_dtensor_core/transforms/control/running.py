"""Running a loop over trees: op by op, or as a region of the trace."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardfn._dtensor_core.primitives import effects
from shardfn._dtensor_core.tensor.surroundings import is_tracing
from shardfn._dtensor_core.transforms.control import idling, masking, numbers
from shardfn._dtensor_core.transforms.control.carries import Tree
from shardfn._dtensor_core.transforms.control.filling import fillable
from shardfn._dtensor_core.transforms.control.scopes import Tensors
from shardfn._dtensor_core.transforms.control.settling import traced_loop
from shardfn.errors import ShardingError

Step = Callable[..., Tensors]

_SAME_YS = "Every trip must give the same types."
_KEEP_CARRY = "A carry must keep its structure, shape and dtype from trip to trip."


def check_callable(name: str, **functions: Any) -> None:
    for label, fn in functions.items():
        if not callable(fn):
            raise ShardingError(f"{name}: {label} must be a function; got {fn!r}.")


def checked_predicate(name: str, pred: Any) -> Tensor:
    if isinstance(pred, int | float | np.generic) or (isinstance(pred, np.ndarray) and pred.size == 1):
        return torch.tensor(bool(pred))
    if not isinstance(pred, Tensor) or pred.numel() != 1:
        found = f"a tensor of shape {tuple(pred.shape)}" if isinstance(pred, Tensor) else repr(pred)
        raise ShardingError(f"{name}: the predicate must be one value; got {found}. Reduce it with .any() or .all().")
    return pred.reshape(()).bool().clone()  # a gradient may need it after the caller has written into `pred`


def _next_carry(carry: Tree, old: Tensors, new: Any) -> list[Tensor]:
    return carry.matched(Tree(new, "the body's new carry", carry.floats), _KEEP_CARRY, old)


def unaliased(tensors: Tensors) -> list[Tensor]:
    """Copies, so that a write into a carry or into a result changes nothing else."""
    return [tensor.clone() for tensor in tensors]


def length_of(name: str, xs: Tree, length: Any) -> int:
    if length is not None and (isinstance(length, bool) or not hasattr(length, "__index__") or length < 0):
        raise ShardingError(f"{name}: length must be a whole number, 0 or more; got {length!r}.")
    lengths = {} if length is None else {"length": operator.index(length)}
    for path, x in zip(xs.paths, xs.values):
        if not x.ndim:
            raise ShardingError(f"{name}: xs{path} has no dim to scan over. Let the function close over it.")
        lengths[f"xs{path}"] = len(x)
    if not lengths:
        raise ShardingError(f"{name} needs xs to scan over, or a length.")
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{what} has {size}" for what, size in lengths.items())
        raise ShardingError(f"{name}: the numbers of trips differ: {found}.")
    return next(iter(lengths.values()))


def _op_by_op(step: Step, count: int, trips: int, reverse: bool, *tensors: Tensor) -> Tensors:
    """A Python loop from the first `count` tensors, along the others. It gives the last carry and the stacks."""
    carry, rows, slices = tensors[:count], list[Tensors](), [x.unbind() for x in tensors[count:]]
    for trip in reversed(range(trips)) if reverse else range(trips):
        args = [*carry, *(each[trip] for each in slices)]
        results = step(*args) if rows else numbers.FirstTrip().run(step, args)
        carry = tuple(results[:count])
        rows.append(results[count:])
    return *carry, *(numbers.stacked(column[::-1] if reverse else column) for column in zip(*rows))


def _unrolled(
    name: str, step: Step, roots: Sequence[Any], carry: Tensors, xs: Tensors, trips: int, reverse: bool, unroll: int
) -> Tensors:
    """A traced loop whose body is `unroll` trips, and then the trips that are left over."""
    count, (blocks, rest) = len(carry), divmod(trips, unroll)
    looped, left = (slice(rest, None), slice(rest)) if reverse else (slice(trips - rest), slice(trips - rest, None))
    block = functools.partial(_op_by_op, step, count, unroll, reverse)
    results = traced_loop(
        name, block, roots, carry, [x[looped].unflatten(0, (blocks, unroll)) for x in xs], blocks, reverse
    )
    carry, ys = results[:count], [y.flatten(0, 1) for y in results[count:]]
    if not rest:
        return *carry, *ys
    results = _op_by_op(step, count, rest, reverse, *carry, *(x[left] for x in xs))
    return *unaliased(results[:count]), *(
        torch.cat(pair[::-1] if reverse else pair) for pair in zip(ys, results[count:])
    )


def run_scan(
    name: str, f: Any, roots: tuple[Any, ...], init: Any, xs: Any, length: Any, reverse: bool, unroll: int = 1
) -> tuple[Any, Any]:
    """Run a counted loop over trees. An `unroll` of 0 puts all the trips in line."""
    carry, scanned = Tree(init, f"{name}: the carry", numbers.float_type(init, xs)), Tree(xs, f"{name}: xs")
    trips, count = length_of(name, scanned, length), len(carry.values)
    outputs: list[Tree] = []

    def step(*args: Tensor) -> Tensors:
        with fillable(own := unaliased(args[:count])):
            result = f(carry.rebuilt(own), scanned.rebuilt(args[count:]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
            raise ShardingError(f"{name}: the body must return a pair (carry, y); got {found}. y may be None.")
        y = Tree(result[1], f"{name}: y", carry.floats)
        if not outputs or is_tracing():
            outputs[:] = [y]
        return *_next_carry(carry, args[:count], result[0]), *outputs[0].matched(y, _SAME_YS)

    if not trips:
        with effects.muted():
            results = step(*carry.values, *(x.new_zeros(x.shape[1:]) for x in scanned.values))
        results = *unaliased(carry.values), *(y.new_empty(0, *y.shape) for y in results[count:])
    elif is_tracing() and unroll == 1:
        results = traced_loop(name, step, roots, carry.values, scanned.values, trips, reverse)
    elif is_tracing() and 0 < unroll < trips:
        results = _unrolled(name, step, roots, carry.values, scanned.values, trips, reverse, unroll)
    else:
        results = _op_by_op(step, count, trips, reverse, *carry.values, *scanned.values)
        results = *unaliased(results[:count]), *results[count:]
    return carry.rebuilt(results[:count]), outputs[0].rebuilt(results[count:])


def run_while_loop(name: str, test: Any, body: Any, roots: tuple[Any, ...], init: Any) -> Any:
    carry = Tree(init, f"{name}: the carry", numbers.float_type(init))

    def flags(values: Tensors) -> tuple[Tensor, Tensor]:
        active = checked_predicate(name, test(carry.rebuilt(values)))
        return masking.anywhere(active), active

    def advance(*old: Tensor) -> Tensors:
        with fillable(own := unaliased(old)):
            new = body(carry.rebuilt(own))
        return _next_carry(carry, old, new)

    def step(goes_on: Tensor, active: Tensor, *old: Tensor) -> Tensors:
        if masking.differs(active):
            everywhere = masking.run_masked(name, active, idling.guarded(advance), roots, old)
            new: Tensors = [torch.where(active, *pair) for pair in zip(everywhere, old)]
        else:
            new = advance(*old)
        return *flags(new), *new

    state = numbers.FirstTrip().run(lambda *first: (*flags(first), *first), carry.values)
    if is_tracing():
        return carry.rebuilt(traced_loop(name, step, roots, state, (), None, False)[2:])
    if state[0]:
        state = numbers.FirstTrip().run(step, state)
    while state[0]:
        state = step(*state)
    return carry.rebuilt(unaliased(state[2:]))
