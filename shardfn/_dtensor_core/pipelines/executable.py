"""Running the tasks of a pipeline, in one process and on ranks."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.graph.graph import Var
from shardfn._dtensor_core.jit.executable import drawn_keys, runnable, writable_blocks
from shardfn._dtensor_core.layout.blocks import Point, local_shape
from shardfn._dtensor_core.layout.layout import Layout
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.lowering import traffic
from shardfn._dtensor_core.lowering.steps import Partitioned, Slot
from shardfn._dtensor_core.pipelines.assembly import Assembly, TurnSlice
from shardfn._dtensor_core.pipelines.line import is_callback
from shardfn._dtensor_core.pipelines.phases import Phase
from shardfn._dtensor_core.runtime.backends import backend_of
from shardfn._dtensor_core.runtime.backends.base import Blocks
from shardfn._dtensor_core.runtime.backends.groups import CollectiveLabel, Group
from shardfn._dtensor_core.runtime.ranks import agreement
from shardfn._dtensor_core.tensor import rank_checks
from shardfn._dtensor_core.tensor.cell import Cell, Sharded, wrap
from shardfn._dtensor_core.tensor.eager.value import Value, absent, kind_of, placed
from shardfn.errors import ShardingError

Waiter = Callable[[], None]

_SENDS_IN_FLIGHT = 2  # tasks whose results may still be on their way, and so are kept
_SMALL = 1 << 12  # bytes; values up to this size share a message, as the norms of a row's gradients do


def _parcels(slots: Sequence[Slot]) -> list[list[Slot]]:
    """The values of each message."""
    parcels: dict[object, list[Slot]] = defaultdict(list)
    for slot in slots:
        parcels[slot.aval.dtype if slot.bytes <= _SMALL else slot].append(slot)
    return list(parcels.values())


def _flat(block: Tensor, slot: Slot) -> Tensor:
    """Its elements in the slot's order in memory. A view, if they are in that order."""
    return block.permute(slot.aval.order).contiguous().as_strided((block.numel(),), (1,))


def _code_of(phase: Phase, mesh: Mesh, compile: bool, calls_back: bool) -> Callable[..., Any]:
    """A phase that deals out the batch, or only takes views, leaves a compiler nothing to gain."""
    steps = [step for step in phase.steps if calls_back or not is_callback(step)]
    program = Partitioned(steps, list(phase.inputs), list(phase.outputs))
    is_trivial = any(isinstance(step, TurnSlice) for step in phase.steps) or all(
        step.aliases and len(step.ins) == 1 for step in phase.steps
    )
    writable = () if compile else phase.writable  # a compiled phase may have returned a view
    compile = compile and not is_trivial
    return runnable(mesh, program, phase.bucket_bytes, compile, writable, phase.updates, consumed=set(phase.inputs))[0]


class StagedExecutable:
    """As `Executable`, for a program whose tasks are on the rows of `mesh`. It is called below autograd."""

    def __init__(self, assembly: Assembly, mesh: Mesh, name: str, compile: bool) -> None:
        self.assembly, self.tasks, self.mesh, self.name = assembly, assembly.tasks, mesh, name
        self.rows = [mesh.select(**{assembly.axis.name: row}) for row in range(assembly.schedule.rows)]
        self.own = [row for row, own in enumerate(self.rows) if not own.is_outside]
        self.code: dict[Phase, Callable[..., Any]] = {}
        for phase, row, *_ in self.tasks.tasks:
            if row in self.own and phase.steps and phase not in self.code:
                # A process that has several rows runs each callback once.
                self.code[phase] = _code_of(phase, self.rows[row], compile, calls_back=row == self.own[0])
        self.endings = [
            (self.tasks.ending_at(at, task.ins), self.tasks.ending_at(at, task.outs)) if task.row in self.own else None
            for at, task in enumerate(self.tasks.tasks)
        ]
        self.updated = {slot for task in self.tasks.tasks for slot in task.phase.updates}
        self.first_update = next((at for at, task in enumerate(self.tasks.tasks) if task.phase.updates), None)
        self.group = None
        if mesh.own_point is not None:
            self.group = Group(mesh, mesh.axes, label=CollectiveLabel("pipeline", f"a step of {name}"))

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """If this rank raises, so do all others, whichever message or collective they are waiting for."""
        if (peers := agreement.peers_on(self.mesh)) is None:
            yield
            return
        epoch = peers.epoch
        with peers.including(agreement.peers_on(self.rows[self.own[0]])):
            try:
                yield
            except BaseException as error:  # Ctrl-C too, after which a program may want to save
                if peers.epoch is epoch:
                    with contextlib.suppress(ShardingError):
                        peers.fail(agreement.report_of(error))
                raise

    def _blocks(self, tensor: Tensor, slot: Slot, row: int) -> Blocks:
        """Every rank takes part in bringing an input to a row, since the tensor may live on any of them."""
        mesh = self.rows[row]
        if mesh.is_outside and (not isinstance(tensor, Sharded) or tensor._cell.value.mesh == mesh):
            return []
        if slot in self.updated:
            return writable_blocks(tensor, kind_of(mesh, slot.aval, slot.layout))
        return list(placed(tensor, mesh, slot.layout, slot.aval.device).blocks)

    def _result(self, at: int, run: "_TaskRun", written: Tensor | None) -> Sharded:
        slot, row = self.assembly.outputs[at], self.assembly.output_rows[at]
        mesh = self.mesh if row is None else self.rows[row]
        kind = kind_of(mesh, slot.aval, Layout.whole(()) if row is None else slot.layout)
        if not mesh.is_outside:
            first = agreement.new_provenance(mesh)
            value = Value(kind, run.held[self.own[0] if row is None else row][slot], first and first + at)
        elif isinstance(written, Sharded) and written._cell.value.kind == kind:
            value = written._cell.value  # so that there is nothing to write back
        else:
            value = absent(kind)
        result = wrap(Cell(value))
        if isinstance(written, Sharded) and (there := written._cell.value.mesh) != mesh:
            return wrap(Cell(placed(result, there, written._cell.value.layout, written.device)))
        return result

    def forward(
        self, tensors: Sequence[Tensor], written: Mapping[int, int], numbers: Mapping[Var, Tensor]
    ) -> list[Sharded]:
        """The results. For each input in `written`, the output that is its new value comes on that input's mesh."""
        graph, run = self.assembly.program.graph, _TaskRun(self)
        values = (*tensors, *{**graph.constants, **numbers}.values(), *drawn_keys(graph, backend_of(self.mesh)))
        given = dict(zip(self.assembly.inputs, values))
        for task in self.tasks.tasks[: len(self.rows)]:
            run.held[task.row] |= {slot: self._blocks(given[slot], slot, task.row) for slot in task.outs}
        with self._failing_together():
            run.barrier()
            if self.group:  # only the ranks of a row know the provenance of its weights
                on_rows = [x for x in tensors if isinstance(x, Sharded) and x._cell.value.mesh.has_outsiders]
                rank_checks.compare_by_mesh(
                    f"a call of {self.name}", [(f"weight {n}", x) for n, x in enumerate(on_rows)]
                )
            run.all_tasks()
            run.barrier()  # no rank goes on while another raises
        olds = {new: tensors[old] for old, new in written.items()}
        return [self._result(at, run, olds.get(at)) for at in range(len(self.assembly.outputs))]


