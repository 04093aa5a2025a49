"""Watching a function run, and noting each place that it uses, with the value that the place had before.

An instance's attributes are noted one by one, as they are used. Globals, cells and imports are noted when code that
names them starts to run. An older object that the function gets hold of by no known path is guarded on that object.
"""

import concurrent.futures
import contextlib
import gc
import importlib.util
import inspect
import operator
import os
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardfn._dtensor_core.guards import access, events
from shardfn._dtensor_core.guards.access import MISSING
from shardfn._dtensor_core.guards.bytecode import ANY_USE, CodeUses, Use, uses_of
from shardfn._dtensor_core.guards.checks import IGNORED, Check
from shardfn._dtensor_core.guards.guard import Guard
from shardfn._dtensor_core.guards.namespaces import Namespace
from shardfn._dtensor_core.guards.objects import Client, ObjectTable
from shardfn._dtensor_core.guards.owners import Owner, is_called_by_user, is_installed, owner_of_class, owner_of_frame
from shardfn._dtensor_core.guards.reach import NewObjects, objects_within
from shardfn._dtensor_core.guards.reads import Change, Place, is_atom, is_same
from shardfn._dtensor_core.host import dispatcher

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
_DATES = ("localtime", "gmtime", "ctime", "asctime", "strftime", "now", "utcnow", "today")
_UNREPEATABLE = {*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS), *_DATES, "urandom", "getrandom"}
_SEEDS = {"manual_seed", "seed", "set_state"}
_OF_THE_THREAD = {"get_ident", "get_native_id", "getpid"}
_REFLECTION = {"getattr", "hasattr", "setattr", "vars", "dir", "__dict__", "attrgetter", "__getattribute__"}
"""Code that mentions one of these may use an attribute by a name that it has computed."""
_REFLECTING_CALLS = {"getattr", "vars", "__reduce_ex__", "format", "format_map", "repr", "dump", "dumps"}
_HEARD = {*_UNREPEATABLE, *_SEEDS, *_OF_THE_THREAD, *_REFLECTING_CALLS, "put", "put_nowait", "__import__"}
_DEFAULTS = {"__defaults__", "__kwdefaults__"}
_INSIDES = {*_DEFAULTS, "__closure__", "__globals__"}
_READ_ALL_ATTRIBUTES = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
_BETWEEN_THREADS = {
    id(method.__code__)
    for method in (
        *(threading.Thread.start, threading.Thread.join, threading.Barrier.wait, threading.Condition.wait),
        *(threading.Event.set, threading.Event.wait, queue.Queue.put, queue.Queue.get),
        *(concurrent.futures.ThreadPoolExecutor.submit, concurrent.futures.ProcessPoolExecutor.submit),
    )
}


def _seeds_from_entropy(generator: Any, frame: FrameType) -> bool:
    """Whether this call of a built-in `seed` asks the system for one, as `random.Random()` does."""
    if frame.f_code is random.Random.seed.__code__:
        return frame.f_locals["a"] is None and is_called_by_user(frame)
    return isinstance(generator, torch.Generator)


def _users_modes() -> tuple[Any, ...]:
    return tuple(mode for mode in dispatcher.function_mode_stack() if owner_of_class(type(mode)) is Owner.USER)


