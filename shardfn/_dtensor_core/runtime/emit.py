"""Steps become one straight-line Python function on plain tensors, for the devices that this process holds."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import dispatcher, gpus, operators
from shardfn._dtensor_core.host.origin import Origin
from shardfn._dtensor_core.layout.blocks import Point, local_shape
from shardfn._dtensor_core.layout.layout import in_mesh_order
from shardfn._dtensor_core.lowering.draws_ahead import draws_ahead
from shardfn._dtensor_core.lowering.foreach import with_joined_lists
from shardfn._dtensor_core.lowering.reuse import reuse_memory
from shardfn._dtensor_core.lowering.steps import (
    Apply,
    Compute,
    Copy,
    Nested,
    Partitioned,
    Ragged,
    Reshard,
    Slot,
    Start,
    Step,
    Wait,
    out_variant,
    start_and_wait,
)
from shardfn._dtensor_core.rules.call import Call, Hole, ScalarHole
from shardfn._dtensor_core.rules.factors import bound_dims, factors_in
from shardfn._dtensor_core.rules.local_context import LocalContext
from shardfn._dtensor_core.rules.ops.primitives import same_block
from shardfn._dtensor_core.rules.ops.views import reshaped
from shardfn._dtensor_core.rules.rule import identity_of, no_addend
from shardfn._dtensor_core.runtime.backends.base import Backend
from shardfn._dtensor_core.runtime.backends.pieces import local_move
from shardfn._dtensor_core.runtime.ragged import runner
from shardfn._dtensor_core.runtime.regions import Run, in_groups, region_runner
from shardfn._dtensor_core.runtime.tracebacks import replace_frame

_PROGRAM = """\
def run(inputs, floats=()):
    try:
        {}
    except Exception as error:
        explain(error)
        raise
