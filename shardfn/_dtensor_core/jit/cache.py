"""The traces that a `shard`ed function keeps, and what it says when it keeps making new ones."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import attrs

from shardfn._dtensor_core.capture.boundary import Roots
from shardfn._dtensor_core.guards.reads import Values
from shardfn._dtensor_core.host import caches
from shardfn._dtensor_core.host.origin import warn
from shardfn._dtensor_core.jit.entry import Entry, Options

T = TypeVar("T")

_MAX_SIGNATURES = 64
"""Signatures kept for each function; the oldest goes first."""
_MAX_STATES = 8  # states of what it reads that are kept for each signature
_TRACES_BEFORE_WARNING = 8
_WASTED_TRACES = 8
"""After so many traces in a row that change what they read, and so serve one call each, tracing is given up."""
_WASTED_FOR_ONE_REASON = 3


class Match(NamedTuple):
    entry: Entry
    values: Values


@attrs.define(eq=False)
class Signature:
    """The traces for one signature, the last used first."""

    entries: list[Entry] = attrs.Factory(list)
    wasted: list[str] = attrs.Factory(list)
    """For each of the latest traces that served only one call, why it did not serve the next."""
    last: Entry | None = None
    given_up: str = ""
    """Why the function runs op by op, without another look."""

    def match(self, roots: Roots) -> Match | None:
        entries = self.entries
        for entry in entries:
            if (values := entry.match(roots)) is not None:
                entry.has_served_again = True
                if entry is not entries[0]:
                    self.entries = [entry, *(other for other in entries if other is not entry)]
                return Match(entry, values)
        return None

    def why_traced(self, roots: Roots) -> str:
        """Why the last trace doesn't serve this call. It counts in `wasted` if the function itself is the cause."""
        last = self.last
        if last is None:
            return ""
        changed, is_own = ("", True) if last.single_use else last.difference(roots)
        reason = last.single_use or (f"each call changes {changed}" if is_own else f"{changed} changed")
        is_wasted = (is_own or last.capture is None) and not last.has_served_again
        self.wasted = [*self.wasted[-_WASTED_TRACES:], reason] if is_wasted else []
        return reason

    @property
    def is_hopeless(self) -> bool:
        """Whether the consecutive traces that were never reused have reached the limit."""
        wasted = self.wasted
        return len(wasted) >= _WASTED_TRACES or any(wasted.count(reason) >= _WASTED_FOR_ONE_REASON for reason in wasted)

    def add(self, entry: Entry) -> None:
        self.last = entry
        if not entry.single_use:
            self.entries = [entry, *self.entries[: _MAX_STATES - 1]]


def remember(cache: dict[Any, T], key: Hashable, value: T) -> T:
    """The oldest entry makes way."""
    cache[key] = value
    if len(cache) > _MAX_SIGNATURES:
        del cache[next(iter(cache))]
    return value


class TraceCache:
    """Arguments that differ may arrive alike: a plain tensor, a meta one, and one that is already under its spec."""

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        self._fn, self._options = fn, options
        self.by_arguments: dict[Hashable, Signature] = {}
        self._by_arrivals: dict[Hashable, Signature] = {}
        self.has_made_state = False
        """That is done once. A trace that makes an optimiser's state ahead can't serve a later call that lacks it."""
        self._traces = 0
        self._last_traced: dict[str, Hashable] = {}
        self._said: set[str] = set()
        _live.add(self)

    def clear(self) -> None:
        self.by_arguments.clear()
        self._by_arrivals.clear()

    def signature(self, arguments: Hashable, arrivals: Hashable) -> Signature:
        found = remember(self._by_arrivals, arrivals, self._by_arrivals.pop(arrivals, Signature()))
        return remember(self.by_arguments, arguments, found)

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)

    def note_trace(self, facts: dict[str, Hashable], reason: str) -> None:
        """`facts` describe each argument. There is a `reason` if the signature is known."""
        before, self._last_traced = self._last_traced, facts
        self._traces += 1
        if self._traces != _TRACES_BEFORE_WARNING or self._options.derived:
            return
        arguments = (path.rpartition(": ")[2] for path in facts | before if before.get(path) != facts.get(path))
        what = next(arguments, "a mode or the structure of its arguments")
        with contextlib.suppress(TypeError, ValueError):  # not every callable has a signature
            names = inspect.signature(self._fn).parameters
            what += "".join(f" ({name})" for at, name in enumerate(names) if what.startswith(f"args[{at}]"))
        warn(
            f"{self._options.name} has been traced {self._traces} times, last because {reason or f'{what} changed'}. "
            "Pass a number that changes as a tensor, and pad inputs to a few fixed shapes, as "
            "shard_batches(loader, sharding, pad=..., multiple_of=64) does."
        )


_live: weakref.WeakSet[TraceCache] = weakref.WeakSet()


@caches.on_clear
def _forget_traces() -> None:
    for cache in _live:
        cache.clear()