class Watcher(ObjectTable):
    """A context. `values` is what the places held before the function used them."""

    def __init__(self, roots: tuple[Any, ...], client: Client, root_names: Sequence[str] = ()) -> None:
        super().__init__(roots, client, root_names)
        self.unrepeatable = ""
        """What the function has called that no guard can cover, if anything."""
        self.unsettled = ""
        """What has changed during the run, and not as its effect, so that this run tells nothing of the next."""
        self.refuse: Callable[[str], None] | None = None
        """Is told, before it happens, of something that can't be undone."""
        self.builtins = set(_HEARD)
        self.library_codes: set[int] = set()
        self.used: set[tuple[int, str, bool]] = set()
        self._accounted_for: set[int] = set()
        """The `id`s of the code of the functions that came by a known path, or that the code which ran can make."""
        self._new = NewObjects()
        self.new_ids = self._new.ids
        self._exit = contextlib.ExitStack()

    def __enter__(self) -> "Watcher":
        with contextlib.ExitStack() as stack:
            stack.callback(self._unhook)
            with events.unwatched():
                stack.enter_context(self._new)
                for index in range(len(self.values[0])):
                    self.reads.root_places.append(self.note(0, access.INDEX, index))
                self._meet_process_state()
            stack.enter_context(events.listening(self))
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    def _unhook(self) -> None:
        for cls in self._hooked:
            events.unhook_class(cls)
        for module in self._hooked_modules:
            events.unhook_module(module)

    def _meet_process_state(self) -> None:
        """The global generators matter only if the function draws from them."""
        self._constant(os.environ)
        if _users_modes():
            self.note(0, access.CALL, _users_modes)
        for generator in (random.random.__self__, np.random.random.__self__):  # type: ignore[attr-defined]
            holder = self._add(0, access.CONSTANT, generator, generator)
            self._checks[self._add(holder, access.STATE, None, access.STATE.get(generator, None))] = Check.UNREAD

    def on_code(self, frame: FrameType) -> None:
        code, owner = frame.f_code, owner_of_frame(frame)
        if id(code) in _BETWEEN_THREADS:
            if is_called_by_user(frame):
                self._between_threads(code.co_qualname)
            return
        if code is inspect.getattr_static.__code__:
            self._meet_static_read(frame)
            return
        if id(code) in self.codes:
            return
        self.codes[id(code)] = code
        if id(code) in self._waiting or id(code) in self._idle_methods:
            self._accounted_for.add(id(code))
        self._take_methods(id(code))
        if owner not in (Owner.ENGINE, Owner.TORCH_PRIVATE):
            self._meet_code(frame, owner, uses_of(code))
        self._open_functions(code)

    def _meet_static_read(self, frame: FrameType) -> None:
        """`inspect.getattr_static` goes past the hooks, so each of its calls is looked at."""
        holder, name = frame.f_locals["obj"], frame.f_locals["attr"]
        self.library_codes.add(id(frame.f_code))
        if id(holder) in self.instances:
            self.on_attribute(holder, name, False, frame)

    def _meet_code(self, frame: FrameType, owner: Owner, uses: CodeUses) -> None:
        code = frame.f_code
        self._stored |= uses.stored
        self._accounted_for.update(id(inner) for inner in code.co_consts if isinstance(inner, CodeType))
        if not owner.is_watched:
            self.library_codes.add(id(code))
            if is_called_by_user(frame):
                self._mention(code.co_names)
                self._look_into_functions(_DEFAULTS.intersection(code.co_names))
            return
        self._mention(uses.mentioned, uses.only_called)
        names = self._globals(frame.f_builtins if self._are_own(frame.f_globals, uses) else frame.f_globals)
        for name, use in uses.globals.items():
            if name not in IGNORED:
                self._take(names, name, use)
                if name not in names.initial and use.is_loaded:
                    self._take(self._globals(frame.f_builtins), name, use)
        for name, level, use in uses.imports:
            with contextlib.suppress(ImportError):  # it is relative, and there is no such package
                self._import(importlib.util.resolve_name("." * level + name, frame.f_globals.get("__package__")), use)
        if owner is Owner.USER:
            self._meet_reflection(code, names)
            self._meet_stray_closures(code)

    def _are_own(self, held: dict[str, Any], uses: CodeUses) -> bool:
        """Globals that the function has made for `exec` are its own, unlike those of a module that it has imported.

        Asking the collector is slow, and needless for the code that makes a named tuple, whose globals hold no state.
        """
        if "__spec__" in held or all(held.get(name) is tuple.__new__ for name in uses.globals):
            return False
        return held in self._new

    def _meet_reflection(self, code: CodeType, names: Namespace) -> None:
        if not _REFLECTION.isdisjoint(code.co_names):
            self._computed_name()
        if "__getattribute__" in code.co_names and not is_installed(names.initial):
            self._distrust_module_hooks()
        if insides := _INSIDES.intersection(code.co_names):
            self._looks_into_methods = True
            self._look_into_functions(insides)
            for code_id in list(self._idle_methods):
                self._take_methods(code_id)
        if "globals" in code.co_names:
            self._take_all(names)
        if "f_locals" in code.co_names:
            self.unrepeatable = "a frame's f_locals"

    def _meet_stray_closures(self, code: CodeType) -> None:
        """A function that came by no known path, as one does that is registered with torch, has cells to guard."""
        if set(code.co_freevars) <= {"__class__"} or id(code) in self._accounted_for:
            return
        for function in gc.get_referrers(code):
            if type(function) is types.FunctionType and function not in self._new:
                self._constant(function)

    def _between_threads(self, name: str) -> None:
        """What another thread does for the function can be neither watched nor undone."""
        self.unrepeatable = f"{name}()"
        if self.refuse:
            self.refuse(f"it calls {name}() to work with another thread")

    def on_builtin(self, builtin: Any, frame: FrameType) -> None:
        name, holder = builtin.__name__, builtin.__self__
        if name in _SEEDS:
            is_rerun = name == "set_state" and owner_of_frame(frame) is Owner.ENGINE
            if isinstance(holder, torch.Generator) and not is_rerun:
                self.client.on_seeding(holder, name)
            if name == "seed" and _seeds_from_entropy(holder, frame):
                self.unrepeatable = f"{type(holder).__name__}.seed()"
        elif not is_called_by_user(frame):
            return
        elif name in _REFLECTING_CALLS:
            self._computed_name()
            self.builtins -= _REFLECTING_CALLS
        elif name == "__import__":
            self._import_any()
        elif isinstance(holder, queue.SimpleQueue):
            self._between_threads(f"SimpleQueue.{name}")
        elif name in _OF_THE_THREAD and isinstance(holder, types.ModuleType):
            if owner_of_frame(frame) is Owner.USER:
                self.note(0, access.CALL, builtin)
        elif name in _UNREPEATABLE and isinstance(holder, types.ModuleType | type):
            self.unrepeatable = f"{holder.__name__}.{name}()"

    def on_result(self, value: Any, frame: FrameType) -> None:
        """A library's function may hand out an object from its own variables."""
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            self._take_imported()
        elif not frame.f_back or owner_of_frame(frame.f_back) is not Owner.USER or is_atom(value):
            return
        elif isinstance(value, types.ModuleType):
            self._import(value.__name__, ANY_USE)
        elif value is threading.current_thread():
            self.note(0, access.CALL, threading.current_thread)
        elif id(value) in self.met or (not isinstance(value, Tensor) and value not in self._new):
            self._constant(value)

    def meet(self, value: Any) -> None:
        """The function has got hold of this older object by a path that no hook sees."""
        self._constant(value)

    def on_lost_hook(self) -> None:
        self.unrepeatable = "a profiler or a debugger"

    def on_attribute(self, instance: Any, name: str, writes: bool, frame: FrameType | None = None) -> None:
        if id(instance) not in self.instances:
            if id(instance) in self.met or not is_called_by_user(frame) or instance in self._new:
                return
            self._constant(instance)
        if id(instance) not in self.instances or (key := (id(instance), name, writes)) in self.used:
            return
        self.used.add(key)
        if name in _READ_ALL_ATTRIBUTES:
            self._take_instance(instance)
        if name in IGNORED:
            return
        self._mention([name])
        for at in self._attribute_places(instance, name, writes):
            if writes:
                self._note_write(at)
            elif type(self.values[at]) in (int, float, bool, str, type(None), type(MISSING)):
                self._read(at, ANY_USE)
            else:
                self._read(at, uses_of(frame.f_code).sites.get((frame.f_lasti, name), ANY_USE) if frame else ANY_USE)
                if id(self.values[at]) in self._followed:  # some other line may do more with it
                    self.used.discard(key)

    def _attribute_places(self, instance: Any, name: str, writes: bool) -> Iterator[int]:
        """Where an attribute is looked for, or for a write where it may go."""
        names = self.instances[id(instance)]
        if name in self._kind(type(instance)).slots:
            yield self._add(self.met[id(instance)], access.SLOT, name, access.SLOT.get(instance, name))
            return
        if names is None:
            return
        yield self._add(names.place, access.NAME, name, names.initial.get(name, MISSING))
        is_found = name in names.initial or (not writes and hasattr(type(instance), name))
        if is_found or not isinstance(instance, nn.Module):
            return
        tables = {table: held for table in _MODULE_TABLES if isinstance(held := names.initial.get(table), dict)}
        having = [table for table, held in tables.items() if name in held]  # a module keeps a name in one table only
        for table in tables if writes or not having else having:
            held = self._namespace(self._add(names.place, access.NAME, table, tables[table]))
            yield self._add(held.place, access.NAME, name, held.initial.get(name, MISSING))

    def on_guard(self, places: Sequence[Place], values: Sequence[Any]) -> None:
        """Take the places over as they are. Only a rerun follows such a watch, and that needs no checks.

        What lies beneath a tensor argument or a new container is left out: the rerun makes those again.
        """
        own: dict[int, int] = {}
        for at, (holder, how, key) in enumerate(places[1:], 1):
            value = values[at]
            if holder in own:
                value = how.get(values[holder], key) if value is MISSING and how is access.CONTENTS else value
                own[at] = self._add(own[holder], how, key, value)
                if isinstance(value, Tensor) and self._checks[own[at]] is Check.NOTHING:
                    self._meet(own[at])
            elif holder == 0 and (how is access.CONSTANT or id(value) in self.met or callable(value)):
                own[at] = self.met.get(id(value)) or self._add(0, access.CONSTANT, value, value)
            elif id(value) in self.met:
                own[at] = self.met[id(value)]

    def effects(self, first: int = 0) -> list[Change]:
        """What the function has changed so far. A write with no earlier read counts, even if the value is the same."""
        with events.unwatched():
            self._settle_writes()
            self._settle_appends()
            self._settle_caches()
            changes = dict(self.reads.changes(self.values, first))
            for at in [at for at, now in changes.items() if self._is_someone_elses(at, now)]:
                self.reads.left_alone.add(at)
                self.unsettled = self.reads.path(at)
                del changes[at]
            for at in sorted(self._written):
                blind = at >= first and self._checks[at] is Check.UNREAD
                now = self.reads.read(self.values, at) if blind else MISSING
                # Only a rerun can put back an object that the function has never read.
                if now is not MISSING and (is_atom(now) or id(now) in self.met):
                    changes[at] = now
            for at in changes:
                if self.reads.places[at].access is access.STATE:
                    self._checks[at] = Check.EQUAL
            return [Change(*pair) for pair in changes.items()]

    def changed_places(self) -> set[int]:
        """Those of `effects`, and of the entries of containers that they change."""
        changes = dict(self.effects())
        return {
            at
            for at, (holder, how, key) in enumerate(self.reads.places)
            if at in changes or (how is access.INDEX and holder in changes and self._is_replaced(at, changes[holder]))
        }

    def _is_replaced(self, at: int, items: tuple[Any, ...]) -> bool:
        holder, _, index = self.reads.places[at]
        return len(items) != len(self.values[holder]) or not is_same(items[index], self.values[at])

    def _settle_writes(self) -> None:
        """A place that the code only assigns needs no guard if it did. If it holds what it held, that can't be told."""
        for held, name, use in self._unimported:
            if held is not sys.modules and not ((names := self._globals(held)).is_library and use.is_loaded):
                self._take(names, name, use)
        self._unimported = []
        while self._maybe_written:
            if self.reads.read(self.values, at := self._maybe_written.pop()) is not self.values[at]:
                self._note_write(at)
            elif self._checks[at] is Check.NOTHING:
                self._read(at, Use(is_loaded=True))
        self._note_unseen_writes()

    def _settle_appends(self) -> None:
        """A list counts as read if it has changed in any other way than by the appends that were seen.

        So does a full deque that looks as it did, since it may have dropped the very items that it was given.
        """
        for name, count in list(self.appends.items()):
            now = self.values[at := self.met[name]]
            before = self.values[self._add(at, access.CONTENTS, None, ())]
            limit = getattr(now, "maxlen", None)
            dropped = 0 if limit is None else max(len(before) + count - limit, 0)
            is_appended = len(now) == len(before) + count - dropped and all(map(operator.is_, before[dropped:], now))
            if not is_appended or (len(before) == limit and all(map(is_same, before, now))):
                self._read(at, ANY_USE)

    def to_replay(self, change: Change) -> Any:
        """What each call is to write. Of a list that the function has not read, that is only the new items."""
        at, value = change
        if self.reads.places[at].access is not access.CONTENTS or self._checks[at] is not Check.NOTHING:
            return value
        holder = self.values[self.reads.places[at].holder]
        self.reads.appended[at] = count = min(
            self.appends.get(id(holder), len(value) - len(self.values[at])), len(value)
        )
        return value[len(value) - count :]

    def _settle_caches(self) -> None:
        """The next call gets what this one has put into an `lru_cache`, and not what it would compute."""
        for table, cached in self.memoised.items():
            for key, result in access.memo_of(cached).items():
                if key not in self.values[table]:
                    if all(map(_is_fixed, objects_within(result, stop=is_atom))):
                        self._checks[self._add(table, access.FIXED_ITEM, key, result)] = Check.IDENTICAL
                    else:
                        self.unsettled = f"the cache of {cached.__name__}"

    def _is_someone_elses(self, at: int, now: Any) -> bool:
        """Whether a flag or a number has changed that no code which ran assigns. Another thread has done that."""
        return (
            at not in self._written and (is_atom(now) or isinstance(now, types.ModuleType)) and not self._may_assign(at)
        )

    def _may_assign(self, at: int) -> bool:
        holder, how, key = self.reads.places[at]
        if how is access.CELL_VALUE:
            return self.reads.places[holder].key in self._stored
        if how not in (access.NAME, access.ITEM, access.CLASS_NAME, access.SLOT):
            return True
        names = self._namespaces.get(id(self.values[holder]))
        return key in self._stored or (names is not None and names.is_whole)

    def guard(self, any_value: Iterable[int] = ()) -> Guard:
        """Call it once the function's effects are undone. The places in `any_value` are guarded by class alone."""
        self._checks |= dict.fromkeys(any_value, Check.CLASS)
        keys = self._key_tests()
        return Guard(self.reads, self.values, self._checks, keys, self._distinct)


def _is_fixed(value: Any) -> bool:
    return is_atom(value) or isinstance(value, tuple | frozenset | type | types.ModuleType | types.BuiltinFunctionType)
