"""The lines of Python that read and test a guard's places.

A model has thousands of places, and a loop over them would cost as much as a small model's step. So they become one
straight-line function. Its text holds only the places' numbers, so traces of one model for other shapes share it.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardfn._dtensor_core.guards import access
from shardfn._dtensor_core.guards.access import MISSING
from shardfn._dtensor_core.guards.checks import Check
from shardfn._dtensor_core.guards.reads import Place, Values

Reader = Callable[[Values, Sequence[Place], Sequence[Any], Sequence[Any], Callable[[int, Any], None]], None]
"""It takes the values to fill in, each place, its key and its expectation, and what judges a doubtful value."""

_PARTS_OF_CODE = (types.FunctionType, types.MethodType, types.CellType, property, classmethod, staticmethod)
_SCOPE = {
    "MISSING": MISSING,
    "Function": types.FunctionType,
    "entry": dict.get,
    "has": dict.__contains__,
    "of_class": type.__getattribute__,
}


class Way(NamedTuple):
    """The expression that reads a place."""

    expression: str
    stays_empty: bool = False
    """Whether the place must hold nothing, as most must. The expression then only tells whether it holds something."""


def way_to(at: int, place: Place, check: Check | int, values: Values, source: int) -> Way:
    """It gives what the place's `get` would, once the holder has passed its own check.

    `source` is the place to read from: the holder, or the dict of that class.
    """
    how, value, holder, held = place.access, values[at], values[place.holder], f"values[{source}]"
    kind = type(holder)
    if access.is_entry(how):
        if value is MISSING and check is Check.EQUAL:
            return Way(f"has({held}, keys[{at}])", stays_empty=True)
        return Way(f"entry({held}, keys[{at}], MISSING)")
    if how is access.CONTENTS and not value and kind in access.BASES:
        return Way(held, stays_empty=True)
    if how.get is access.contents and kind in access.CONTAINERS:
        return Way(f"(*{held}, *{held}.values())" if kind is dict else f"tuple({held})")
    if how is access.INDEX:
        return Way(f"{held}[{place.key:d}]")
    if how is access.MRO:
        return Way(f"of_class({held}, '__mro__')")
    if how is access.CELL:
        return Way(f"{held}.__closure__[{holder.__code__.co_freevars.index(place.key)}]")
    if how is access.VARS and kind.__getattribute__ is object.__getattribute__:
        return Way(f"{held}.__dict__")
    # An empty cell raises, and so fails the guard. That is right only where it must hold something.
    is_part = kind in _PARTS_OF_CODE and how in (access.PART, access.CELL_VALUE)
    if is_part and value is not MISSING and check is not Check.NOTHING and check is not Check.UNREAD:
        return Way(f"{held}.{place.key}")
    return Way(f"places[{at}].access.get({held}, keys[{at}])")


def doubt_about(at: int, check: Check | int, expected: Any, is_kept: bool) -> str | None:
    """A quick test of `value`. One for which it is false passes the check, and another may still pass it.

    Of the trace's own object, which `is_kept`, only the class and the code can change.
    """
    if check is Check.CLASS or check is Check.TENSOR:
        return None if is_kept and access.is_compiled(expected) else f"type(value) is not expected[{at}]"
    if check is Check.CODE:
        code = f"value.__code__ is not expected[{at}][0]"
        return (
            code if is_kept else f"type(value) is not Function or {code} or id(value.__globals__) != expected[{at}][1]"
        )
    if is_kept or check not in (Check.EQUAL, Check.IDENTICAL, Check.ATOMS, Check.LENGTH):
        return None
    return f"len(value) != expected[{at}]" if check is Check.LENGTH else f"value is not expected[{at}]"


def lines_for(at: int, way: Way, doubt: str | None, is_kept: bool) -> list[str]:
    if way.stays_empty:
        return [] if is_kept else [f"if {way.expression}: raise LookupError"]
    read = f"values[{at}]" if is_kept else f"values[{at}] = {way.expression}"
    if doubt:
        return [f"value = {read}", f"if {doubt}: judge({at}, value)"]
    return [] if is_kept else [read]


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> Reader:
    scope = dict(_SCOPE)
    exec(compile(source, "<shardfn guard>", "exec"), scope)
    return scope.pop("read")


def reader(lines: Sequence[str]) -> Reader:
    return _compiled("\n ".join(("def read(values, places, keys, expected, judge):", "pass", *lines)))
