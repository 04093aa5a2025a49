"""Closure conversion: running a function once to find what it uses, so that it can run again on other tensors."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardfn._dtensor_core.capture import exclusion, origins, swapping
from shardfn._dtensor_core.capture.rerun import Rerun, all_swapped, reenterable
from shardfn._dtensor_core.capture.trace import Untraceable, current_scope, is_traced, running_trace
from shardfn._dtensor_core.guards.events import unwatched
from shardfn._dtensor_core.guards.watcher import Watcher
from shardfn._dtensor_core.host import autograd, dispatcher, functorch, trees
from shardfn._dtensor_core.host.ambient import RandomState
from shardfn._dtensor_core.host.history import reached_by_gradients
from shardfn._dtensor_core.host.origin import is_library_file
from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.primitives import effects
from shardfn._dtensor_core.primitives.placement import carries_gradient, tensors_in
from shardfn._dtensor_core.tensor.surroundings import current_tracer

StandIn = Callable[[Tensor], Tensor | None]
"""Gives the tensor that takes another's place while the function runs, or `None` to leave it as it is."""

_SMALL = 1 << 16
"""Closed-over state with no more elements, such as a batch norm's, can be copied in case the function updates it."""


def _version(tensor: Tensor) -> int:
    return autograd.version(functorch.unwrapped(tensor))


def _is_small_state(tensor: Tensor) -> bool:
    if tensor.requires_grad or isinstance(tensor, nn.Parameter) or functorch.is_transform_wrapper(tensor):
        return False
    return tensor.numel() <= _SMALL and not (functorch.forward_mode_active() and functorch.has_tangent(tensor))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not nn.parameter.is_lazy(tensor)


def _viewing(result: Any, swapped: set[int]) -> Any:
    """`result` with views in place of the objects that are about to be swapped back."""
    if swapped.isdisjoint(map(id, trees.leaves(result))):
        return result
    return trees.map_only(Tensor, lambda leaf: leaf.view_as(leaf) if id(leaf) in swapped else leaf, result)


def _is_called_by_user() -> bool:
    """Whether the op that a function mode has got is in the user's own code. torch reads flags only to pick kernels."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame is not None and not is_library_file(frame.f_code.co_filename)


class _Uses(TorchFunctionMode):
    """Notes which of the expected tensors a function uses, and whether it uses an older one that needs a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.start, self.tracer = autograd.next_autograd_number(), current_tracer()
        self._scope = current_scope()
        self.expected: set[int] = set()
        self.depths: dict[int, int] = {}
        """By its `id`, how many swaps a tensor was under when it was met. Under more, it stands for another one."""
        self.used: set[int] = set()
        self.copies: dict[int, Tensor | None] = {}
        """The tensors to copy before their first use, by `id`."""
        self.gradients: list[tuple[list[Tensor], list[Tensor]]] = []
        """For each gradient that the function takes, its inputs, and its outputs if they are an older pullback's."""
        self.uses_grads = self.uses_unexpected = self.reads_requires_grad = False

    def _note(self, layer: Tensor) -> None:
        if id(layer) in self.depths and swapping.depth(layer) > self.depths[id(layer)]:
            return
        if id(layer) in self.expected:
            # A copy that is made in the body of a loop is of no use outside it, and a body writes no closure.
            if self.copies.get(id(layer), layer) is None and current_scope() == self._scope:
                self.copies[id(layer)] = functorch.unwrapped(layer.clone())  # it outlives the transform that wraps it
            self.used.add(id(layer))
        elif layer.requires_grad and torch.is_grad_enabled():
            self.uses_unexpected |= layer.grad_fn is None or autograd.autograd_number(layer.grad_fn) < self.start

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if current_tracer() is not self.tracer:  # a `shard`ed function is being traced, on stand-ins
            return func(*args, **(kwargs or {}))
        with dispatcher.without_function_modes():  # or the modes of enclosing runs would look at these looks
            for tensor in tensors_in((args, *(kwargs or {}).values())):
                for layer in functorch.layers(tensor):
                    self._note(layer)
        name = getattr(func, "__name__", "")
        if func is torch.autograd.grad:
            with dispatcher.without_function_modes():
                outputs, inputs = list(tensors_in(args[:1])), list(tensors_in(args[1:2]))
                is_older = self.expected.issuperset(map(id, outputs)) and all(map(origins.is_stand_in, inputs))
            self.gradients.append((inputs, outputs if is_older else []))
        else:
            name = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
            self.uses_grads |= name in ("backward", "grad")
            self.reads_requires_grad |= name in ("requires_grad", "grad_fn", "is_leaf") and _is_called_by_user()
        result = func(*args, **(kwargs or {}))
        with dispatcher.without_function_modes():
            if isinstance(result, Tensor) and result.requires_grad and result.is_leaf:
                self.expected.add(id(result))  # made here, for a derivative of the function's own
        return result


_running = PassLocal[tuple[tuple[_Uses, Watcher], ...]]("closure conversions", ())


def new_leaf(tensor: Tensor) -> Tensor:
    """Tell the functions that are being run of a leaf that the engine has made within them, unseen by any mode."""
    for uses, _ in _running.get():
        uses.expected.add(id(tensor))
    return tensor