class _TaskRun:
    """One pass over the tasks."""

    def __init__(self, executable: StagedExecutable) -> None:
        self.executable, self.tasks, self.group = executable, executable.tasks, executable.group
        self.held: list[dict[Slot, Blocks]] = [{} for _ in executable.rows]
        self.arriving: dict[Slot, tuple[Sequence[Slot], Waiter]] = {}
        self.leaving: deque[list[Waiter]] = deque()

    def barrier(self) -> None:
        if self.group:
            self.group.barrier()

    def _await(self, slots: Collection[Slot]) -> None:
        for slot in slots if self.arriving else ():
            if slot in self.arriving:
                parcel, wait = self.arriving[slot]
                wait()
                for other in parcel:
                    del self.arriving[other]

    def _finish_sends(self, but: int = 0) -> None:
        while len(self.leaving) > but:
            for wait in self.leaving.popleft():
                wait()

    def _peer(self, row: int) -> Point:
        point = list(self.executable.mesh.own_point or ())
        point[self.tasks.axis.position] = row
        return tuple(point)

    def _send(self, parcel: Sequence[Slot], held: Mapping[Slot, Blocks], row: int) -> list[Waiter]:
        assert self.group
        device = backend_of(self.executable.mesh).device
        parts = [_flat(held[slot][0].resolve_conj().resolve_neg(), slot).to(device) for slot in parcel]
        buffer = torch.cat(parts) if len(parts) > 1 else parts[0]
        return [self.group.send(buffer, self._peer(row))] if buffer.numel() else []

    def _receive(self, parcel: Sequence[Slot], sender: int, row: int) -> None:
        point, device = self.executable.rows[row].own_point, backend_of(self.executable.mesh).device
        assert self.group and point is not None
        blocks = [slot.aval.block(local_shape(slot.layout, point)) for slot in parcel]
        self.held[row] |= {slot: [block] for slot, block in zip(parcel, blocks)}
        parts = list(map(_flat, blocks, parcel))
        if not (sizes := [part.numel() for part in parts]) or not sum(sizes):
            return
        is_direct = len(parts) == 1 and parts[0].device == device
        buffer = parts[0] if is_direct else parts[0].new_empty(sum(sizes), device=device)
        arrive = self.group.receive(buffer, self._peer(sender))

        def wait() -> None:
            arrive()
            for part, arrived in () if is_direct else zip(parts, buffer.split(sizes)):
                part.copy_(arrived)

        self.arriving |= dict.fromkeys(parcel, (parcel, wait))

    def _run(self, at: int, spent: Sequence[Slot], unused: Sequence[Slot]) -> None:
        (phase, row, ins, outs, action), messages = self.tasks.tasks[at], self.tasks.messages[at]
        held = self.held[row]
        if phase.steps:
            self._await(ins)
            if action is None and (phase.writable or phase.updates):
                self._finish_sends()
            blocks = [list(held[slot]) for slot in ins]
            for slot in spent:
                del held[slot]
            held.update(zip(outs, self.executable.code[phase](blocks)))
        if messages and traffic.logs:
            traffic.record(list(self.tasks.sends_of(at)))
        waits = []
        for other, slots in messages.items():
            if other in self.executable.own:
                backend = backend_of(self.executable.rows[other])
                self.held[other] |= {slot: backend.dealt(slot.layout.axes, held[slot]) for slot in slots}
            else:
                waits += [wait for parcel in _parcels(slots) for wait in self._send(parcel, held, other)]
        for slot in unused:
            del held[slot]
        if waits:
            self.leaving.append(waits)
            self._finish_sends(but=_SENDS_IN_FLIGHT)

    def all_tasks(self) -> None:
        executable = self.executable
        for at, (task, ending) in enumerate(zip(self.tasks.tasks, executable.endings)):
            if at == executable.first_update:  # a step that has failed anywhere changes no weight
                self.barrier()
            if ending:
                self._run(at, *ending)
                continue
            for row in executable.own:
                for parcel in _parcels(self.tasks.messages[at].get(row, ())):
                    self._receive(parcel, task.row, row)
        self._await(list(self.arriving))
        self._finish_sends()
