"""The leaves of a tree, in JAX's order."""

import builtins
import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.host.trees import Branch, IsLeaf, Structure
from shardfn.errors import ShardingError


def sorted_branch(tree: Any) -> Branch | None:
    if tree is None:
        return Branch((), (), type(None), lambda _: None)
    if type(tree) in (dict, defaultdict):
        with contextlib.suppress(TypeError):  # keys that can't be sorted keep their order
            items = {key: tree[key] for key in sorted(tree)}
            tree = items if type(tree) is dict else defaultdict(tree.default_factory, items)
    return trees.branch(tree)


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves, and what `unflatten` needs to put them back."""
    return trees.flatten(tree, is_leaf, sorted_branch)


def unflatten(treedef: Structure, leaves: Iterable[Any]) -> Any:
    return treedef.unflatten(leaves)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> Structure:
    return flatten(tree, is_leaf)[1]


def reduce(function: Callable[[Any, Any], Any], tree: Any, initializer: Any = ..., is_leaf: IsLeaf = None) -> Any:
    """Fold the leaves from the left, from the `initializer` if there is one."""
    values = [*([] if initializer is ... else [initializer]), *leaves(tree, is_leaf)]
    if not values:
        raise ShardingError("tree.reduce: the tree has no leaves. Give an initializer.")
    return functools.reduce(function, values)


def all(tree: Any, *, is_leaf: IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return builtins.all(leaves(tree, is_leaf))


def static(**options: Any) -> Any:
    """A `dataclasses.field` that is no leaf: loops, transforms and `map` hand its value on as it is."""
    options["metadata"] = {**(options.get("metadata") or {}), "static": True}
    return dataclasses.field(**options)
