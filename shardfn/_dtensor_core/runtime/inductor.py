"""A local program through Inductor: one graph for each distinct stretch of its steps.

Each start and wait is an opaque custom op that runs the backend's own transfer. A token passes from each to the next,
which keeps their order the same on all ranks whatever Inductor does with the rest.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from shardfn._dtensor_core.host import dispatcher, inductor, operators, parallel_errors
from shardfn._dtensor_core.lowering.partition import storages
from shardfn._dtensor_core.lowering.schedule import is_barrier
from shardfn._dtensor_core.lowering.steps import Nested, Partitioned, Reshard, Slot, Start, Step, Wait
from shardfn._dtensor_core.lowering.stretches import has_nothing_to_fuse, stands_alone, stretches_of, structure
from shardfn._dtensor_core.rules import scalars
from shardfn._dtensor_core.rules.call import Call, filled
from shardfn._dtensor_core.runtime import fusible, progress
from shardfn._dtensor_core.runtime.backends.base import Backend, Blocks, Finish
from shardfn._dtensor_core.runtime.emit import emit
from shardfn._dtensor_core.runtime.native.control import RegionWriter
from shardfn._dtensor_core.runtime.native.listing import Listing
from shardfn._dtensor_core.runtime.native.running import can_be_native, native_runner
from shardfn._dtensor_core.runtime.regions import Run, empty_blocks, region_runner
from shardfn._dtensor_core.runtime.tracebacks import origin_of, point_at

_COUNT_FROM_THE_START = {
    *("index_select", "index_add", "index_copy", "index_reduce"),
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
}
"""The ops on `(x, dim, index, ...)` that take no negative index."""


def _regrouped(flat: Sequence[Tensor], counts: Sequence[int]) -> list[Blocks]:
    rest = iter(flat)
    return [list(itertools.islice(rest, count)) for count in counts]


class _Channel:
    """One bucket's transfer, and its pending finish."""

    def __init__(self, backend: Backend, bucket: Sequence[Reshard]) -> None:
        self.backend, self.bucket, self.transfer = backend, bucket, backend.transfer(bucket)
        self.counts = [len(backend.points(step.move.source.axes)) for step in bucket]
        self.finish: Finish | None = None

    def empty_results(self) -> list[Blocks]:
        return [empty_blocks(self.backend, step.makes[0]) for step in self.bucket]


_channels: weakref.WeakValueDictionary[int, _Channel] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _start(token: Tensor, blocks: list[Tensor], number: int) -> Tensor:
    channel = _channels[number]
    channel.finish = channel.transfer(*_regrouped(blocks, channel.counts))
    return torch.empty_like(token)


def _own(block: Tensor) -> Tensor:
    """Inductor takes what arrives to own its memory, from the first byte."""
    return block.clone() if block.untyped_storage().nbytes() != block.nbytes else block


def _wait(token: Tensor, blocks: list[Tensor], number: int) -> list[Tensor]:
    """It takes the blocks again so that Inductor leaves their memory alone until now."""
    channel = _channels[number]
    finish, channel.finish = channel.finish, None
    assert finish is not None
    return [torch.empty_like(token), *(_own(block) for held in finish() for block in held)]


_calls: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()


def _call(written: list[Tensor], read: list[Tensor], number: int) -> None:
    """A fused optimiser's kernel. Inductor has none to gain from, and lacks shape functions for some."""
    call, own, others = _calls[number], iter(written), iter(read)
    operands = [next(own if at in call.writes else others) for at in range(len(call.operands))]
    operators.kernel(call.op)(*filled(call.args, operands), **filled(call.kwargs, operands))


_library = torch.library.Library("shardfn", "DEF")
_library.define("start(Tensor token, Tensor[] blocks, int number) -> Tensor")
_library.define("wait(Tensor token, Tensor[] blocks, int number) -> Tensor[]")
_library.define("call(Tensor(a!)[] written, Tensor[] read, int number) -> ()")
_library.impl("call", _call, "CompositeExplicitAutograd")
_library.impl("start", _start, "CompositeExplicitAutograd")
_library.impl("wait", _wait, "CompositeExplicitAutograd")
torch.library.register_fake("shardfn::call", lambda written, read, number: None, lib=_library)
torch.library.register_fake("shardfn::start", lambda token, blocks, number: torch.empty_like(token), lib=_library)
torch.library.register_fake(
    "shardfn::wait",
    lambda token, blocks, number: [torch.empty_like(token), *itertools.chain(*_channels[number].empty_results())],
    lib=_library,
)


