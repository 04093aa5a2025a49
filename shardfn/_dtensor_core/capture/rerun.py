"""Running a function again as it ran before: with the Python state that it read then, and on other tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from shardfn._dtensor_core.capture import exclusion, swapping
from shardfn._dtensor_core.capture.trace import Trace, is_traced, running_trace
from shardfn._dtensor_core.guards.reads import Reads, Values
from shardfn._dtensor_core.host import ambient, dispatcher, functorch
from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.tensor.surroundings import current_tracer
from shardfn.errors import ShardingError

_Reentry = Callable[[], contextlib.AbstractContextManager[None]]
_active = PassLocal[tuple[_Reentry, ...]]("reruns", ())


class Rerun:
    """`places` hold the tensors that a rerun replaces. The places from `last` on are left as they are.

    A tensor that is only a direct argument is not kept, so that it is saved, offloaded and freed as autograd decides.
    """

    def __init__(self, reads: Reads, values: Values, places: Sequence[int], last: int | None = None) -> None:
        self._reads, self._places, self._last = reads, places, last
        self._autocast = ambient.autocast_state()
        direct = {id(root) for root in values[0] if isinstance(root, Tensor) and not swapping.users_attributes(root)}
        if direct:
            direct.difference_update(map(id, (values[at] for at in reads.indirect)))
        self._roots_at = {
            place: [index for index, root in enumerate(values[0]) if root is values[place]]
            for place in places
            if id(values[place]) in direct
        }
        self.values = list(values)
        self._set_roots(self.values, dict.fromkeys(self._roots_at))

    def _set_roots(self, values: Values, tensors: dict[int, Tensor | None]) -> None:
        roots = list(values[0])
        for place, tensor in tensors.items():
            for index in self._roots_at[place]:
                roots[index] = values[self._reads.root_places[index]] = tensor
        values[0] = tuple(roots)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with exclusion.alone(), self._reads.restored(self.values, self._last):
            yield

    def has_later_changes(self) -> bool:
        """Whether one of the places from `last` on holds something else now."""
        return self._last is not None and bool(self._reads.changes(self.values, self._last))

    @contextlib.contextmanager
    def entered(self, tensors: Sequence[Tensor]) -> Iterator[Values]:
        """Yields the values of the places, the first of which is the roots. What the block changes is undone."""
        given = dict(zip(reversed(self._places), reversed(tensors)))
        values = list(self.values)
        self._set_roots(values, {place: given[place] for place in self._roots_at})
        swaps = [(values[at], new) for at, new in given.items() if at not in self._roots_at and new is not values[at]]
        swaps = [(tensor, _view(new)) for tensor, new in swaps]  # `new` may itself be swapped meanwhile

        @contextlib.contextmanager
        def reentry() -> Iterator[None]:
            with self.restored(), all_swapped(swaps):
                yield

        with reentry(), reenterable(reentry), ambient.autocast(self._autocast):
            yield values


def _view(tensor: Tensor) -> Tensor:
    return functorch.unlifted(tensor.view_as(tensor), tensor)


def _alias(tensor: Tensor) -> Tensor:
    """In a trace it adds no node, since the body that is being recorded may have no way to read the tensor."""
    trace, tensor = current_tracer(), functorch.unboxed(tensor)
    is_own = isinstance(trace, Trace) and is_traced(tensor, trace.graph)
    return functorch.unlifted(running_trace().snapshots([tensor])[0], tensor) if is_own else _view(tensor)


@contextlib.contextmanager
def all_swapped(swaps: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Each tensor becomes a new alias of the other, since a checkpoint may have saved that one as an argument."""
    with contextlib.ExitStack() as stack:
        for tensor, other in swaps:
            alias = _alias(other)
            try:
                with dispatcher.without_function_modes():  # or an enclosing run would take the swap for a use
                    stack.enter_context(swapping.swapped(tensor, alias))
            except swapping.CannotSwap:
                raise ShardingError(
                    f"This derivative runs the function again, which can't be done: its tensor of shape "
                    f"{tuple(tensor.shape)} has retain_grad(). Pass that tensor as an argument of its own."
                ) from None
        yield


def reenterable(reentry: _Reentry) -> contextlib.AbstractContextManager[None]:
    """A checkpoint that is made in this block enters `reentry()` when it runs its function again."""
    return _active.holding((*_active.get(), reentry))


def in_present_reruns(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, to be called later, as a checkpoint is, with the state and the tensors that the reruns give it now."""
    present = _active.get()

    def again(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for reentry in present:
                if reentry not in _active.get():
                    stack.enter_context(reentry())
                    stack.enter_context(reenterable(reentry))
            return fn(*args, **kwargs)

    return again if present else fn