def meet_older(tensors: Sequence[Tensor], made_at: int, is_used: bool = False) -> None:
    """Tell the functions that are being run of tensors that an older graph holds, which has that autograd number."""
    for uses, watcher in _running.get():
        if made_at < uses.start and uses.tracer is current_tracer() and current_scope():
            with unwatched(), dispatcher.without_function_modes():
                for tensor in tensors:
                    watcher.meet(tensor)
                    uses.used.update([id(functorch.unwrapped(tensor))] if is_used else [])


class _Run:
    """The watcher's client. It keeps what the function meets, and swaps in the stand-ins."""

    def __init__(self, arguments: Sequence[Tensor], stand_in: StandIn | None, copies_state: bool) -> None:
        self._arguments, self._stand_in, self._copies_state = set(map(id, arguments)), stand_in, copies_state
        self.uses, self.random, self.undo = _Uses(), RandomState(), contextlib.ExitStack()
        self.met: dict[int, Tensor] = {}
        self.versions: dict[int, int] = {}
        self.swaps: list[tuple[Tensor, Tensor]] = []
        self.meets_iterator = False

    def meet_tensor(self, tensor: Tensor, place: int) -> None:
        if self._is_left_over(tensor) or not _is_dense(tensor):
            return
        if self._stand_in and (other := self._stand_in(tensor)) is not None:
            self.undo.enter_context(swapping.swapped(tensor, other))
            self.swaps.append((tensor, other))
        self.met[place], self.versions[place] = tensor, _version(tensor)
        self.uses.expected.update(map(id, functorch.layers(tensor)))
        self.uses.depths[id(tensor)] = swapping.depth(tensor)
        if self.is_argument(place):
            self.uses.used.add(id(functorch.unwrapped(tensor)))
        elif self._copies_state and _is_small_state(tensor):
            self.uses.copies[id(tensor)] = None

    def _is_left_over(self, tensor: Tensor) -> bool:
        """Whether it is of an earlier trace, as in the cells of an older function with the same code."""
        if not is_traced(tensor) or self.uses.tracer is None or self.uses.tracer is not current_tracer():
            return False
        return not is_traced(tensor, running_trace().graph)

    def meet_generator(self, generator: torch.Generator) -> None:
        self.random.include(generator)

    def meet_iterator(self, place: int) -> None:
        self.meets_iterator = True
        if self._stand_in:  # a run on stand-ins must not use up its items
            raise Untraceable("it reaches an iterator")

    def on_seeding(self, generator: torch.Generator, method: str) -> None:
        """Every run seeds it again."""

    def is_argument(self, place: int) -> bool:
        return id(self.met[place]) in self._arguments

    def used(self, result: Any) -> list[int]:
        """The places of the tensors that ops took, or that gradients reach: no mode sees a Function's operands."""
        results = [leaf for leaf in trees.leaves(result) if isinstance(leaf, Tensor)]
        reached = (*filter(carries_gradient, results), *reached_by_gradients(results, list(self.met.values())))
        used = self.uses.used.union(id(functorch.unwrapped(tensor)) for tensor in reached)
        return [place for place, tensor in self.met.items() if id(functorch.unwrapped(tensor)) in used]


