"""Keeping everyone else out while a function is traced or run again.

Its tensors are then stand-ins, and what it does to Python state is about to be undone. So other threads' calls wait,
and so do signal handlers and the finalizers of older garbage, which would pass for the function's own doing.
"""

import contextlib
import gc
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import attrs
from torch import Tensor

from shardfn._dtensor_core.guards.events import unwatched
from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.host.patches import Shared
from shardfn.errors import ShardingError

_PATIENCE = 2.0
"""Threads that have stood at one instruction for so many seconds may be waiting for the one that waits for them."""
_SIGNALS = sorted(map(int, signal.valid_signals()))


@attrs.define(eq=False)
class _Caller:
    """A thread, with the backward passes that it starts."""

    thread: int
    swapped: list[int] = attrs.Factory(list)
    """The `id`s of the tensors that are stand-ins now."""


_caller = PassLocal[_Caller | None]("caller", None)
_lock = threading.RLock()
_changed = threading.Condition(_lock)
_calling: set[_Caller] = set()
_tracing: set[_Caller] = set()
_about_to_trace: set[_Caller] = set()


def _me() -> _Caller:
    if (me := _caller.get()) is None:
        _caller.set(me := _Caller(threading.get_ident()))
    return me


def _wait_for(others: Callable[[], set[_Caller]]) -> None:
    """Until there are none, or none of them moves. The caller holds `_lock`."""
    last, since = None, 0.0
    while waited_for := others():
        frames = sys._current_frames()
        positions = {(each, frame.f_code, frame.f_lasti) for each in waited_for if (frame := frames.get(each.thread))}
        if positions != last:
            last, since = positions, time.monotonic()
        if not positions or time.monotonic() - since > _PATIENCE:
            return
        _changed.wait(_PATIENCE / 50)


def _leave(group: set[_Caller], me: _Caller) -> None:
    with unwatched(), _lock:
        group.discard(me)
        if group is _tracing or _about_to_trace:  # nobody else waits for a call
            _changed.notify_all()


class calling:
    """A context for a call, which may run beside other threads' calls, and not beside their traces."""

    def __enter__(self) -> None:
        self._me = me = _me()
        self._is_outermost = me not in _calling and me not in _tracing
        if self._is_outermost:
            with unwatched(), _lock:
                if _tracing or _about_to_trace:
                    _wait_for(lambda: _tracing | _about_to_trace)
                _calling.add(me)

    def __exit__(self, *error: object) -> None:
        if self._is_outermost:
            _leave(_calling, self._me)


def wait_for_traces(tensors: Iterable[Tensor]) -> None:
    """Within a call, before it uses these tensors. A trace may have begun while the call stood still."""
    if _tracing and (me := _me()) not in _tracing:
        with unwatched(), _lock:
            _wait_for(lambda: _tracing - {me})
        for tensor in tensors:
            check_is_free(tensor, me)


def check_is_free(tensor: Tensor, me: _Caller) -> None:
    if any(other is not me and id(tensor) in other.swapped for other in list(_tracing)):
        raise ShardingError(
            f"Another thread is tracing a function that uses this tensor of shape {tuple(tensor.shape)}, and stands "
            "still, perhaps for a lock that this thread holds. Release the lock before this call, or make that "
            "function's first call before the threads start."
        )


@contextlib.contextmanager
def swapping(tensor: Tensor) -> Iterator[None]:
    check_is_free(tensor, me := _me())
    me.swapped.append(id(tensor))
    try:
        yield
    finally:
        me.swapped.pop()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    if (me := _me()) in _tracing:
        yield
        return
    was_calling = me in _calling
    with contextlib.ExitStack() as stack:
        with unwatched():
            with _lock:
                _leave(_calling, me)
                _about_to_trace.add(me)
                try:
                    _wait_for(lambda: _calling | _tracing)
                finally:
                    _about_to_trace.remove(me)
                    _calling.update([me] * was_calling)
                stack.enter_context(deferred := contextlib.ExitStack())  # what was put off runs once others may go on
                stack.callback(_leave, _tracing, me)
                _tracing.add(me)
            deferred.enter_context(_finalizers_deferred)
            deferred.enter_context(_signals_deferred())
        yield


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C still interrupts, unless the program handles it itself."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    handlers = {n: each for n, each in handlers.items() if callable(each) and each is not signal.default_int_handler}
    arrived: list[tuple[int, FrameType | None]] = []
    is_open = True

    def put_off(number: int, frame: FrameType | None) -> None:
        if is_open:
            arrived.append((number, frame))
        else:  # the function has kept this one, to put it back later
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, put_off)
        yield
    finally:
        with unwatched():
            for number in [number for number in handlers if signal.getsignal(number) is put_off]:
                signal.signal(number, handlers[number])
            is_open = False
            while arrived:
                put_off(*arrived.pop(0))


@contextlib.contextmanager
def _collector_held() -> Iterator[None]:
    """A collection that the function asks for spares everything, and is made up for afterwards."""
    was_enabled, spared = gc.isenabled(), list[Any]()

    def spare(phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"]:
            spared[:] = gc.get_objects()

    gc.disable()
    gc.callbacks.append(spare)
    try:
        yield
    finally:
        gc.callbacks.remove(spare)
        if was_enabled:
            gc.enable()
        if spared:
            spared.clear()
            gc.collect()


_finalizers_deferred = Shared(_collector_held)
