"""What meeting an object means: how it is compared, and which further places it has."""

import contextlib
import contextvars
import functools
import io
import logging
import mmap
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardfn._dtensor_core.guards import access, events
from shardfn._dtensor_core.guards.access import Access
from shardfn._dtensor_core.guards.bytecode import ANY_USE, APPENDERS, Use, uses_of
from shardfn._dtensor_core.guards.checks import Check
from shardfn._dtensor_core.guards.namespaces import Namespace, NameTable
from shardfn._dtensor_core.guards.owners import Owner, is_installed, owner_of_class, owner_of_globals
from shardfn._dtensor_core.guards.reach import tensors_within
from shardfn._dtensor_core.guards.reads import is_atom


def _parts(*names: str) -> list[tuple[Access, Any]]:
    return [(access.PART, name) for name in names]


_PLACES: dict[type, list[tuple[Access, Any]]] = {
    types.MethodType: _parts("__func__", "__self__"),
    types.MethodWrapperType: _parts("__name__", "__self__"),
    functools.partial: _parts("func", "args", "keywords"),
    property: _parts("fget", "fset"),
    staticmethod: _parts("__func__"),
    classmethod: _parts("__func__"),
    slice: _parts("start", "stop", "step"),
    defaultdict: _parts("default_factory"),
    deque: _parts("maxlen"),
    types.MappingProxyType: [(access.PROXIED, None)],
    weakref.ReferenceType: [(access.REFERENT, None)],
    weakref.ProxyType: [(access.PROXY_REFERENT, None)],
    weakref.CallableProxyType: [(access.PROXY_REFERENT, None)],
    contextvars.ContextVar: [(access.CONTEXT, None)],
    logging.Logger: [(access.LOG_LEVEL, None)],
}
"""Those of the instances of some built-in classes and their subclasses, apart from attributes and items."""
_DICTS = (dict, OrderedDict, defaultdict)
_MANY_ATOMS = 8


class Client(Protocol):
    """What a watcher tells the code that runs the function. It does so before the function uses the thing."""

    def meet_tensor(self, tensor: Tensor, place: int) -> None: ...

    def meet_generator(self, generator: torch.Generator) -> None: ...

    def meet_iterator(self, place: int) -> None:
        """The function may advance it, which can be neither seen nor undone."""

    def on_seeding(self, generator: torch.Generator, method: str) -> None: ...


class _Kind:
    """What holds for all the instances of a class."""

    def __init__(self, cls: type) -> None:
        self.owner = owner = Owner.PYTHON if cls.__module__ == "builtins" else owner_of_class(cls)
        self.places = [place for base in cls.__mro__ for place in _PLACES.get(base, ())]
        self.has_vars = any("__dict__" in vars(base) for base in cls.__mro__) or issubclass(cls, threading.local)
        self.vars = access.THREAD_VARS if issubclass(cls, threading.local) else access.VARS
        self.is_compiled = access.is_compiled(cls)
        members = {} if self.is_compiled else {k: v for base in cls.__mro__ for k, v in vars(base).items()}
        self.slots = [name for name, member in members.items() if type(member) is types.MemberDescriptorType]
        # torch's context managers, such as `autocast`, keep their own books.
        is_torchs = owner is Owner.TORCH_PRIVATE or (owner is Owner.FRAMEWORK and hasattr(cls, "__enter__"))
        self.is_opaque = (is_torchs and not issubclass(cls, nn.Module)) or issubclass(cls, (io.IOBase, mmap.mmap))
        is_pythons = self.has_vars or bool(self.slots)
        self.can_hook = is_pythons and not self.is_compiled and not self.is_opaque and owner is not Owner.OUTPUT
        self.evades_hooks = self.can_hook and events.evades_hooks(cls)