class _Opaque:
    """A backend whose transfers are the two custom ops, or with `in_line` the copies and sums of one process."""

    def __init__(self, backend: Backend, in_line: bool) -> None:
        self.backend, self.points, self.index = backend, backend.points, backend.index
        self.gpu_at, self.in_line = backend.gpu_at, in_line
        self.channels: list[_Channel] = []
        self.calls: list[Call] = []
        self.token: Tensor | None = None

    def form(self, call: Call) -> Callable[..., Any] | None:
        if not scalars.is_fused_optimizer(call.op):
            return scalars.on_tensors(call)
        _calls[number := next(_numbers)] = call
        self.calls.append(call)

        def opaque(*operands: Tensor) -> None:
            read = [operand for at, operand in enumerate(operands) if at not in call.writes]
            torch.ops.shardfn.call([operands[at] for at in sorted(call.writes)], read, number)

        return opaque

    def transfer(self, bucket: Sequence[Reshard]) -> Callable[..., Finish]:
        is_halo = all(step.move.target.has_window for step in bucket)
        if self.in_line or (self.backend.mesh.own_point is None and is_halo):
            return self.backend.transfer(bucket)  # in one process a halo is only indexing, and fuses with its reader
        number, ops = next(_numbers), torch.ops.shardfn
        _channels[number] = channel = _Channel(self.backend, bucket)
        self.channels.append(channel)

        def start(*values: Blocks) -> Finish:
            blocks = list(itertools.chain(*values))
            self.token = ops.start(self.token, blocks, number)

            def finish() -> list[Blocks]:
                self.token, *results = ops.wait(self.token, blocks, number)
                return _regrouped(results, [len(self.points(step.move.target.axes)) for step in bucket])

            return finish

        return start


