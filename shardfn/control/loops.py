"""Loops and branches. Inside `shard` a body is traced and planned once; anywhere else it runs op by op."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host.keywords import jax_keywords
from shardfn._dtensor_core.tensor.surroundings import is_tracing
from shardfn._dtensor_core.transforms.control import masking, numbers
from shardfn._dtensor_core.transforms.control.branch import BranchPair
from shardfn._dtensor_core.transforms.control.carries import Tree
from shardfn._dtensor_core.transforms.control.running import check_callable, checked_predicate, run_scan, run_while_loop
from shardfn.control.slices import checked_index
from shardfn.errors import ShardingError
from shardfn.inspecting.shapes import eval_shape


def _trips_in_a_body(name: str, unroll: Any) -> int:
    """`unroll` as a number of trips, in which 0 stands for all of them."""
    if not isinstance(unroll, int) or unroll < 0:
        raise ShardingError(f"{name}: unroll must be a whole number or a bool; got {unroll!r}.")
    return int(not unroll) if isinstance(unroll, bool) else unroll


@torch.compiler.disable
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first dim of `xs`. Returns the last carry and stacked `y`s.

    All three may be trees. Inside `shard` the planned body holds `unroll` trips, and with `True` or 0 all of them.
    """
    check_callable("scan", f=f)
    return run_scan("scan", f, (f,), init, xs, length, bool(reverse), _trips_in_a_body("scan", unroll))


@torch.compiler.disable
@jax_keywords(cond_fun="cond", body_fun="body", init_val="init")
def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Run `carry = body(carry)` while `cond(carry)` holds. In reverse mode a `shard`ed function runs op by op."""
    check_callable("while_loop", cond=cond, body=body)
    return run_while_loop("while_loop", cond, body, (cond, body), init)


@torch.compiler.disable
@jax_keywords(body_fun="body", init_val="init")
def fori_loop(
    lower: int | Tensor,
    upper: int | Tensor,
    body: Callable[[Tensor, Any], Any],
    init: Any,
    *,
    unroll: int | bool | None = None,
) -> Any:
    """Run `carry = body(i, carry)` for `i`, a 0-d tensor, in `range(lower, upper)`.

    With numbers as bounds it is a `scan`, which takes `unroll`, and with a tensor as one it is a `while_loop`.
    """
    check_callable("fori_loop", body=body)
    unroll = _trips_in_a_body("fori_loop", 1 if unroll is None else unroll)
    for bound in (lower, upper):
        checked_index("fori_loop: a bound", bound)
    if not isinstance(lower, Tensor) and not isinstance(upper, Tensor):
        counter = torch.arange(int(lower), int(max(lower, upper)))
        return run_scan("fori_loop", lambda c, i: (body(i, c), None), (body,), init, counter, None, False, unroll)[0]
    if unroll != 1:
        raise ShardingError("fori_loop: a tensor as a bound leaves the number of trips open, so it can't be unrolled.")

    def test(state: Any) -> Any:
        return state[0] < state[1]

    def step(state: Any) -> Any:
        return state[0] + 1, state[1], body(state[0], state[2])

    return run_while_loop("fori_loop", test, step, (body,), (lower, upper, init))[2]


def all_operands(name: str, operands: tuple[Any, ...], operand: Any) -> tuple[Any, ...]:
    if operand is not ... and operands:
        raise ShardingError(f"{name} got operands both by position and as operand=. Pass them all by position.")
    return operands if operand is ... else (operand,)


@torch.compiler.disable
@jax_keywords(true_fun="true_fn", false_fun="false_fn")
def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any, operand: Any = ...
) -> Any:
    """`true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`. A lone one may be passed as `operand`.

    If `pred` differs between the samples of a `vmap` or the devices of a `shard_map`, both run, and each keeps its own.
    """
    check_callable("cond", true_fn=true_fn, false_fn=false_fn)
    flag, operands = checked_predicate("cond", pred), all_operands("cond", operands, operand)
    if masking.differs(flag):
        return BranchPair(true_fn, false_fn, operands).masked(flag)
    if is_tracing():
        return BranchPair(true_fn, false_fn, operands).traced(flag)
    taken, other = (true_fn, false_fn) if flag else (false_fn, true_fn)
    result = Tree(taken(*operands), "cond: the result", numbers.float_type(operands))
    values = result.values
    if result.rounds_a_number:
        with contextlib.suppress(Exception):  # the branch that is not taken may well fail
            values = Tree(eval_shape(other, *operands), "", result.floats).dtypes_for(result)
    return result.rebuilt(
        [numbers.weak(numbers.exact(x), x.dtype) if numbers.is_weak(x) else x.clone() for x in values]
    )