class ObjectTable(NameTable):
    def __init__(self, roots: tuple[Any, ...], client: Client, root_names: Sequence[str]) -> None:
        super().__init__(roots, root_names)
        self.client = client
        self.meet_optimizer: Callable[[Optimizer], None] | None = None
        self.memoised: dict[int, Any] = {}
        """The `lru_cache`s that it has met, by the places of their tables."""
        self._distinct: list[int] = []
        self._kinds: dict[type, _Kind] = {}
        self._hooked: set[type] = set()
        self._hooked_modules: list[types.ModuleType] = []
        self._evades_hooks = False
        """Whether the program calls a `__getattribute__` itself, and so may read a module past its hook."""
        self.instances: dict[int, Namespace | None] = {}
        """Those whose attributes a hook reports, by `id`."""
        self._followed: dict[int, set[Use]] = {}
        """By `id`, the objects of which only what the code names is taken, each with the uses that it has had."""
        self.appends: dict[int, int] = {}
        """By `id`, the lists and deques to which the code only appends, with the number of items that it has added."""
        self._functions: list[int] = []
        self._insides: set[str] = set()
        """Those of a function's attributes, such as `__defaults__`, that the code which ran names."""
        self._waiting: dict[int, list[int]] = defaultdict(list)
        """By the `id` of their code, the functions that have not run yet."""
        self._unimported: list[tuple[dict[str, Any], str, Use]] = []

    def item_places(self, at: int) -> list[int]:
        """Those of the items of the container at a place, each with a place of its own."""
        self._read(at, ANY_USE)
        items = self.note(at, access.ITEMS if isinstance(self.values[at], tuple) else access.CONTENTS, None)
        return [self.note(items, access.INDEX, index) for index in range(len(self.values[items]))]

    def clear_caches_with(self, is_traced: Callable[[Tensor], bool]) -> str:
        """Empty each `lru_cache` that holds a traced tensor, for a run op by op to fill. Returns the name of one."""
        stale = [cached for cached in self.memoised.values() if any(map(is_traced, tensors_within(cached)))]
        for cached in stale:
            cached.cache_clear()
        return stale[0].__name__ if stale else ""

    def _constant(self, value: Any) -> int:
        at = self.met.get(id(value)) or self._add(0, access.CONSTANT, value, value)
        self._read(at, ANY_USE)
        return at

    def _read(self, at: int, use: Use) -> None:
        if self._checks[at] is Check.NOTHING:
            self._meet(at)
        if id(value := self.values[at]) in self._followed and self._checks[at] is not Check.UNREAD:
            self._follow(value, use)

    def _meet(self, at: int) -> None:
        value, (holder, how, _) = self.values[at], self.reads.places[at]
        kind = type(value)
        if holder and issubclass(kind, Tensor):
            self.reads.indirect.append(at)
        if id(value) in self.met and how is not access.ITSELF:
            self._checks[at] = self.met[id(value)]
        elif how is access.STATE or how is access.ITSELF or self._is_bare_atom(value):
            self._checks[at] = Check.EQUAL
        elif kind is tuple:
            self._meet_items(at, is_copy=how.copies)
        else:
            self.met[id(value)], self._checks[at] = at, Check.CLASS
            self._meet_object(at, value)

    def _kind(self, cls: type) -> _Kind:
        if cls not in self._kinds:
            self._kinds[cls] = _Kind(cls)
        return self._kinds[cls]

    def _is_bare_atom(self, value: Any) -> bool:
        """A member of the user's enum, or an instance of their subclass of `str`, may have attributes that change."""
        return is_atom(value) and not ((kind := self._kind(type(value))).has_vars and kind.owner is Owner.USER)

    def _meet_items(self, at: int, is_copy: bool, use: Use = ANY_USE) -> None:
        items = self.values[at]
        if not is_copy:
            self._checks[at] = Check.CLASS
            self.note(at, access.ITEMS, None)
        elif len(items) > _MANY_ATOMS and all(map(self._is_bare_atom, items)):
            self._checks[at] = Check.ATOMS
        else:
            self._checks[at] = Check.LENGTH
            places = [self._add(at, access.INDEX, index, item) for index, item in enumerate(items)]
            if isinstance(self.values[self.reads.places[at].holder], dict):
                for key_place, place, key in zip(places, places[len(places) // 2 :], items):
                    self.reads.labels[key_place] = ""
                    self.reads.labels[place] = f"[{key!r}]" if is_atom(key) else f"[a {type(key).__name__}]"
            for place in places:
                self._read(place, use)

    def _meet_object(self, at: int, value: Any) -> None:
        cls = type(value)
        if issubclass(cls, Tensor):
            self._checks[at] = Check.TENSOR
            self._distinct.append(at)
            self._watch_class(cls)
            self._watch_mentions(self._vars(at))
            self.client.meet_tensor(value, at)
        elif cls is types.FunctionType:
            self._checks[at] = Check.CODE
            self._waiting[id(value.__code__)].append(at)
            self._functions.append(at)
            self._look_into(at, self._insides)
            if owner_of_globals(value.__globals__).is_watched:
                self._watch_mentions(self._vars(at))
            if id(value.__code__) in self.codes:
                self._open_functions(value.__code__)
        elif cls is types.CellType:
            self._followed[id(value)] = set()
        elif cls is types.BuiltinFunctionType and isinstance(value.__self__, types.ModuleType):
            self._checks[at] = Check.IDENTICAL
        elif cls is types.BuiltinMethodType and not isinstance(value.__self__, type | None):
            self.note(at, access.PART, "__name__")
            self.note(at, access.PART, "__self__", use=Use(is_loaded=True, attributes={value.__name__: ANY_USE}))
        elif issubclass(cls, type):
            self._checks[at] = Check.IDENTICAL
            self._watch_class(value)
        elif issubclass(cls, types.ModuleType):
            self._checks[at], self._followed[id(value)] = Check.IDENTICAL, set()
            self._watch_class(cls)
        elif cls is functools._lru_cache_wrapper:
            self._checks[at] = Check.IDENTICAL
            self.note(at, access.PART, "__wrapped__")
            self.memoised[table := self._add(at, access.MEMO, None, access.memo_of(value))] = value
            for key in self.values[table]:
                self.note(table, access.FIXED_ITEM, key)
        elif issubclass(cls, torch.Generator):
            self._checks[at] = Check.IDENTICAL
            self.client.meet_generator(value)
        elif access.has_state(value):
            self.note(at, access.STATE, None)
        elif self._kind(cls).owner is Owner.ENGINE and not issubclass(cls, tuple):
            self.note(at, access.PART, "__wrapped__")
        else:
            self._meet_instance(at, value, self._kind(cls))

    def _meet_instance(self, at: int, value: Any, kind: _Kind) -> None:
        cls = type(value)
        is_container, is_immutable = issubclass(cls, access.CONTAINERS), issubclass(cls, (tuple, frozenset))
        if not is_immutable and not (kind.is_compiled and kind.places and not is_container):
            self._distinct.append(at)
        for how, key in [(access.ITSELF, None)] if is_atom(value) else kind.places:
            self.note(at, how, key)
        if cls in (*_DICTS, list, deque, set):
            self._followed[id(value)] = set()
        elif is_container:
            self.note(at, access.ITEMS if is_immutable else access.CONTENTS, None)
        if is_container and kind.owner is Owner.PYTHON:
            return
        if kind.can_hook and (cls in self._hooked or events.hook_class(cls)):
            self._meet_hooked(at, value, kind)
        elif kind.has_vars and not kind.is_opaque:
            self._followed[id(value)] = set()
            self._vars(at, kind.vars)
            if cls not in (types.SimpleNamespace, threading.local) and kind.owner is not Owner.OUTPUT:
                self._follow(value, ANY_USE)
        elif not is_container and not kind.places:
            self._checks[at] = Check.IDENTICAL
        if not kind.is_opaque and not is_container and not kind.places and not isinstance(value, nn.Module):
            self._meet_compiled_part(at, value, kind)

    def _meet_hooked(self, at: int, value: Any, kind: _Kind) -> None:
        if type(value) not in self._hooked:
            self._hooked.add(type(value))
            self._watch_class(type(value))
        self.instances[id(value)] = self._vars(at, kind.vars) if kind.has_vars else None
        if kind.evades_hooks:
            self._take_instance(value)
        if self.meet_optimizer and isinstance(value, Optimizer):
            self.meet_optimizer(value)

    def _take_instance(self, value: Any) -> None:
        """All the attributes of an instance that has hooks."""
        if names := self.instances[id(value)]:
            if isinstance(value, types.ModuleType):
                self._watch_mentions(names)
            self._take_all(names)
        for name in self._kind(type(value)).slots:
            self.note(self.met[id(value)], access.SLOT, name)

    def _meet_compiled_part(self, at: int, value: Any, kind: _Kind) -> None:
        """Of an object that is written in C, all counts that Python can see: its buffer and what it refers to."""
        if id(value) not in self.instances and isinstance(value, Iterator):
            self.client.meet_iterator(at)
        elif isinstance(value, np.ndarray) or (kind.is_compiled and not kind.has_vars and access.HELD.get(value, None)):
            self.note(at, access.HELD, None)
        elif _has_buffer(value):
            self.note(at, access.BUFFER, None)

    def _follow(self, value: Any, use: Use) -> None:
        """Take what this use needs of a cell, a container, a module or a namespace."""
        at, seen = self.met[id(value)], self._followed.get(id(value))
        if seen is None or use in seen:
            return
        seen.add(use)
        if type(value) is types.CellType:
            self.note(at, access.CELL_VALUE, "cell_contents", use=use)
            return
        if type(value) in _DICTS:
            self._follow_dict(at, value, use)
        elif use.item_appenders:
            self._follow(value, ANY_USE)
        elif type(value) in (list, deque):
            self._follow_list(at, value, use)
        elif type(value) is set:
            self._follow_set(at, value, use)
        else:
            self._follow_names(at, value, use)
        for alias in use.aliases:
            self._follow(value, alias)

    def _follow_dict(self, at: int, value: dict[Any, Any], use: Use) -> None:
        is_whole = use.escapes or use.is_searched or bool(use.attributes)
        if value is sys.modules:
            for name, item in use.items.items():
                self.note(at, access.FIXED_ITEM, name, use=item)
            if is_whole or use.item_appenders:
                self._import_any()
        elif is_whole:
            del self._followed[id(value)]
            if names := self._namespaces.get(id(value)):
                names.is_whole |= names.access is access.ITEM
            contents = self._add(at, access.CONTENTS, None, access.contents(names.initial if names else value))
            self._meet_items(contents, is_copy=True)
        else:
            names = self._namespace(at, access.ITEM)
            for key, item in use.items.items():
                self._take(names, key, item)
            if use.item_appenders:
                contents = self._add(at, access.CONTENTS, None, access.contents(names.initial))
                appending = Use(is_loaded=True, attributes=dict.fromkeys(use.item_appenders, ANY_USE))
                self._meet_items(contents, is_copy=True, use=appending)

    def _follow_list(self, at: int, value: list[Any] | deque[Any], use: Use) -> None:
        """The length of a bounded deque doesn't tell how many items `extend` has added."""
        counted = APPENDERS if getattr(value, "maxlen", None) is None else {"append"}
        if use.escapes or use.is_searched or use.items or use.attributes.keys() - counted:
            del self._followed[id(value)]
            self.appends.pop(id(value), None)
            self.note(at, access.CONTENTS, None)
        elif use.attributes:
            self.appends.setdefault(id(value), 0)
            self._add(at, access.CONTENTS, None, tuple(value))

    def _follow_set(self, at: int, value: set[Any], use: Use) -> None:
        """One that is only searched and added to, as a registry is, hands out none of the classes that it holds."""
        contents = self._add(at, access.CONTENTS, None, tuple(value))
        is_registry = not use.escapes and use.attributes.keys() <= {"add"}
        if is_registry and all(isinstance(item, type) for item in self.values[contents]):
            self._checks[contents] = Check.ATOMS
        else:
            del self._followed[id(value)]
            self._checks[contents] = Check.NOTHING
            self._read(contents, ANY_USE)

    def _follow_names(self, at: int, value: Any, use: Use) -> None:
        is_module = isinstance(value, types.ModuleType)
        names = self._globals(vars(value)) if is_module else self._vars(at, self._kind(type(value)).vars)
        for name, attribute in use.attributes.items():
            if is_module and name not in names.initial:
                self._unimported.append((vars(value), name, attribute))
            else:
                self._take(names, name, attribute)
        if self._kind(type(value)).owner is Owner.OUTPUT:  # a logger leads to all the others, and to their handlers
            return
        is_reflected = any(hasattr(type(value), name) and name not in names.initial for name in use.attributes)
        is_custom = is_module and type(value) not in (types.ModuleType, events.HookedModule)
        if use.escapes or use.is_searched or use.calls_get or is_reflected or is_custom:
            names.is_library |= is_custom and is_installed(vars(value))
            if is_module and not is_custom and not names.is_library:
                self._hook_module(value, names)
            else:
                self._watch_mentions(names)

    def _hook_module(self, module: types.ModuleType, names: Namespace) -> None:
        """By mention, a module would lead to those that it imports, and so on through whole packages."""
        if id(module) not in self.instances:
            events.hook_module(module)
            self._hooked_modules.append(module)
            self.instances[id(module)] = names
            self._take(names, "__getattr__")
            if self._evades_hooks:
                self._watch_mentions(names)

    def _distrust_module_hooks(self) -> None:
        self._evades_hooks = True
        for module in list(self._hooked_modules):
            self._watch_mentions(self._globals(vars(module)))

    def _import(self, name: str, use: Use) -> None:
        if name in sys.modules:
            self.note(self._add(0, access.CONSTANT, sys.modules, sys.modules), access.FIXED_ITEM, name, use=use)
        else:
            self._unimported.append((sys.modules, name, use))

    def _import_any(self) -> None:
        """The function looks up a module by a name that it has computed."""
        for name, module in list(sys.modules.items()):
            if isinstance(module, types.ModuleType) and not is_installed(vars(module)):
                self._import(name, ANY_USE)

    def _take_imported(self) -> None:
        """An import has ended, which may have made modules that the code names."""
        waiting, self._unimported = self._unimported, []
        for held, name, use in waiting:
            if not isinstance(held.get(name), types.ModuleType):
                self._unimported.append((held, name, use))
            elif held is sys.modules:
                self._import(name, use)
            else:
                (names := self._globals(held)).initial[name] = held[name]
                self._take(names, name, use)

    def _look_into_functions(self, insides: set[str]) -> None:
        """Some code names these attributes of functions, so it may read them of one that never runs."""
        if new := insides - self._insides:
            self._insides |= new
            for at in list(self._functions):
                self._look_into(at, new)

    def _look_into(self, at: int, insides: set[str]) -> None:
        if insides and owner_of_globals(held := self.values[at].__globals__) is Owner.USER:
            for name in sorted(insides - {"__globals__"}):
                self.note(at, access.PART, name)
            if "__globals__" in insides:
                self._watch_mentions(self._globals(held))

    def _open_functions(self, code: types.CodeType) -> None:
        for at in self._waiting.pop(id(code), ()):
            for name in code.co_freevars:
                cell = self._add(at, access.CELL, name, access.CELL.get(self.values[at], name))
                self._read(cell, uses_of(code).cells[name])
            if code.co_argcount:
                self.note(at, access.PART, "__defaults__")
            if code.co_kwonlyargcount:
                self.note(at, access.PART, "__kwdefaults__")


def _has_buffer(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value):
        return True
    return False
