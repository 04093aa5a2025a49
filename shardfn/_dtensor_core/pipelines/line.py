"""The steps of one turn, in a line that can be cut anywhere.

Each forward step has a *position* on the line. A backward step takes the last position at which all its operands are
at hand, which is that of the forward step that it differentiates or one soon after. Views, and cheap steps that need
only the weights or only the batch, such as masks, are *shared*: each stage that needs one runs it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from shardfn._dtensor_core.lowering.steps import Compute, Nested, Partitioned, Ragged, Slot, Step
from shardfn._dtensor_core.pipelines.markers import marker_of
from shardfn._dtensor_core.rules.ops.regions import callback

Extent = tuple[int, int]
"""The first and the last position that needs a value."""


def is_cheap(step: Step) -> bool:
    """Whether several rows may each run it, rather than wait for its results."""
    if isinstance(step, Nested | Ragged) or step.has_effect:
        return False
    if isinstance(step, Compute) and step.strategy.call.effects:
        return False
    return step.flops <= 2 * sum(slot.bytes // slot.aval.dtype.itemsize for slot in step.makes)


def is_callback(step: Step) -> bool:
    return isinstance(step, Compute) and step.strategy.call.op is callback


def _is_whole_view(step: Step) -> bool:
    return step.is_view and len(step.reads) == 1 and sum(slot.bytes for slot in step.makes) >= step.reads[0].bytes


def ancestors(values: Iterable[Slot], makers: Mapping[Slot, Step], known: Collection[Step] = ()) -> set[Step]:
    """The steps that these values are computed by, short of the `known`."""
    found, todo = set[Step](), list(values)
    while todo:
        if (step := makers.get(todo.pop())) and step not in found and step not in known:
            found.add(step)
            todo += step.reads
    return found


class Line:
    """`sources` has, for an input that is a cast, a gathered copy or a view of a value outside, that value."""

    def __init__(
        self,
        body: Partitioned,
        weights: Collection[Slot],
        batch: Collection[Slot],
        carries: Collection[Slot],
        sources: Mapping[Slot, Slot],
    ) -> None:
        self.body, self.weights, self.sources = body, weights, sources
        self.makers = {slot: step for step in body.steps for slot in step.makes}
        self.shared, self.backward, self._adding = set[Step](), set[Step](), set[Step]()
        self._sort(weights, batch, carries)
        self.steps, self.marked_cuts = self._in_line()
        self.positions = {step: at for at, step in enumerate(self.steps)}
        self.forward_spans = self.spans([s for s in body.steps if s in self.positions or s in self.shared])
        self._place_the_rest()

    def _sort(self, weights: Collection[Slot], batch: Collection[Slot], carries: Collection[Slot]) -> None:
        """Find the steps off the line: the shared ones, the backward pass, and those that add to a carry."""
        given, outputs = set(self.body.inputs), set(self.body.outputs)
        of_weights, of_batch, of_carries, late = set(weights), set(batch), set(carries), set[Slot]()
        for step in self.body.steps:
            kinds = [kind for kind in (of_weights, of_batch) if not kind.isdisjoint(step.reads)]
            may_share = is_cheap(step) and outputs.isdisjoint(step.makes)
            if not of_carries.isdisjoint(step.reads):
                of_carries.update(step.makes)
                self._adding.add(step)
            if may_share and len(kinds) < 2 and given.issuperset(step.reads):
                self.shared.add(step)
                for kind in (given, *kinds):
                    kind.update(step.makes)
            elif may_share and _is_whole_view(step):
                self.shared.add(step)
                late.update(() if late.isdisjoint(step.reads) else step.makes)
            elif step.origin.phase == "backward" or not late.isdisjoint(step.reads):
                self.backward.add(step)
                late.update(step.makes)

    def _in_line(self) -> tuple[list[Step], list[int]]:
        """In the order of the trace, but what a marked value is computed from comes before its cut."""
        steps = [s for s in self.body.steps if not (s in self.shared or s in self.backward or s in self._adding)]
        marked: dict[int, list[Slot]] = {}
        for step in self.body.steps:
            if (number := marker_of(step)) is not None:
                marked.setdefault(number, []).extend(step.reads)
        line, cuts, taken = list[Step](), list[int](), set[Step]()
        for number in sorted(marked):
            stage = ancestors(marked[number], self.makers, taken)
            line += [step for step in steps if step in stage]
            cuts.append(len(line))
            taken |= stage
        return [*line, *(step for step in steps if step not in taken)], cuts

    def spans(self, steps: Sequence[Step]) -> dict[Slot, Extent]:
        """Where these steps make and read each value, be it by way of shared steps. Inputs go by their sources."""
        spans: dict[Slot, Extent] = {}
        for step in reversed(steps):
            if step in self.shared:
                touched, ends = step.reads, [end for slot in step.makes if slot in spans for end in spans[slot]]
            else:
                touched, ends = step.reads + step.makes, [self.positions[step]]
            for slot in (self.sources.get(slot, slot) for slot in touched) if ends else ():
                known = [*ends, *spans.get(slot, ())]
                spans[slot] = min(known), max(known)
        return spans

    def _place_the_rest(self) -> None:
        end = max(len(self.steps) - 1, 0)
        latest, earliest = {slot: last for slot, (_, last) in self.forward_spans.items()}, dict[Slot, int]()
        for step in self.body.steps:
            ready = max((earliest.get(slot, 0) for slot in step.reads), default=0)
            position = min((latest.get(self.sources.get(slot, slot), end) for slot in step.reads), default=end)
            if step not in self.shared:
                ready = position = self.positions.setdefault(step, position if step in self.backward else ready)
            for slot in step.makes:
                earliest[slot] = ready
                latest.setdefault(slot, position)

    def first_uses(self) -> dict[Slot, int]:
        """The position that first reads each input, by its source. The forward pass counts before the backward one."""
        spans, sources = self.spans(self.body.steps) | self.forward_spans, self.sources
        return {source: spans[source][0] for slot in self.body.inputs if (source := sources.get(slot, slot)) in spans}
