"""Trees: torch's pytrees, and also dataclasses, `attrs` classes and every `Mapping`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import attrs
import numpy as np
from torch import Tensor, nn

from shardfn._dtensor_core.host.dispatcher import pytree
from shardfn.errors import ShardingError

IsLeaf = Callable[[Any], bool] | None
Path = tuple[Any, ...]

_COMMON_LEAVES = (Tensor, int, float, str, type(None))


class Branch(NamedTuple):
    """One level of a tree. `kind` is equal for two nodes that are alike but for their children."""

    keys: Sequence[Any]
    children: Sequence[Any]
    kind: object
    rebuild: Callable[[Sequence[Any]], Any]


def is_record(thing: Any) -> bool:
    """An instance of a dataclass or of an `attrs` class, other than a module or a value of ours, such as a spec."""
    kind = type(thing)
    has_fields = dataclasses.is_dataclass(kind) or attrs.has(kind)
    return has_fields and not isinstance(thing, nn.Module) and not kind.__module__.startswith("shardfn.")


def _fields(record: Any) -> dict[str, Any]:
    """The declared fields that are set, then whatever else has been stored on the record."""
    kind: Any = type(record)
    declared: Any = attrs.fields(kind) if attrs.has(kind) else dataclasses.fields(kind)
    found = {}
    for field in declared:
        with contextlib.suppress(AttributeError):
            found[field.name] = object.__getattribute__(record, field.name)
    return found | getattr(record, "__dict__", {})


def static_fields(record: Any) -> dict[str, Any]:
    """The fields that are marked as in `tree.static`. They are part of the structure, and are no leaves."""
    kind: Any = type(record)
    declared: Any = attrs.fields(kind) if attrs.has(kind) else dataclasses.fields(kind)
    marked = {field.name for field in declared if field.metadata.get("static")}
    return {name: value for name, value in _fields(record).items() if name in marked} if marked else {}


@attrs.frozen
class _Statics:
    """A record's static fields. They need not be hashable, and 1, 1.0 and True are told apart."""

    values: dict[str, Any] = attrs.field(hash=False)
    types: tuple[type, ...]


def _record_branch(record: Any, statics: dict[str, Any]) -> Branch:
    kind = type(record)
    fields = {name: value for name, value in _fields(record).items() if name not in statics}
    names, children = list(fields), list(fields.values())
    if not statics:
        return Branch(names, children, (kind, *names), functools.partial(_record_with, kind, names))
    for name, value in statics.items():
        if any(isinstance(leaf, Tensor | np.ndarray) for leaf in leaves(value)):
            raise ShardingError(f"{kind.__name__}.{name} is static, but holds an array. Make it an ordinary field.")
    key = _Statics(statics, tuple(map(type, statics.values()))), kind, *names
    return Branch(names, children, key, lambda new: _record_with(kind, [*statics, *names], [*statics.values(), *new]))


def _record_with(kind: type, names: Sequence[str], values: Sequence[Any]) -> Any:
    """`__init__` is not run: it may convert or check values, and these may be specs."""
    record: Any = object.__new__(kind)
    for name, value in zip(names, values):
        object.__setattr__(record, name, value)
    if attrs.has(kind) and "_attrs_cached_hash" in (*dir(kind), *names):
        object.__setattr__(record, "_attrs_cached_hash", None)
    return record


def _mapping_with(mapping: Mapping[Any, Any], keys: Sequence[Any], values: Sequence[Any]) -> Any:
    """A mapping of the same class, with the same attributes."""
    items = dict(zip(keys, values))
    if isinstance(mapping, MappingProxyType):
        return MappingProxyType(items)
    twin: Any = copy.copy(mapping)
    if isinstance(twin, dict):
        for key, value in items.items():
            dict.__setitem__(twin, key, value)
    elif isinstance(twin, UserDict):
        twin.data = items
    elif stores := [
        name for name, held in getattr(twin, "__dict__", {}).items() if isinstance(held, dict) and list(held) == keys
    ]:
        vars(twin)[stores[0]] = _mapping_with(vars(twin)[stores[0]], keys, values)
    else:
        with contextlib.suppress(TypeError):
            twin = type(mapping)(items)  # type: ignore[call-arg]
    if any(twin.get(key) is not value for key, value in items.items() if isinstance(value, Tensor)):
        raise ShardingError(f"A {type(mapping).__name__} can't be rebuilt with other values. Pass dict(...) of it.")
    return twin


def _registered(tree: Any) -> Branch:
    node = pytree.SUPPORTED_NODES[pytree._get_node_type(tree)]
    children, context = node.flatten_fn(tree)
    keys = list(tree) if isinstance(tree, Mapping) and len(tree) == len(children) else range(len(children))
    kind = type(tree), _Compared(context)
    return Branch(keys, children, kind, lambda values: node.unflatten_fn(list(values), context))


@attrs.frozen
class _Compared:
    """torch compares a node's context, which need not be hashable."""

    context: Any = attrs.field(hash=False)


