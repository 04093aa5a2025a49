"""The kinds of place in which a Python value can live, and how to read and write each without running user code."""

import contextvars
import gc
import itertools
import operator
import pickle
import random
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING: Any = _Missing()
"""The value of a place that is empty. That a name is absent is a fact to guard too."""


class Access(NamedTuple):
    """`get(holder, key)` reads a place, and `put(holder, key, value)` writes one that can change."""

    get: Callable[[Any, Any], Any]
    put: Callable[[Any, Any, Any], None] | None = None
    label: str = ""
    """What the place adds to a path that a person reads."""
    copies: bool = False
    """Whether each read makes a new tuple, so that only its items can be compared."""


def put_name(names: Any, name: str, value: Any) -> None:
    if value is MISSING:
        names.pop(name, None)
    else:
        names[name] = value


def _get_slot(holder: Any, name: str) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # a slot that is not set, or an empty cell
        return MISSING


def _put_slot(holder: Any, name: str, value: Any) -> None:
    if value is MISSING:
        object.__delattr__(holder, name)
    else:
        object.__setattr__(holder, name, value)


def _put_on_class(cls: type, name: str, value: Any) -> None:
    if value is MISSING:
        type.__delattr__(cls, name)
    else:
        type.__setattr__(cls, name, value)


def class_dict(cls: type) -> Any:
    """The dict behind `vars(cls)`, which is quicker to read. It must not be written."""
    return gc.get_referents(vars(cls))[0]