class Closed:
    """Runs `fn(*args, **kwargs)` once, and finds the tensors and the Python state that it uses.

    `again(*tensors)` is then the same call as a pure function of other values for `tensors`: it sees Python state as
    this run found it, and leaves it unchanged. That is faithful unless there is an `obstacle`. It draws anew, or the
    same within `random.replayed()`. It keeps no tensor alive that is only an argument.

    `roots` are the user's objects, if `fn` is only the engine's wrapper around them. With `stand_in` the run leaves
    the tensors alone, and `undo` takes back the rest. With `copies_state`, it may update small buffers.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        roots: Sequence[Any] | None = None,
        stand_in: StandIn | None = None,
        copies_state: bool = False,
    ) -> None:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        arguments = [leaf for leaf in trees.leaves(given) if isinstance(leaf, Tensor)]
        self._run = run = _Run(arguments, stand_in, copies_state)
        self.random, self.met = run.random, run.met
        """`met` has every tensor that the function could reach, by its place in `watcher`."""
        self.watcher = Watcher((*given, *arguments, fn if roots is None else tuple(roots), effects.conditions()), run)
        with exclusion.alone() if stand_in else contextlib.nullcontext(), run.undo:
            self.result = self._watched(lambda: fn(*args, **kwargs), is_trial=stand_in is not None)
            with dispatcher.without_function_modes():  # an enclosing run would take these looks for uses
                used = run.used(self.result)
            copies = {at: copy for at in used if (copy := run.uses.copies.get(id(run.met[at]))) is not None}
            places = sorted((at for at in used if at not in copies), key=run.is_argument, reverse=True)
            self.writes = any(_version(run.met[at]) != run.versions[at] for at in places)
        self._stood_in = {id(tensor) for tensor, _ in run.swaps if current_scope()}
        inputs, kept_by_vjp = self._gradients_taken()
        places = [at for at in places if id(run.met[at]) not in kept_by_vjp]
        self.tensors = [run.met[at] for at in places]
        """The distinct tensors in the arguments, and then the `closure`."""
        self.closure = [run.met[at] for at in places if not run.is_argument(at)]
        self.differentiated_by = [x for x in self.tensors if id(x) in inputs]
        """Those by which the function itself takes a gradient, other than by a pullback that was made before it."""
        self.reads_requires_grad = run.uses.reads_requires_grad
        values = self.watcher.values
        self.assignments = self.watcher.effects()
        """The `changes`, and the writes that have left a place as it was but would not on another call."""
        self.changes = [change for change in self.assignments if change.value is not values[change.place]]
        self.obstacle = self._obstacle()
        """Completes "The function ...", or is empty."""
        rerun = Rerun(self.watcher.reads, values, [*places, *copies])
        swapped = set(map(id, self.tensors))
        announce = functools.partial(meet_older, self.closure, run.uses.start)
        self.again = _again(fn, len(args), list(kwargs), rerun, list(copies.values()), swapped, announce)

    def _gradients_taken(self) -> tuple[set[int], set[int]]:
        """The `id`s of the inputs of the function's own gradients, and of the outputs that an older `vjp` keeps.

        A rerun leaves the latter alone: only their history is used, and the pullback asks if they require a gradient.
        """
        own, kept_by_vjp = set[int](), set[int]()
        for inputs, outputs in self._run.uses.gradients:
            boxed = {id(output) for output in outputs if functorch.is_boxed(origins.origin(output))}
            if outputs and (boxed | self._stood_in).issuperset(map(id, outputs)):
                kept_by_vjp |= boxed
            else:
                own.update(map(id, inputs))
        return own, kept_by_vjp

    def hides_history(self, outside: Mapping[int, Tensor]) -> bool:
        """Whether a gradient of the function's own goes on beyond its `tensors`, where it can't be followed.

        It can from the stand-in of a tensor in a body's closure to that of another. `outside` has, by their `id`s,
        what the arguments stand for.
        """
        tensors, by = ([outside.get(id(x), x) for x in some] for some in (self.tensors, self.differentiated_by))
        unfollowed, lost = (
            [outside.get(id(x), x) for x in some if id(x) not in self._stood_in]
            for some in (self.tensors, self.differentiated_by)
        )
        return origins.leads_to(unfollowed, by) or origins.leads_to(tensors, lost)

    def _watched(self, call: Callable[[], Any], is_trial: bool) -> Any:
        run, watcher, swaps = self._run, self.watcher, self._run.swaps

        @contextlib.contextmanager
        def reentry() -> Iterator[None]:
            with exclusion.alone(), watcher.reads.restored(watcher.values), all_swapped(swaps):
                yield

        try:
            with (
                reenterable(reentry) if is_trial else contextlib.nullcontext(),
                _running.holding((*_running.get(), (run.uses, watcher))),
                watcher,
                run.uses,
            ):
                result = call()
        except BaseException as error:
            if is_trial:
                self.undo()
            if is_trial and isinstance(error, RuntimeError) and run.uses.gradients:  # stand-ins have no history
                raise Untraceable("a loop or branch may take a gradient through what was computed before it") from None
            raise
        return _viewing(result, {id(tensor) for tensor, _ in swaps})

    def _obstacle(self) -> str:
        uses = self._run.uses
        if self.watcher.unrepeatable:
            return f"calls {self.watcher.unrepeatable}"
        if self.writes:
            return "writes to one of its inputs"
        if uses.uses_grads and any(tensor.requires_grad for tensor in self.tensors):
            return "calls backward() or uses .grad"
        if self.hides_history({}):
            return "takes a gradient through what was computed before it"
        if uses.uses_unexpected:
            return "uses a tensor that can't be found from its closure"
        return "reaches an iterator" if self._run.meets_iterator else ""

    def undo(self) -> None:
        """Put Python state and the random generators back as the run found them."""
        self.watcher.effects()
        self.watcher.reads.undo(self.watcher.values)
        self.random.restore()


def _again(
    fn: Callable[..., Any],
    count: int,
    names: Sequence[str],
    rerun: Rerun,
    state: Sequence[Tensor],
    swapped: set[int],
    announce: Callable[[], None],
) -> Callable[..., Any]:
    had_grad, conditions = torch.is_grad_enabled(), effects.conditions()
    is_read_only = functorch.is_differentiating()

    def copied(tensor: Tensor) -> Tensor:
        return functorch.unlifted(tensor.clone(), tensor) if is_read_only else tensor.clone()

    def again(*tensors: Tensor, grad_enabled: bool = had_grad) -> Any:
        announce()  # a body that calls a pullback must meet the closure as it is, before it is swapped
        with (
            torch.set_grad_enabled(grad_enabled),
            rerun.entered([*tensors, *map(copied, state)]) as (roots, *_),
            effects.only_if(conditions),
        ):
            return _viewing(fn(*roots[:count], **dict(zip(names, roots[count:]))), swapped)

    return again
