"""`switch` and `map`, which are made of `cond` and `scan`."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.transforms.control.carries import Tree
from shardfn._dtensor_core.transforms.control.running import check_callable, length_of, run_scan
from shardfn.control.loops import all_operands, cond
from shardfn.control.slices import checked_index
from shardfn.errors import ShardingError


def _choose(branches: tuple[Callable[..., Any], ...], first: int, index: int | Tensor, *operands: Any) -> Any:
    """Bisect the `branches`, which are numbered from `first`. An index beyond either end finds the branch there."""
    if len(branches) == 1:
        return branches[0](*operands)
    half = len(branches) // 2
    lower = functools.partial(_choose, branches[:half], first)
    upper = functools.partial(_choose, branches[half:], first + half)
    return cond(index < first + half, lower, upper, index, *operands)


@torch.compiler.disable
def switch(index: int | Tensor, branches: Iterable[Callable[..., Any]], *operands: Any, operand: Any = ...) -> Any:
    """`branches[index](*operands)`, with `index` clamped to the branches that there are. See `cond` for the rest."""
    functions = tuple(branches) if isinstance(branches, Iterable) else ()
    if not functions:
        raise ShardingError(f"switch: branches must be a list of at least one function; got {branches!r}.")
    check_callable("switch", **{f"branches[{at}]": branch for at, branch in enumerate(functions)})
    index, operands = checked_index("switch: the index", index), all_operands("switch", operands, operand)
    try:
        if len(functions) == 1:  # as from any branch, the results are new tensors
            return cond(True, functions[0], functions[0], *operands)
        return _choose(functions, 0, index, *operands)
    except ShardingError as error:
        error.add_note("switch runs as nested conds, whose true_fn stands for the earlier branches.")
        raise


def _on_each_row(f: Callable[[Any], Any], batch: Any) -> Any:
    """`vmap(f)(batch)`, for any tree."""
    rows, results = Tree(batch, "map: xs"), list[Tree]()

    def flat(*row: Tensor) -> list[Tensor]:
        results.append(Tree(f(rows.rebuilt(row)), "map: the result"))
        return results[0].values

    values = torch.vmap(flat, randomness="different")(*rows.values)
    return results[0].rebuilt(values)


@torch.compiler.disable
def map(f: Callable[[Any], Any], xs: Any, *, batch_size: int | None = None) -> Any:
    """The stacked results of `f` on each row of the tree `xs`, computed in a loop.

    With `batch_size`, each trip takes that many rows under `vmap`, and the last may take fewer. 0 stands for all rows.
    """
    check_callable("map", f=f)
    if batch_size is None:
        return run_scan("map", lambda _, x: (None, f(x)), (f,), None, xs, None, False)[1]
    if not hasattr(batch_size, "__index__") or batch_size < 0:
        raise ShardingError(f"map: batch_size must be a whole number, 0 or more; got {batch_size!r}.")
    rows, size = Tree(xs, "map: xs"), operator.index(batch_size)
    length = length_of("map", rows, None)
    if not length:
        return map(f, xs)
    if not 0 < size < length:
        return trees.map_only(Tensor, Tensor.clone, _on_each_row(f, xs))  # `f` may hand back its argument
    looped = length - length % size
    batches = rows.rebuilt([x[:looped].unflatten(0, (-1, size)) for x in rows.values])
    ys = Tree(run_scan("map", lambda _, x: (None, _on_each_row(f, x)), (f,), None, batches, None, False)[1], "map: y")
    values = [y.flatten(0, 1) for y in ys.values]
    if looped < length:
        last = Tree(_on_each_row(f, rows.rebuilt([x[looped:] for x in rows.values])), "map: y")
        values = [torch.cat(pair) for pair in zip(values, last.values)]
    return ys.rebuilt(values)
