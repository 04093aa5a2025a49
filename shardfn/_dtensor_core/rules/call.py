"""A call of an op, with holes for its tensors."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from torch import Tensor

from shardfn._dtensor_core.layout.aval import Aval
from shardfn._dtensor_core.rules.factors import Factors


@attrs.frozen
class Hole:
    """Where operand or result number `index` goes."""

    index: int


@attrs.frozen
class ScalarHole(Hole):
    """Where the Python number in a 0-d operand goes."""


def mapped(fn: Callable[[Any], Any], value: Any, kind: type | tuple[type, ...]) -> Any:
    """`value` with `fn` applied to each instance of `kind` in its lists, tuples and dicts."""
    if isinstance(value, kind):
        return fn(value)
    if type(value) is dict:
        return {name: mapped(fn, item, kind) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([mapped(fn, item, kind) for item in value])
    return value


def extracted(value: Any, kind: type | tuple[type, ...] = Tensor) -> tuple[Any, list[Any]]:
    """`value` with holes for its instances of `kind`, and those instances."""
    found: list[Any] = []

    def hole(item: Any) -> Hole:
        found.append(item)
        return Hole(len(found) - 1)

    return mapped(hole, value, kind), found


def filled(template: Any, items: Sequence[Any]) -> Any:
    """`template` with each hole's item in its place. Programs call this as they run, so it does without `mapped`."""
    kind = type(template)
    if kind is Hole:
        return items[template.index]
    if kind is ScalarHole:
        return items[template.index].item()
    if kind is list or kind is tuple:
        return kind([filled(part, items) for part in template])
    return {name: filled(part, items) for name, part in template.items()} if kind is dict else template


def exact(value: Any) -> Any:
    """A key that tells apart what Python finds equal: 1, 1.0 and True, or 0.0 and -0.0."""
    kind = type(value)
    if kind in (list, tuple):
        return (kind, *map(exact, value))
    if kind is dict:
        return (kind, *((name, exact(item)) for name, item in value.items()))
    return (kind, repr(value)) if kind in (bool, float, complex) else value


class Effects(enum.IntEnum):
    """What a call may do besides computing its results from its operands. Only `NONE` is false."""

    NONE = 0
    """It may be repeated, merged with an equal call, moved out of a loop, or dropped."""
    UNREPEATABLE = 1
    """Two runs may give different results. It may only be dropped."""
    OBSERVABLE = 2
    """A check, a callback, or an op that may keep state. It runs just as often as the user's code calls it."""


@attrs.frozen(eq=False)
class Call:
    """An op with its constant arguments and the avals of its tensors. Equal calls are mostly the same object."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: tuple[Aval, ...]
    writes: tuple[int, ...]
    """The operands written. Their new values are the first results."""
    returned: Any
    """What the op returns, with holes for the other results."""
    results: tuple[Aval | None, ...]
    factors: Factors
    has_rule: bool
    """If not, `factors` keeps everything whole."""
    effects: Effects