"""
_FIRST_LINE = 3
_ARITHMETIC = tuple(getattr(torch.ops.aten, name).Tensor for name in ("add", "sub", "mul", "div"))

CompilerForm = Callable[[Call], Callable[..., Any] | None]


def _filled(slot: Slot, shape: Sequence[int], value: float) -> Tensor:
    return slot.aval.block(shape).fill_(value)


def _copied(slot: Slot, block: Tensor) -> Tensor:
    return slot.aval.block(block.shape).copy_(block)


def _is_identity(call: Call) -> bool:
    """As `x.view_as(x)` is, by which tensors enter and leave a body."""
    return call.op is torch.ops.aten.view.default and call.results == call.operands


def _number_as_tensor(call: Call) -> Tensor | None:
    """The second operand of arithmetic with a Python float, as the tensor that a CPU's kernel makes of it each time.

    Only in these dtypes is the number rounded to the other operand's.
    """
    if call.op not in _ARITHMETIC or type(call.args[1]) is not float or type(call.args[0]) is not Hole:
        return None
    aval = call.operands[0]
    if aval.device.type != "cpu" or aval.dtype not in (torch.float32, torch.float64):
        return None
    with dispatcher.plain_torch():
        return torch.tensor(call.args[1], dtype=torch.float64, device="cpu").to(aval.dtype)


def _is_reshape(step: Step) -> bool:
    if not isinstance(step, Compute) or step.stage or not step.strategy.uses_local or _is_identity(step.strategy.call):
        return False
    factors = step.strategy.call.factors
    return factors.rule.local is reshaped and not factors.turn


class _Emitter:
    def __init__(self, backend: Backend, open_floats: bool, for_compiler: CompilerForm | None) -> None:
        self.backend, self.open_floats, self.for_compiler = backend, open_floats, for_compiler
        self.scope: dict[str, Any] = {}
        self.lines: list[str] = []
        self.numbers: dict[Any, int] = {}
        self.floats = 0
        self.shaped: set[Slot | None] = set()
        """The values whose blocks must have their own shapes. The others are only reshaped again."""

    def number(self, thing: Any) -> int:
        return self.numbers.setdefault(thing, len(self.numbers))

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{self.number(id(value))}"] = value
        return name

    def name(self, slot: Slot | None, point: Point) -> str:
        return f"v{self.number(slot)}_{self.backend.index(slot.layout.axes, point)}" if slot else "None"

    def names(self, slot: Slot) -> str:
        return "[" + ", ".join(self.name(slot, point) for point in self.backend.points(slot.layout.axes)) + "]"

    def argument(self, value: Any, operands: Sequence[str]) -> str:
        if isinstance(value, Hole):
            reads_number = type(value) is ScalarHole and not self.for_compiler
            return f"{operands[value.index]}.item()" if reads_number else operands[value.index]
        if type(value) in (list, tuple):
            return "(" + "".join(f"{self.argument(item, operands)}, " for item in value) + ")"
        if type(value) is float and self.open_floats:
            self.floats += 1
            return f"floats[{self.floats - 1}]"
        return repr(value) if value is None or type(value) in (int, bool) else self.constant(value)

    def pattern(self, returned: Any, results: Sequence[str]) -> str:
        if type(returned) in (list, tuple):
            return "[" + ", ".join(self.pattern(item, results) for item in returned) + "]"
        return results[returned.index] if isinstance(returned, Hole) else "_"

    def fill(self, slot: Slot, point: Point, value: float) -> str:
        return f"{self.function(partial(_filled, slot, local_shape(slot.layout, point), value), point)}()"

    def function(self, fn: Callable[..., Any], point: Point) -> str:
        return self.constant(gpus.on(self.backend.gpu_at(point), fn))

    def operands(self, step: Step, point: Point) -> list[str]:
        """With several GPUs, each is brought to the point's, or to that of one that is written or viewed."""
        names, gpu = [self.name(slot, point) for slot in step.ins], self.backend.gpu_at(point)
        if gpu is None:
            return names
        staying = step.written if isinstance(step, Compute) else ()
        if not staying and step.aliases and step.ins[0] and step.ins[0].layout.axes == step.makes[0].layout.axes:
            staying = (0,)
        bring = self.constant(gpus.moved if self.for_compiler else gpus.as_operand)
        there = f"{names[staying[0]]}.device" if staying else self.constant(gpu)
        return [f"{bring}({there}, {x})" if step.ins[at] and at not in staying else x for at, x in enumerate(names)]

    def compute(self, step: Compute, point: Point, results: Sequence[str]) -> None:
        strategy, stage, call = step.strategy, step.stage, step.strategy.call
        ctx = LocalContext(strategy, point)
        rule = call.factors.rule
        ins = self.operands(step, point)
        if stage:
            if ctx.is_empty_on(
                {*(rule.across if stage.over is None else stage.over), *factors_in(bound_dims(stage.dims))}
            ):
                self.lines.append(
                    f"{results[0]} = {self.fill(step.makes[0], point, identity_of(stage.combine, stage.dtype))}"
                )
                return
        elif rule.local is same_block or _is_identity(call):
            self.lines.append(f"{results[0]} = {ins[0]}")
            return
        else:
            self.lines += [f"{result} = {ins[index]}" for result, index in zip(results, call.writes)]
            if ctx.idle:
                fresh = list(zip(results, step.outs))[len(call.writes) :]
                self.lines += [
                    f"{result} = {self.fill(slot, point, no_addend(slot.aval.dtype))}" for result, slot in fresh if slot
                ]
                return
        if self.for_compiler and (form := self.for_compiler(call)):
            self.lines.append(f"{'_' if call.writes else results[0]} = {self.function(form, point)}({', '.join(ins)})")
            return
        if _is_reshape(step):
            reshape = f"{ins[0]}.reshape({', '.join(str(int(size)) for size in ctx.shape) or '()'})"
            self.lines.append(f"{results[0]} = {reshape if step.makes[0] in self.shaped else ins[0]}")
            return
        self.floats = 0
        args = [self.argument(value, ins) for value in call.args]
        args += [f"{name}={self.argument(value, ins)}" for name, value in call.kwargs.items()]
        if not (self.open_floats or self.for_compiler or stage) and (number := _number_as_tensor(call)) is not None:
            args[1] = self.constant(number)
        local = rule.local if strategy.uses_local else None
        fn: Callable[..., Any] | None = stage.fn if stage else local
        if fn:
            in_turn = f".in_turn({ins[len(call.operands) - 1]})" if call.factors.turn else ""
            args = [self.constant(ctx) + in_turn, *ins[len(call.operands) :], *args]
        target = results[0] if stage else self.pattern(call.returned, results)
        if step.into is not None:
            fn, args = operators.kernel(out_variant(call.op)), [*args, f"out={ins[step.into]}"]
        self.lines.append(f"{target} = {self.function(fn or operators.kernel(call.op), point)}({', '.join(args)})")

    def local(self, step: Step) -> None:
        """Replicas share a block, so each distinct block is computed once."""
        done: set[str] = set()
        for point in self.backend.points(in_mesh_order(*(slot.layout.axes for slot in step.makes or step.reads))):
            names = [self.name(slot, point) for slot in step.outs]
            results = ["_" if name in done or name == "None" else name for name in names]
            done.update(names)
            if isinstance(step, Compute):
                self.compute(step, point, results)
                if "_" in results:
                    self.lines.append("_ = None")
            elif isinstance(step, Apply):
                ins = ", ".join(self.operands(step, point))
                self.lines.append(f"{', '.join(results)} = {self.function(step.make(point), point)}({ins})")
            elif isinstance(step, Copy) and not step.ins:
                self.lines.append(f"{results[0]} = {self.fill(step.makes[0], point, 0)}")
            else:
                out = step.makes[0]
                fn = local_move(step.move, out.aval, point) if isinstance(step, Reshard) else partial(_copied, out)
                block = self.name(step.ins[0], point)
                made = f"{self.function(fn, point)}({block})" if fn else block
                if gpu := self.backend.gpu_at(point):  # a slice is cut before it is copied
                    made = f"{self.constant(partial(gpus.moved, gpu))}({made})"
                self.lines.append(f"{results[0]} = {made}")

    def step(self, step: Step) -> None:
        if isinstance(step, Reshard) and step.communicates:
            for half in start_and_wait([step]):
                self.step(half)
        elif isinstance(step, Start):
            start = self.constant(self.backend.transfer(step.bucket))
            self.lines.append(f"wait{self.number(step)} = {start}({', '.join(map(self.names, step.reads))})")
        elif isinstance(step, Ragged):
            ins, outs = (", ".join(map(self.names, slots)) for slots in (step.reads, step.makes))
            self.lines.append(f"[{outs}] = {self.constant(runner(self.backend, step))}({ins})")
        elif isinstance(step, Wait):
            wait = f"wait{self.number(step.start)}"
            self.lines.append(f"[{', '.join(map(self.names, step.makes))}] = {wait}(); del {wait}")
        elif isinstance(step, Nested):
            run = self.constant(self.region(step))
            ins, outs = (", ".join(map(self.names, slots)) for slots in (step.reads, step.makes))
            self.lines.append(f"[{outs}] = {run}([{ins}])")
        else:
            self.local(step)

    def region(self, step: Nested) -> Run:
        has_several_gpus = self.backend.gpu_at(self.backend.points(())[0])  # whose copies `vmap` may refuse
        if has_several_gpus or (ahead := draws_ahead(step)) is None:
            return region_runner(self.backend, step, self.body)
        draws = partial(in_groups, emit(self.backend, *ahead.draws), ahead.trips)
        return region_runner(self.backend, step.with_bodies(lambda _: ahead.rest), self.body, draws)

    def body(self, body: Partitioned, writable: Collection[Slot]) -> Run:
        steps, inputs, outputs = body
        return emit(self.backend, reuse_memory(steps, outputs, writable), inputs, outputs, consumed=writable)


