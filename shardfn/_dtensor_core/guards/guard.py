"""A guard reads the places again, and checks that each holds a value like the one that it held.

Atoms are compared by value, functions by their code and instances by their class, so a fresh but equal object passes.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import chain, compress
from typing import Any, NamedTuple

from shardfn._dtensor_core.guards import access, lines
from shardfn._dtensor_core.guards.access import MISSING
from shardfn._dtensor_core.guards.checks import IGNORED, Check, Checks, Keys, expectation, passes
from shardfn._dtensor_core.guards.events import unwatched
from shardfn._dtensor_core.guards.reads import Reads, Values
from shardfn._dtensor_core.guards.shortcuts import Shortcuts
from shardfn._dtensor_core.host.dict_versions import version_reader

_Getter = Callable[[Sequence[Any]], Sequence[Any]]


def _getter(positions: Sequence[int]) -> _Getter:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _Route(NamedTuple):
    """How a call checks the places, while the objects at the `kept` ones stay there."""

    kept: set[int]
    known: Values
    """The values that are the same in every call that passes."""
    read: lines.Reader
    tied: list[_Getter]
    distinct: _Getter
    kept_ids: frozenset[int]
    """Of the kept objects that must be distinct from the others."""
    versions: list[object]
    """Those with which the dicts have last passed."""


class Guard:
    """`keys` is by the place of a namespace. The `distinct` places must hold different objects."""

    def __init__(
        self, reads: Reads, values: Values, checks: Checks, keys: Mapping[int, Keys], distinct: Collection[int]
    ) -> None:
        self._places, self._keys = reads.places, keys
        self._place_keys = [place.key for place in self._places]
        self._checks = [Check.NOTHING, *map(checks.__getitem__, range(1, len(values)))]
        self._expected = list(map(expectation, self._checks, values))
        self._shortcuts = shortcuts = Shortcuts(self._places, values, self._checks, keys)
        self._ways: dict[int, lines.Way] = {}
        known, emptied = [MISSING] * len(values), set()
        for at, place in enumerate(self._places[1:], 1):
            (holder, how, key), check = place, self._checks[at]
            if how is access.CONSTANT or how is access.CLASS_VARS:
                known[at] = how.get(values[holder], key)
            elif check not in (Check.NOTHING, Check.UNREAD) or how not in access.WHOLES:
                self._ways[at] = way = lines.way_to(at, place, check, values, shortcuts.sources[at])
                if way.stays_empty or at in shortcuts.vouched or at in shortcuts.kept:
                    known[at] = values[at]
                if way.stays_empty and how is access.CONTENTS:
                    emptied.add(holder)  # mostly tables of hooks, whose identity decides nothing
        self._distinct = [at for at in distinct if at not in emptied]
        self._ties = [(at, check) for at, check in checks.items() if isinstance(check, int)]
        self._versioned = _getter(list(shortcuts.versioned))
        self._bare = [at for at in keys if at not in shortcuts.versioned]
        self._bare_dicts = _getter(self._bare)
        self._known = known

    @cached_property
    def _route(self) -> _Route:
        """Many traces serve no second call, and so need none."""
        return self._planned(self._shortcuts.kept, self._known)

    def _planned(self, kept: set[int], known: Values) -> _Route:
        ties = [tie for tie in self._ties if not kept.issuperset(tie)]
        tied = [_getter([tie[side] for tie in ties]) for side in (0, 1)]
        distinct = _getter([at for at in self._distinct if at not in kept])
        kept_ids = frozenset(id(known[at]) for at in self._distinct if at in kept)
        versions: list[object] = [None] * len(self._shortcuts.versioned)
        return _Route(kept, known, self._reader(kept), tied, distinct, kept_ids, versions)

    def _reader(self, kept: set[int]) -> lines.Reader:
        """A holder comes before its places, so it is checked before anything is read from it."""
        unread, source = self._shortcuts.vouched - self._shortcuts.kept, []
        for at, way in self._ways.items():
            if at not in unread:
                doubt = lines.doubt_about(at, self._checks[at], self._expected[at], at in kept)
                source += lines.lines_for(at, way, doubt, at in kept)
        return lines.reader(source)

    def __call__(self, roots: tuple[Any, ...]) -> Values | None:
        """The value of every place, unless one differs."""
        with unwatched():
            route = self._route
            values = route.known.copy()
            values[0] = roots
            try:
                route.read(values, self._places, self._place_keys, self._expected, self._judge)
                is_alike = self._check_dicts(route, values)
            except Exception:  # a value differs, or some holder can't be read in the same way any more
                return None
        if route is not self._route:
            return self(roots)
        return values if is_alike and self._are_related_alike(route, values) else None

    def _passes(self, at: int, value: Any) -> bool:
        return passes(self._checks[at], self._expected[at], value)

    def _judge(self, at: int, value: Any) -> None:
        if not self._passes(at, value):
            raise LookupError

    def _check_dicts(self, route: _Route, values: Values) -> bool:
        """Look into those whose versions have changed, and into the namespaces that had no keys if one has some now."""
        versions = list(map(version_reader(), self._versioned(values)))
        changed = compress(enumerate(self._shortcuts.versioned.items()), map(operator.ne, versions, route.versions))
        for number, (at, entries) in changed if versions != route.versions else ():
            if not self._has_its_keys(at, values) or not all(self._is_there(route, values, each) for each in entries):
                return False
            route.versions[number] = versions[number] if values[at] else None
        are_bare = IGNORED.issuperset(chain.from_iterable(self._bare_dicts(values)))
        return are_bare or all(self._has_its_keys(at, values) for at in self._bare)

    def _has_its_keys(self, at: int, values: Values) -> bool:
        return at not in self._keys or self._keys[at].allow(tuple(values[at]))

    def _is_there(self, route: _Route, values: Values, at: int) -> bool:
        """Whether an entry holds its known value. If a like object has replaced a kept one, it plans a new route."""
        holder, how, key = self._places[at]
        if at not in self._shortcuts.kept:
            return self._passes(at, how.get(values[holder], key))
        if at not in route.kept or (now := how.get(values[holder], key)) is values[at]:
            return True
        if how.copies and len(now) == len(values[at]) and all(map(operator.is_, now, values[at])):
            return True
        if self._passes(at, now):
            roots = self._shortcuts.roots
            released = {each for each in route.kept if roots[each] == roots[at]}
            self._known = [MISSING if each in released else value for each, value in enumerate(route.known)]
            self._route = self._planned(route.kept - released, self._known)
        return False

    def _are_related_alike(self, route: _Route, values: Values) -> bool:
        ids = set(map(id, objects := route.distinct(values)))
        are_tied = all(map(operator.is_, route.tied[0](values), route.tied[1](values)))
        return are_tied and len(ids) == len(objects) and ids.isdisjoint(route.kept_ids)

    def differences(self, roots: tuple[Any, ...]) -> list[int]:
        """The places that fail their check, but for those that lie beneath another such place."""
        values, failed = [roots, *[MISSING] * (len(self._places) - 1)], []
        with unwatched():
            for at, (holder, how, key) in enumerate(self._places[1:], 1):
                if at not in self._ways:
                    values[at] = self._known[at]
                elif values[holder] is not MISSING:
                    failed.append(at)
                    with contextlib.suppress(Exception):
                        if self._passes(at, value := how.get(values[holder], key)):
                            values[failed.pop()] = value
        if failed:
            return failed
        untied = [at for at, first in self._ties if values[at] is not values[first]]
        return untied + [at for at in self._keys if not self._has_its_keys(at, values)]
