"""The table of the places that a function has used, and how much of a namespace it takes.

No hook sees the reads of a dict, a class, a module or a `SimpleNamespace`. Of such a namespace the table takes the
names that the code is known to apply to it. Once it is used in some other way, every name counts that the code which
ran mentions. Once that code may also have computed a name, all count.
"""

import abc
import itertools
import sys
import types
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import attrs

from shardfn._dtensor_core.guards import access
from shardfn._dtensor_core.guards.access import MISSING, Access
from shardfn._dtensor_core.guards.bytecode import ANY_USE, Use
from shardfn._dtensor_core.guards.checks import IGNORED, Check, Keys
from shardfn._dtensor_core.guards.owners import Owner, is_installed, owner_of_class, owner_of_globals
from shardfn._dtensor_core.guards.reads import Place, Reads, Values

_OPERATORS = """add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"""
_CALLED_BY_PYTHON = """call init post_init new getattr getitem setitem delitem missing iter next len contains bool enter
    exit get set eq ne lt le gt ge hash neg pos abs invert float int index round array torch_function"""
_ALWAYS_MENTIONED = (
    *(f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")),
    *(f"__{name}__" for name in _CALLED_BY_PYTHON.split()),
    *("forward", "backward", "setup_context", "jvp", "vjp", "vmap"),
)
"""Methods that run although no code names them."""


@attrs.define(eq=False)
class Namespace:
    """A dict of names or keys, and what it held when it was met."""

    place: int
    access: Access
    initial: dict[Any, Any]
    is_library: bool = False
    """Whether it is a module of torch, NumPy or Python, whose own functions and classes lead to no state."""
    is_by_mention: bool = False
    is_whole: bool = False


def _function_of(method: Any) -> Any:
    return method.__func__ if type(method) in (classmethod, staticmethod) else method


def _is_librarys(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return not owner_of_globals(value.__globals__).is_watched
    kind = value if isinstance(value, type) else type(value)
    return callable(value) and (not owner_of_class(kind).is_watched or kind.__module__ == "builtins")


class NameTable(abc.ABC):
    """`values` is what the places held before the function used them."""

    def __init__(self, roots: tuple[Any, ...], root_names: Sequence[str]) -> None:
        self.reads = Reads(root_names=root_names)
        self.values: Values = [roots]
        self.met: dict[int, int] = {}
        """By an object's `id`, the first place that holds it."""
        self.codes: dict[int, types.CodeType] = {}
        self._checks: dict[int, Check | int] = {}
        self._index: dict[tuple[int, int, Any], int] = {}
        self._written: set[int] = set()
        self._maybe_written: list[int] = []
        """The places that some code which ran assigns, and that none may have read."""
        self._namespaces: dict[int, Namespace] = {}
        self._by_mention: list[Namespace] = []
        self._mentioned = set(_ALWAYS_MENTIONED)
        self._unmentioned: dict[str, list[Namespace]] = defaultdict(list)
        """By a name that no code has mentioned yet, the namespaces that wait for it."""
        self._held: set[str] = set()
        """Those of the mentioned names with whose values the code may do more than call them."""
        self._unheld: dict[str, list[int]] = defaultdict(list)
        """By a name that is not among those yet, the places of libraries' idle methods."""
        self._stored: set[str | int] = set()
        """The names and keys that the code which ran may assign."""
        self._computes_names = False
        self._idle_methods: dict[int, list[tuple[Namespace, str]]] = defaultdict(list)
        """By the `id` of their code, the methods that have not run. Until they do, what they hold decides nothing."""
        self._looks_into_methods = False

    @abc.abstractmethod
    def _read(self, at: int, use: Use) -> None:
        """The function loads the value at a place, and does this with it."""

    def _add(self, holder: int, how: Access, key: Any, value: Any) -> int:
        name = holder, id(how), id(key) if how is access.CONSTANT else key
        if (at := self._index.get(name)) is None:
            self._index[name] = at = len(self.values)
            self.reads.places.append(Place(holder, how, key))
            self.values.append(value)
            self._checks[at] = Check.NOTHING
        return at

    def note(self, holder: int, how: Access, key: Any, value: Any = ..., use: Use = ANY_USE) -> int:
        """Note that the function uses a place."""
        at = self._add(holder, how, key, how.get(self.values[holder], key) if value is ... else value)
        if use.is_loaded:
            self._read(at, use)
        else:
            self._maybe_written.append(at)
        return at

    def note_overwrite(self, holder: int, how: Access, key: Any, value: Any) -> int:
        """Note that the function has replaced what a place held, and has not read that."""
        self._note_write(at := self._add(holder, how, key, value))
        return at

    def _note_write(self, at: int) -> None:
        self._written.add(at)
        if self._checks[at] is Check.NOTHING:
            self._checks[at] = Check.UNREAD

    def _namespace(self, at: int, how: Access = access.NAME) -> Namespace:
        """That of the dict at a place. It may have changed since it was met, as a module's under `functional_call`."""
        names = self.values[at]
        if id(names) not in self._namespaces:
            contents = self._index.get((self.met.get(id(names), -1), id(access.CONTENTS), None))
            initial = dict(names) if contents is None else access.as_dict(self.values[contents])
            self._namespaces[id(names)] = Namespace(at, how, initial)
        return self._namespaces[id(names)]

    def _vars(self, at: int, how: Access = access.VARS) -> Namespace:
        return self._namespace(self._add(at, how, "__dict__", how.get(self.values[at], "__dict__")))

    def _globals(self, held: dict[str, Any]) -> Namespace:
        if (names := self._namespaces.get(id(held))) is None:
            names = self._namespace(self._add(0, access.CONSTANT, held, held))
            names.is_library = not owner_of_globals(held).is_watched
        return names

    def _watch_class(self, cls: type) -> None:
        for base in (*cls.__mro__, *type(cls).__mro__):
            if id(base) not in self._namespaces and base.__module__ != "builtins" and owner_of_class(base).is_watched:
                place = self._add(0, access.CONSTANT, base, base)
                self._namespaces[id(base)] = names = Namespace(place, access.CLASS_NAME, dict(vars(base)))
                self._watch_mentions(names)
        if id(cls) in self._namespaces and not access.is_compiled(cls):  # a new `__bases__` above it changes this too
            self._checks[self._add(self._namespaces[id(cls)].place, access.MRO, None, cls.__mro__)] = Check.IDENTICAL

    def _take(self, names: Namespace, name: Any, use: Use = ANY_USE) -> None:
        value = names.initial.get(name, MISSING)
        if names.is_library and _is_librarys(value):
            self._checks[self._add(names.place, names.access, name, value)] = Check.IDENTICAL
        elif id(value) not in self.met and self._put_off(names, name):
            self.met[id(value)] = at = self._add(names.place, names.access, name, value)
            self._checks[at] = Check.IDENTICAL
            if name in self._held or not is_installed(_function_of(value).__globals__):
                self._watch_marks(at)
            else:
                self._unheld[name].append(at)
        else:
            self.note(names.place, names.access, name, value, use)

    def _watch_marks(self, at: int) -> None:
        """Code that holds a method may look for a mark on it, and never call it."""
        if (function := _function_of(self.values[at])) is not self.values[at]:
            at = self._add(at, access.PART, "__func__", function)
        self._watch_mentions(self._vars(at))

    def _put_off(self, names: Namespace, name: str) -> bool:
        """Whether it is an idle method. One with attributes is not, since those can be read although it never runs."""
        if names.access is not access.CLASS_NAME or self._looks_into_methods:
            return False
        value = names.initial.get(name, MISSING)
        method = _function_of(value)
        if type(method) is not types.FunctionType or id(method.__code__) in self.codes:
            return False
        if is_idle := all(own.startswith("__") for own in (*vars(value), *vars(method))):
            self._idle_methods[id(method.__code__)].append((names, name))
        return is_idle

    def _take_methods(self, code_id: int) -> None:
        for names, name in dict.fromkeys(self._idle_methods.pop(code_id, ())):
            at = self._add(names.place, names.access, name, method := names.initial[name])
            if self._checks[at] is Check.IDENTICAL:
                self._checks[at] = Check.NOTHING
                del self.met[id(method)]
            self._take(names, name)

    def _take_mentioned(self, names: Namespace, mentioned: Iterable[str]) -> None:
        """A name leads on to no other module of a library: `model.modules()` does not mean `sys.modules`."""
        for name in [name for name in mentioned if name not in IGNORED]:
            leads_to_modules = isinstance(names.initial[name], types.ModuleType) or names.initial[name] is sys.modules
            if not names.is_library or not leads_to_modules:
                self._take(names, name)

    def _watch_mentions(self, names: Namespace) -> None:
        if not names.is_by_mention:
            names.is_by_mention = True
            self._by_mention.append(names)
            for name in itertools.filterfalse(self._mentioned.__contains__, names.initial):
                self._unmentioned[name].append(names)
            self._take_mentioned(names, filter(self._mentioned.__contains__, names.initial))
            if self._computes_names:
                self._take_all(names)

    def _mention(self, mentioned: Sequence[str], only_called: Container[str] = ()) -> None:
        for name in itertools.filterfalse(self._held.__contains__, mentioned):
            if name not in only_called:
                self._held.add(name)
                for at in self._unheld.pop(name, ()):
                    self._watch_marks(at)
        for name in itertools.filterfalse(self._mentioned.__contains__, mentioned):
            self._mentioned.add(name)
            for names in self._unmentioned.pop(name, ()):
                self._take_mentioned(names, [name])

    def _computed_name(self) -> None:
        if not self._computes_names:
            self._computes_names = True
            for names in list(self._by_mention):
                self._take_all(names)

    def _take_all(self, names: Namespace) -> None:
        if names.is_whole or names.is_library:
            return
        names.is_whole = True
        is_objects = self.reads.places[names.place].access is not access.CONSTANT
        self._take_mentioned(names, names.initial if is_objects else list(self._variables(names)))

    def _variables(self, names: Namespace) -> Iterator[str]:
        """The names in a class or a module that a computed name may mean."""
        for name, value in names.initial.items():
            is_installed_function = type(value) is types.FunctionType and is_installed(value.__globals__)
            is_idle = is_installed_function and self._put_off(names, name)
            if not is_idle and not str(name).startswith("__") and not _is_machinery(value):
                yield name

    def _note_unseen_writes(self) -> None:
        """Those to a name that the code assigns, or to any of a namespace that it has taken whole."""
        for names in [names for names in self._namespaces.values() if names.access is not access.ITEM]:
            held = self.values[names.place]
            now, is_global = vars(held) if isinstance(held, type) else held, "__name__" in names.initial
            if names.is_library or (is_global and not (names.is_by_mention or names.is_whole)):
                continue
            for name, value in [pair for pair in now.items() if names.initial.get(pair[0], MISSING) is not pair[1]]:
                is_used = names.is_whole or name in self._stored
                if is_used and name not in IGNORED and not isinstance(value, types.ModuleType):
                    self._note_write(self._add(names.place, names.access, name, names.initial.get(name, MISSING)))

    def _key_tests(self) -> dict[int, Keys]:
        """By the place of each namespace that must not gain a name unnoticed."""
        mentioned, tests = frozenset(self._mentioned) - IGNORED, dict[int, Keys]()
        for names in self._namespaces.values():
            if names.access is access.ITEM or not (names.is_whole or names.is_by_mention):
                continue
            place = names.place
            if names.access is access.CLASS_NAME:
                place = self._add(place, access.CLASS_VARS, None, names.initial)
            tests[place] = Keys.of(names.initial, None if names.is_whole else mentioned)
        return tests


def _is_machinery(value: Any) -> bool:
    """Whether it is a descriptor, an iterator, or a library's module."""
    if isinstance(value, types.ModuleType):
        return owner_of_globals(vars(value)) is not Owner.USER
    is_descriptor = hasattr(type(value), "__get__") and not callable(value) and type(value) is not classmethod
    return is_descriptor or hasattr(type(value), "__next__")