def _dict_with(keys: Sequence[Any], values: Sequence[Any]) -> dict[Any, Any]:
    return dict(zip(keys, values))


def branch(tree: Any, statics: Callable[[Any], dict[str, Any]] = static_fields) -> Branch | None:
    """`None` for a leaf."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return Branch(range(len(tree)), tree, (kind, len(tree)), kind)
    if kind is dict:
        keys = tuple(tree)
        return Branch(keys, list(tree.values()), (dict, keys), functools.partial(_dict_with, keys))
    if isinstance(tree, _COMMON_LEAVES):
        return None
    if not pytree.tree_is_leaf(tree):
        return _registered(tree)
    if isinstance(tree, Mapping):
        names = list(tree)
        return Branch(names, [tree[n] for n in names], (kind, *names), functools.partial(_mapping_with, tree, names))
    return _record_branch(tree, statics(tree)) if is_record(tree) else None


def _static_functions(record: Any) -> dict[str, Any]:
    return {name: value for name, value in static_fields(record).items() if inspect.isroutine(value)}


def stored_branch(tree: Any) -> Branch | None:
    """As a checkpoint sees it: a static field is a child like any other, unless it is a function, which is no data."""
    return branch(tree, _static_functions)


Brancher = Callable[[Any], Branch | None]


class Structure:
    """A tree without its leaves. A cache should hold its `key`, which keeps none of the tree's objects alive."""

    def __init__(self, nodes: list[tuple[int, Callable[[Sequence[Any]], Any]] | None], key: Hashable) -> None:
        self._nodes, self.key = nodes, key

    @property
    def num_leaves(self) -> int:
        return self._nodes.count(None)

    @property
    def has_statics(self) -> bool:
        kinds: Any = self.key
        return any(type(kind) is tuple and type(kind[0]) is _Statics for kind in kinds)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        given = list(leaves)
        if len(given) != self.num_leaves:
            raise ShardingError(f"unflatten: the tree has {self.num_leaves} leaves, but {len(given)} were given.")
        rest, built = iter(given), list[Any]()
        for node in self._nodes:  # children come before their parent
            if node is None:
                built.append(next(rest))
            else:
                first = len(built) - node[0]
                built[first:] = [node[1](built[first:])]
        return built[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return f"Structure(with {self.num_leaves} leaves)"


class _Flattener:
    def __init__(self, is_leaf: IsLeaf, branch: Brancher) -> None:
        self.is_leaf, self.branch = is_leaf, branch
        self.leaves: list[Any] = []
        self.nodes: list[Any] = []
        self.kinds: list[object] = []
        self.above: set[int] = set()

    def visit(self, tree: Any) -> None:
        stops = isinstance(tree, Tensor) or id(tree) in self.above or (self.is_leaf and self.is_leaf(tree))
        level = None if stops else self.branch(tree)
        if level is None:
            self.leaves.append(tree)
            self.nodes.append(None)
            self.kinds.append(None)
            return
        self.above.add(id(tree))
        for child in level.children:
            self.visit(child)
        self.above.remove(id(tree))
        self.nodes.append((len(level.children), level.rebuild))
        self.kinds.append(level.kind)


def flatten(tree: Any, is_leaf: IsLeaf = None, branch: Brancher = branch) -> tuple[list[Any], Structure]:
    """A node that holds itself is a leaf the second time."""
    flattener = _Flattener(is_leaf, branch)
    flattener.visit(tree)
    return flattener.leaves, Structure(flattener.nodes, tuple(flattener.kinds))


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def tree_map(fn: Callable[[Any], Any], tree: Any) -> Any:
    found, structure = flatten(tree)
    return structure.unflatten(map(fn, found))


def map_only(kind: type, fn: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: fn(leaf) if isinstance(leaf, kind) else leaf, tree)


def _walk(
    tree: Any, path: Path, above: tuple[int, ...], branch: Brancher = branch
) -> Iterator[tuple[Path, Any, Branch | None]]:
    level = None if id(tree) in above else branch(tree)
    yield path, tree, level
    if level:
        for key, child in zip(level.keys, level.children):
            yield from _walk(child, (*path, key), (*above, id(tree)), branch)


def with_paths(tree: Any) -> list[tuple[Path, Any]]:
    """Each leaf with the keys that lead to it."""
    return [(path, node) for path, node, level in _walk(tree, (), ()) if level is None]


def inner_nodes(tree: Any, branch: Brancher = branch) -> list[Any]:
    return [node for _, node, level in _walk(tree, (), (), branch) if level is not None]


def statics_in(tree: Any) -> dict[str, Any]:
    """The values of all the static fields in a tree, by the text of their paths."""
    records = ((path, node) for path, node, level in _walk(tree, (), ()) if level and is_record(node))
    return {path_text((*path, name)): value for path, node in records for name, value in static_fields(node).items()}


def path_text(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)
