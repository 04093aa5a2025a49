"""Walking a tree, with the path to each leaf."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.host.dispatcher import pytree
from shardfn._dtensor_core.host.trees import Branch, IsLeaf, Structure
from shardfn.errors import ShardingError
from shardfn.tree.flattening import sorted_branch, structure

IsLeafAt = Callable[..., bool] | None
"""It gets a node, or with `is_leaf_takes_path` its path and then the node."""


def _entries(node: Any, level: Branch) -> list[Any]:
    """How a path names each child of a node."""
    if isinstance(node, Mapping | None):
        return [pytree.MappingKey(key) for key in level.keys]
    if pytree.tree_is_leaf(node):
        return [pytree.GetAttrKey(name) for name in level.keys]
    if type(node) not in (list, tuple):
        with contextlib.suppress(ValueError):  # a class may be registered without keys
            return [path[0] for path, _ in pytree.tree_flatten_with_path(node, lambda child: child is not node)[0]]
    return [pytree.SequenceKey(at) for at in range(len(level.keys))]


def _described(node: Any) -> str:
    level = sorted_branch(node)
    statics = trees.static_fields(node) if trees.is_record(node) else {}
    keys = f" with the keys {list(level.keys)}" if level else ""
    return f"a {type(node).__name__}{keys}" + (f" and the static fields {statics}" if statics else "")


def _bare(entry: Any) -> Any:
    return next((getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field)), entry)


def keystr(path: trees.Path, *, simple: bool = False, separator: str = "") -> str:
    """A path as the code that follows it, such as `['layers'][0].weight`, or with `simple` as its bare keys."""
    return separator.join(str(_bare(entry) if simple else entry) for entry in path)


def _branch_at(path: trees.Path, node: Any, is_leaf: IsLeafAt, takes_path: bool) -> Branch | None:
    stops = is_leaf and (is_leaf(path, node) if takes_path else is_leaf(node))
    return None if stops else sorted_branch(node)


def leaves_with_path(
    tree: Any, is_leaf: IsLeafAt = None, is_leaf_takes_path: bool = False
) -> list[tuple[trees.Path, Any]]:
    def under(path: trees.Path, node: Any) -> list[tuple[trees.Path, Any]]:
        level = _branch_at(path, node, is_leaf, is_leaf_takes_path)
        if level is None:
            return [(path, node)]
        children = zip(_entries(node, level), level.children)
        return [pair for entry, child in children for pair in under((*path, entry), child)]

    return under((), tree)


def flatten_with_path(
    tree: Any, is_leaf: IsLeafAt = None, is_leaf_takes_path: bool = False
) -> tuple[list[tuple[trees.Path, Any]], Structure]:
    pairs = leaves_with_path(tree, is_leaf, is_leaf_takes_path)
    if is_leaf_takes_path:
        return pairs, structure(map_with_path(lambda *_: 0, tree, is_leaf=is_leaf, is_leaf_takes_path=True))
    return pairs, structure(tree, is_leaf)


def map_with_path(
    f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeafAt = None, is_leaf_takes_path: bool = False
) -> Any:
    """The tree of `f(path, leaf, *others)`. Each entry of a path has a `.key`, an `.idx` or a field's `.name`."""

    def mapped(path: trees.Path, node: Any, others: list[Any]) -> Any:
        level = _branch_at(path, node, is_leaf, is_leaf_takes_path)
        if level is None:
            return f(path, node, *others)
        alike = []
        for other in others:
            other_level = sorted_branch(other)
            if other_level is None or other_level.kind != level.kind:
                raise ShardingError(
                    f"tree.map: at tree{keystr(path)} the first tree has {_described(node)}, and another "
                    f"has {_described(other)}. Give trees with one structure."
                )
            alike.append(other_level.children)
        children = zip(_entries(node, level), level.children, *alike)
        return level.rebuild([mapped((*path, key), child, more) for key, child, *more in children])

    return mapped((), tree, list(rest))


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """The tree of `f(leaf, *others)`. `tree` is a prefix of each of the `rest`."""
    return map_with_path(lambda _, *leaves: f(*leaves), tree, *rest, is_leaf=is_leaf)