def is_compiled(cls: type) -> bool:
    """Whether the class is immutable, as those written in C are. Its instances can't be given another class."""
    return bool(cls.__flags__ & 1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


Items = tuple[Any, ...]
CONTAINERS = (dict, list, tuple, set, frozenset, deque, bytearray)
BASES = (OrderedDict, *CONTAINERS)


def _base_of(container: Any) -> Any:
    """The built-in class that holds the items. A subclass may compute something else when it is indexed."""
    kind = type(container)
    return kind if kind in BASES else next(base for base in BASES if issubclass(kind, base))


def contents(container: Any, key: None = None) -> Items:
    """The items, or for a dict the keys and then the values."""
    base = _base_of(container)
    if issubclass(base, dict):
        return (*base.keys(container), *base.values(container))
    return tuple(base.__iter__(container))


def edit(container: Any, before: Items, after: Items, same: Callable[[Any, Any], bool] = operator.is_) -> None:
    """Change the entries in which two `contents` differ. What someone else has done to the others stays."""
    base = _base_of(container)
    if issubclass(base, dict):
        old, new = as_dict(before), as_dict(after)
        kept = [key for key in old if key in new]
        in_place = set(key for key, _ in itertools.takewhile(lambda pair: same(*pair), zip(kept, new)))
        for key in old.keys() - in_place:
            base.pop(container, key, None)
        for key, value in new.items():
            if key not in in_place or not same(old[key], value):
                base.__setitem__(container, key, value)
    elif base is set:
        set.difference_update(container, set(before).difference(after))
        set.update(container, set(after).difference(before))
    else:
        for index, (old_item, item) in enumerate(zip(before, after)):
            if not same(old_item, item):
                base.__setitem__(container, index, item)
        for _ in before[len(after) :]:
            base.__delitem__(container, len(after))
        base.extend(container, after[len(before) :])


def as_dict(items: Items) -> dict[Any, Any]:
    """The dict with these `contents`."""
    return dict(zip(items, items[len(items) // 2 :]))


def refill(container: Any, key: None, items: Items) -> None:
    edit(container, contents(container), items)


def _held_by(holder: Any, key: None) -> Items:
    """The objects that one written in C refers to."""
    if isinstance(holder, np.ndarray):
        return (holder.shape, *holder.flat)
    return tuple(held for held in gc.get_referents(holder) if not isinstance(held, type | types.ModuleType))


def memo_of(cached: Any, key: None = None) -> dict[Any, Any]:
    """The results that an `lru_cache` holds. A bounded one keeps them in a list, and lists each after its key."""
    held, info = gc.get_referents(cached)[1:], cached.cache_info()
    if info.maxsize is None:
        return dict(held[0])
    return dict(zip(held[: 3 * info.currsize : 3], held[1::3]))


def _get_state(holder: Any, key: None) -> Any:
    """What an object written in C holds, in a form that can be compared."""
    if isinstance(holder, np.ndarray | np.generic):
        return holder.shape, holder.dtype, holder.tobytes()
    if isinstance(holder, random.Random):
        return holder.getstate()
    if isinstance(holder, np.random.RandomState):
        return pickle.dumps(holder.get_state(legacy=False))
    return pickle.dumps(holder.bit_generator.state)


def _put_state(holder: Any, key: None, state: Any) -> None:
    if isinstance(holder, np.ndarray):
        holder[...] = np.frombuffer(state[2], state[1]).reshape(state[0])
    elif isinstance(holder, random.Random):
        holder.setstate(state)
    elif isinstance(holder, np.random.RandomState):
        holder.set_state(pickle.loads(state))
    else:
        holder.bit_generator.state = pickle.loads(state)


def has_state(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    is_generator = isinstance(value, random.Random | np.random.RandomState | np.random.Generator)
    return is_generator and not isinstance(value, random.SystemRandom)


def _put_context(variable: contextvars.ContextVar[Any], key: None, value: Any) -> None:
    if value is not MISSING:  # nothing can unset one
        variable.set(value)


CONSTANT = Access(lambda holder, key: key)
"""The key itself: a class, a module's globals, or a global generator. It needs no path from the roots."""
INDEX = Access(operator.getitem, label="[{key}]")
NAME = Access(lambda names, name: names.get(name, MISSING), put_name, ".{key}")
ITEM = NAME._replace(label="[{key!r}]")
FIXED_ITEM = ITEM._replace(put=None)
"""Of a table that isn't the function's to undo: that of the imported modules, or a cache's."""
CALL = Access(lambda holder, fn: fn())
"""The result of the key, a function that tells something of the thread or the process."""
ITSELF = Access(lambda holder, key: holder)
VARS = Access(object.__getattribute__)
"""With the key `__dict__`."""
THREAD_VARS = Access(threading.local.__getattribute__)
SLOT = Access(_get_slot, _put_slot, label=".{key}")
PART = Access(_get_slot)
"""An attribute that never changes, such as a method's function."""
CELL = Access(lambda fn, key: fn.__closure__[fn.__code__.co_freevars.index(key)], label="{key}")
CELL_VALUE = Access(_get_slot, _put_slot)
CLASS_VARS = Access(lambda cls, key: class_dict(cls))
MRO = Access(lambda cls, key: cls.__mro__, label=".__bases__")
CLASS_NAME = Access(lambda cls, name: vars(cls).get(name, MISSING), _put_on_class, ".{key}")
CONTENTS = Access(contents, refill, copies=True)
ITEMS = Access(contents, copies=True)
"""Of a container that can't change."""
REFERENT = Access(lambda reference, key: reference())
PROXY_REFERENT = Access(lambda proxy, key: proxy.__repr__.__self__)
HELD = Access(_held_by, copies=True)
BUFFER = Access(lambda holder, key: memoryview(holder).tobytes())
MEMO = Access(memo_of, label="'s cache")
LOG_LEVEL = Access(lambda log, key: -1 if log.disabled else max(log.getEffectiveLevel(), log.manager.disable + 1))
PROXIED = Access(lambda proxy, key: gc.get_referents(proxy)[0])
"""The mapping behind a `MappingProxyType`."""
STATE = Access(_get_state, _put_state)
WHOLES = (CONTENTS, STATE)
"""These copy all that an object holds, so a guard reads them only if the function did."""
CONTEXT = Access(lambda variable, key: variable.get(MISSING), _put_context)


def is_entry(how: Access) -> bool:
    """Whether such a place is a key of a dict, or of the dict behind a class."""
    return how.get is NAME.get or how is CLASS_NAME
