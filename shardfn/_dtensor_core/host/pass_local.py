"""Variables that belong to a thread and to the backward passes that it starts.

On an accelerator torch runs a backward pass on a thread of its own, where a `threading.local` is empty. It does copy
its own thread-local state there, which has room for Python objects, so the values are kept in that.
"""

import ctypes
import sys
from typing import Any, Generic, TypeVar

import torch

_C: Any = torch._C
T = TypeVar("T")


def _stash_takes_reference() -> bool:
    """In torch 2.11 it keeps the caller's reference instead of making one, and so frees objects that are in use."""
    probe = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    before = sys.getrefcount(probe)
    _C._stash_obj_in_tls("shardfn.probe", probe)
    return sys.getrefcount(probe) == before


_STASH_TAKES_REFERENCE = _stash_takes_reference()


class PassLocal(Generic[T]):
    def __init__(self, name: str, default: T) -> None:
        self._key, self._default = f"shardfn.{name}", default

    def get(self) -> T:
        return _C._get_obj_in_tls(self._key) if _C._is_key_in_tls(self._key) else self._default

    def set(self, value: T) -> None:
        if _STASH_TAKES_REFERENCE:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        _C._stash_obj_in_tls(self._key, value)

    def holding(self, value: T) -> "_Holding[T]":
        """A context in which it has this value."""
        return _Holding(self, value)


class _Holding(Generic[T]):
    """Every call of a planned function enters one, so it does without `contextlib`'s generator."""

    def __init__(self, variable: PassLocal[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._previous = self._variable.get()
        self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        self._variable.set(self._previous)