def emit(
    backend: Backend,
    steps: Sequence[Step],
    inputs: Sequence[Slot | None],
    outputs: Sequence[Slot | None],
    *,
    open_floats: bool = False,
    for_compiler: CompilerForm | None = None,
    consumed: Collection[Slot] = (),
) -> Callable[..., Any]:
    """`run(inputs, floats)` maps a list of blocks for each input to one for each output.

    It frees every value after its last use, and empties the lists of the `consumed` inputs so that they go too.
    With `open_floats`, the float arguments of the one op in `steps` come from `floats`. An error's traceback shows the
    line that the failed step came from.

    A compiler can't read a run-time scalar out of its tensor. `for_compiler(call)` gives the function of the operands
    that it should see in place of the op, if any.
    """
    emitter = _Emitter(backend, open_floats, for_compiler)
    steps = steps if for_compiler else with_joined_lists(steps)
    emitter.lines.append(f"[{', '.join(emitter.names(slot) if slot else '_' for slot in inputs)}] = inputs")
    emitter.lines += [f"inputs[{index}].clear()" for index, slot in enumerate(inputs) if slot in consumed]
    last_use = {slot: step for step in steps for slot in (*step.makes, *step.reads)}
    kept = set(outputs)
    emitter.shaped = kept | {slot for step in steps if not _is_reshape(step) for slot in step.reads}
    origins: dict[int, Origin] = {}
    for step in steps:
        start = len(emitter.lines)
        emitter.step(step)
        origins |= dict.fromkeys(range(_FIRST_LINE + start, _FIRST_LINE + len(emitter.lines)), step.origin)
        dead = [
            slot for slot in dict.fromkeys((*step.reads, *step.makes)) if last_use[slot] is step and slot not in kept
        ]
        if dead:
            emitter.lines.append(f"del {', '.join(map(emitter.names, dead))}")
    emitter.lines.append(f"return [{', '.join(emitter.names(slot) if slot else 'None' for slot in outputs)}]")
    emitter.scope["explain"] = partial(replace_frame, origins)
    source = _PROGRAM.format("\n        ".join(emitter.lines))
    exec(compile(source, "<shardfn program>", "exec"), emitter.scope)
    return emitter.scope.pop("run")