class _Alone:
    """A backend for a rank that runs steps without its peers. Zeros stand for what they would send."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.points, self.index = backend, backend.points, backend.index
        self.gpu_at, self.empty = backend.gpu_at, backend.empty

    def transfer(self, bucket: Sequence[Reshard]) -> Callable[..., Finish]:
        def finish() -> list[Blocks]:
            return [[block.zero_() for block in empty_blocks(self.backend, step.makes[0])] for step in bucket]

        return lambda *values: finish


def _find_line(
    error: Exception,
    backend: Backend,
    steps: Sequence[Step],
    inputs: Sequence[Slot | None],
    values: Sequence[Blocks | None],
) -> None:
    """A fused kernel belongs to many lines. To tell which one has failed, run the steps again without Inductor."""
    owners, is_alone = storages(steps), backend.mesh.own_point is not None
    targets = (step.ins[at] for step in steps for at in getattr(step, "written", ()))
    written = {owners.get(slot, slot) for slot in targets}
    try:
        if not isinstance(error, torch.OutOfMemoryError):  # which would come at another line
            own = [
                [b.clone() for b in held] if held and slot in written else held for slot, held in zip(inputs, values)
            ]
            emit(_Alone(backend) if is_alone else backend, steps, inputs, [])(own)  # type: ignore[arg-type]
    except Exception as again:
        if (origin := origin_of(again)) and not isinstance(again, torch.OutOfMemoryError):
            point_at(error, origin, error.__traceback__)
            how = ", and with zeros for what other ranks send" * is_alone
            error.add_note(f"Run again without Inductor{how}, that line raises {type(again).__name__}: {again}")
            return
    error.add_note("shardfn: raised by compiled code. For the line that it comes from, leave out compile=True.")


def _cache_tag(channels: Sequence[_Channel]) -> str:
    """What the compiled code depends on and Inductor's key for its cache on disk leaves out.

    Code made for one width of CPU vectors is silently wrong on another, and nodes may share a cache folder. Kernels
    that are made outside `parallel_errors.kept` are not ours to take.
    """
    with dispatcher.as_from_the_top(), dispatcher.fake_mode():
        blocks = [block for channel in channels for held in channel.empty_results() for block in held]
    results = [(block.shape, block.stride(), block.dtype, block.device) for block in blocks]
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{torch.compiler.config.cache_key_tag} {parallel_errors.__name__} {vectors} {results}"


def _real(fake: Tensor) -> Tensor:
    block = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return dispatcher.with_lazy_bits(block, fake.is_conj(), fake.is_neg())


def _refuse_negative_indices(module: torch.fx.GraphModule) -> None:
    """Inductor counts them from the end even where torch raises. There they are made too large, which it checks."""
    graph, aten = module.graph, torch.ops.aten
    for node in list(graph.nodes):
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        if node.target is aten.embedding.default:  # in torch 2.11
            dim, position = 0, 1
        elif name.removesuffix("_") in _COUNT_FROM_THE_START and node.target.namespace == "aten":
            dim, position = node.args[1], 2
        else:
            continue
        size, index = (node.args[0].meta["val"].shape or [1])[dim], node.args[position]
        with graph.inserting_before(node):
            is_negative = graph.call_function(aten.lt.Scalar, (index, 0))
            node.update_arg(position, graph.call_function(aten.masked_fill.Scalar, (index, is_negative, size)))
    module.recompile()


def _one_graph(
    backend: Backend,
    steps: Sequence[Step],
    inputs: Sequence[Slot | None],
    outputs: Sequence[Slot | None],
    listing: Listing | None,
) -> Callable[..., Any]:
    with dispatcher.without_dispatch_modes():
        opaque = _Opaque(backend, in_line=listing is not None)
        run = emit(opaque, steps, inputs, outputs, for_compiler=opaque.form)  # type: ignore[arg-type]
        token, tag = torch.empty(1, device=backend.device), _cache_tag(opaque.channels)
    counts = [[len(backend.points(slot.layout.axes)) if slot else 0 for slot in slots] for slots in (inputs, outputs)]
    by_strides: dict[tuple[Any, ...], Callable[..., Sequence[Tensor]]] = {}

    def flat(token: Tensor, *blocks: Tensor) -> list[Tensor]:
        opaque.token = token
        results = run(_regrouped(blocks, counts[0]))
        return [opaque.token, *(block for held in results for block in held or ())]

    def compiled_for(blocks: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        examples = [token, *(_real(block) if listing else block.detach() for block in blocks)]
        tagged = torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
        with progress.doing("Compiling with Inductor"), dispatcher.as_from_the_top(), torch.no_grad(), tagged:
            forms = fusible.IN_NATIVE_LOOPS if listing else fusible.EVERYWHERE
            graph = make_fx(flat, forms, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
            _refuse_negative_indices(graph)
            with parallel_errors.kept:
                if listing:
                    return inductor.with_noted_kernels(listing.kernel, graph, examples)
                return dispatcher.inductor(graph, examples)

    def call(values: Sequence[Blocks | None]) -> list[Blocks]:
        blocks = [block for held in values for block in held or ()]
        if (strides := tuple((block.stride(), block.device) for block in blocks)) not in by_strides:
            with dispatcher.without_dispatch_modes():
                by_strides[strides] = compiled_for(blocks)
        return _regrouped(by_strides[strides](token, *blocks)[1:], counts[1])

    return call


class _Compiler:
    """Makes the stretches of one program runnable. Those of one structure share their compiled graph.

    With a `listing` they take fake tensors, and add their lines to it.
    """

    def __init__(self, backend: Backend, listing: Listing | None) -> None:
        self.backend, self.listing = backend, listing
        self.graphs: dict[Hashable, Run] = {}

    def graph(self, steps: Sequence[Step], inputs: Sequence[Slot | None], outputs: Sequence[Slot | None]) -> Run:
        if (key := structure(steps, inputs, outputs)) not in self.graphs:
            self.graphs[key] = _one_graph(self.backend, steps, inputs, outputs, self.listing)
        backend, run = self.backend, self.graphs[key]

        def call(values: list[Any]) -> list[Blocks]:
            try:
                return run(values)
            except Exception as error:
                _find_line(error, backend, steps, inputs, values)
                raise

        return run if self.listing else call

    def region(self, step: Nested) -> Run:
        """A loop is native if it can be. Otherwise Python runs it, as it does a branch, around compiled bodies."""
        backend = self.backend

        def body(listing: Listing | None, program: Partitioned) -> Run:
            return compiled(backend, *program, listing)

        if self.listing:
            return partial(RegionWriter(self.listing, backend, body).write, step)
        by_trips = cache(partial(region_runner, backend, step, lambda program, _: body(None, program)))
        return native_runner(backend, step, body, by_trips) if can_be_native(backend, step) else by_trips()

    def stretch(self, steps: Sequence[Step], needed: set[Any]) -> tuple[Callable[..., Any], list[Any], list[Any]]:
        """A function, what it takes, and what it gives of the `needed` values. A `Start` stands for its transfer."""
        first, is_alone = steps[0], len(steps) == 1
        if isinstance(first, Nested):
            return self.region(first), list(first.reads), list(first.makes)
        if is_alone and isinstance(first, Start):
            start = self.backend.transfer(first.bucket)
            return lambda values: [start(*values)], list(first.reads), [first]
        if is_alone and isinstance(first, Wait):
            return lambda pending: [list(map(_own, held)) for held in pending[0]()], [first.start], list(first.makes)
        made = dict.fromkeys(slot for step in steps for slot in step.makes)
        ins = list(dict.fromkeys(slot for step in steps for slot in step.reads if slot not in made))
        outs = [slot for slot in made if slot in needed]
        if not self.listing and (is_barrier(first, compile=True) or has_nothing_to_fuse(steps)):
            return emit(self.backend, steps, ins, outs), ins, outs
        return self.graph(steps, ins, outs), ins, outs


def compiled(
    backend: Backend,
    steps: Sequence[Step],
    inputs: Sequence[Slot | None],
    outputs: Sequence[Slot | None],
    listing: Listing | None = None,
) -> Callable[..., Any]:
    """As `emit`."""
    compiler, stretches = _Compiler(backend, listing), stretches_of(steps, outputs)
    if len(stretches) == 1 and not stands_alone(stretches[0]):
        return compiler.graph(steps, inputs, outputs)
    needed: set[Any] = set(outputs)
    runs = []
    for stretch in reversed(stretches):
        run, ins, outs = compiler.stretch(stretch, needed)
        runs.append((run, ins, outs, {*ins, *outs} - needed))
        needed.difference_update(outs)
        needed.update(ins)

    def call(values: Sequence[Blocks | None]) -> list[Blocks | None]:
        held: dict[Any, Any] = dict(zip(inputs, values))
        for run, ins, outs, dead in reversed(runs):
            held.update(zip(outs, run([held[slot] for slot in ins])))
            for slot in dead:
                del held[slot]
        return [held[slot] if slot else None for slot in outputs]

    return call
