"""Reading and testing many places at once.

A model has thousands of places, and a line of Python for each would cost as much as a small model's step. So like
places form a column, which `map` takes through a built-in function with no Python code in between.
"""

import operator
import types
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from shardfn._dtensor_core.guards import access
from shardfn._dtensor_core.guards.access import MISSING
from shardfn._dtensor_core.guards.checks import Check
from shardfn._dtensor_core.guards.reads import Place

Column = Callable[[Sequence[Any], Sequence[Any]], Iterable[Any]]
"""From objects and an operand for each, such as holders and their keys, to a result for each."""

_PARTS_OF_CODE = (types.FunctionType, types.MethodType, types.CellType, property, classmethod, staticmethod)
_closure, _code, _globals = map(operator.attrgetter, ("__closure__", "__code__", "__globals__"))


@cache
def _each(function: Callable[[Any, Any], Any]) -> Column:
    return partial(map, function)


def _entries(dicts: Sequence[Any], keys: Sequence[Any]) -> Iterable[Any]:
    return map(dict.get, dicts, keys, repeat(MISSING))


def _cells(functions: Sequence[Any], positions: Sequence[int]) -> Iterable[Any]:
    return map(operator.getitem, map(_closure, functions), positions)


def _dict_contents(dicts: Sequence[Any], _: object) -> Iterable[Any]:
    return map(tuple, map(chain, dicts, map(dict.values, dicts)))


def _items(containers: Sequence[Any], _: object) -> Iterable[Any]:
    return map(tuple, containers)


def _are_filled(containers: Sequence[Any], _: object) -> Iterable[Any]:
    return containers


class Way(NamedTuple):
    """The column that reads a place from its holder, and its operand."""

    column: Column
    operand: Any
    stays_empty: bool = False
    """Whether the place must hold nothing, as most must. The column then only tells whether it holds something."""


def way_to(place: Place, check: Check | int, value: Any, holder: Any) -> Way:
    """It gives what the place's `get` would, once the holder has passed its own check."""
    (_, how, key), kind = place, type(holder)
    if access.is_entry(how):
        is_absent = value is MISSING and check is Check.EQUAL
        return Way(_each(dict.__contains__) if is_absent else _entries, key, is_absent)
    if how is access.CONTENTS and not value and kind in access.BASES:
        return Way(_are_filled, None, stays_empty=True)
    if how.get is access.contents and kind in access.CONTAINERS:
        return Way(_dict_contents if kind is dict else _items, None)
    if how is access.MRO:
        return Way(_each(type.__getattribute__), "__mro__")
    if how is access.CELL:
        return Way(_cells, holder.__code__.co_freevars.index(key))
    if how is access.VARS and kind.__getattribute__ is object.__getattribute__:
        return Way(_each(getattr), key)
    # An empty cell raises, and so fails the guard. That is right only where it must hold something.
    if kind in _PARTS_OF_CODE and value is not MISSING and check is not Check.NOTHING and check is not Check.UNREAD:
        return Way(_each(getattr), key)
    return Way(_each(how.get), key)


def _other_class(values: Sequence[Any], classes: Sequence[type]) -> Iterable[bool]:
    return map(operator.is_not, map(type, values), classes)


def _other_length(values: Sequence[Any], lengths: Sequence[int]) -> Iterable[bool]:
    return map(operator.ne, map(len, values), lengths)


def _other_code(functions: Sequence[Any], codes: Sequence[types.CodeType]) -> Iterable[bool]:
    return map(operator.is_not, map(_code, functions), codes)


def _other_globals(functions: Sequence[Any], ids: Sequence[int]) -> Iterable[bool]:
    return map(operator.ne, map(id, map(_globals, functions)), ids)


def tests(check: Check | int, expected: Any, is_kept: bool) -> list[tuple[Column, Any]]:
    """Columns with their operands. A value for which all give false passes the check, and another may still pass it.

    Of the trace's own object, which `is_kept`, only the class and the code can change.
    """
    if check is Check.CLASS or check is Check.TENSOR:
        return [] if is_kept and access.is_compiled(expected) else [(_other_class, expected)]
    if check is Check.CODE:
        code, scope = (_other_code, expected[0]), (_other_globals, expected[1])
        return [code] if is_kept else [(_other_class, types.FunctionType), code, scope]
    if is_kept or check not in (Check.EQUAL, Check.IDENTICAL, Check.ATOMS, Check.LENGTH):
        return []
    return [(_other_length if check is Check.LENGTH else _each(operator.is_not), expected)]
