"""Where to cut a line of steps into stages."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from shardfn._dtensor_core.layout.cost import Cost
from shardfn._dtensor_core.layout.layout import Axis
from shardfn._dtensor_core.lowering.timeline import step_times
from shardfn._dtensor_core.pipelines.line import Line
from shardfn._dtensor_core.pipelines.schedules import Schedule
from shardfn.errors import ShardingError


class Cutter:
    """A cut at position `c` puts the positions before `c` on one side. A stage pays for what crosses its two cuts."""

    def __init__(self, line: Line, schedule: Schedule, axis: Axis, cost: Cost) -> None:
        self.line, self.schedule, self.axis, self.cost = line, schedule, axis, cost
        self._spans = line.spans(line.body.steps)
        self._weights = {line.sources.get(slot, slot) for slot in line.weights}

    def check(self, markers: int, name: str) -> None:
        """Raise unless the line can be cut into the schedule's stages, at the user's `markers` if there are any."""
        marked, schedule, stages = self.line.marked_cuts, self.schedule, self.schedule.stages
        if markers and markers != stages - 1:
            raise ShardingError(
                f"{name} calls stage_boundary {markers} times, which makes {markers + 1} stages, but "
                f"schedule={schedule.name!r} on {schedule.rows} rows of devices needs {stages}. Call it {stages - 1} "
                "times, or never, and the planner chooses the cuts."
            )
        if (layers := self.layers) < (1 if markers else stages):
            raise ShardingError(
                f"{name} is too small for {stages} stages: only {layers} of its ops apply a weight to the batch or "
                "multiply matrices. Use a smaller axis or fewer chunks. A `scan` counts as one op, and is never cut."
            )
        if len(marked) < markers or any(start == stop for start, stop in itertools.pairwise([0, *marked])):
            raise ShardingError(
                f"{name}: a stage_boundary ends a stage that has no work. Mark values that are computed from the "
                "weights and the batch, each after the one before, and outside `scan` and `cond`."
            )

    @property
    def layers(self) -> int:
        """How many steps apply a weight or multiply matrices. Each stage needs one."""
        spans = self.line.forward_spans
        homes = {spans[weight][0] for weight in self._weights if weight in spans}
        return sum(1 for at, step in enumerate(self.line.steps) if step.flops or at in homes)

    @cached_property
    def _elapsed(self) -> np.ndarray:
        """The seconds of a turn before each cut. A shared step counts where it is first needed."""
        seconds = np.zeros(len(self.line.steps) + 1)
        for step, time in step_times(self.line.body, self.cost).items():
            readers = (self._spans[slot][0] for slot in step.makes if slot in self._spans)
            seconds[self.line.positions.get(step, next(readers, 0)) + 1] += time
        return seconds.cumsum()

    @cached_property
    def _crossing(self) -> np.ndarray:
        """The seconds that each cut adds to a turn. A weight crosses once a step, and so does its gradient."""
        line, changes = self.line, np.zeros(len(self.line.steps) + 1)
        for slot, (first, last) in self._spans.items():
            if first < last and (slot in self._weights or line.makers.get(slot) in line.positions):
                seconds = self.cost.send(slot.bytes, self.axis)
                seconds *= 2 / self.schedule.microbatches if slot in self._weights else 1
                changes[first + 1] += seconds
                changes[last + 1] -= seconds
        return changes.cumsum()

    def cuts(self, fixed: Iterable[tuple[int, int]] = ()) -> list[int] | None:
        """The slowest stage is least, and then the stages are even. `fixed` has positions with the rows that they
        must be on. The result is `None` if they can't all be."""
        if self.line.marked_cuts:
            return self.line.marked_cuts
        strangers = np.zeros((self.schedule.rows, len(self.line.steps) + 1), dtype=int)
        for position, row in fixed:
            strangers[np.arange(self.schedule.rows) != row, position + 1 :] += 1
        slowest, _ = self._best(strangers, np.maximum)
        if slowest == np.inf:
            return None
        return self._best(strangers, lambda before, own: np.where(own <= slowest, before + own**2, np.inf))[1]

    def _best(
        self, strangers: np.ndarray, combined: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> tuple[float, list[int]]:
        """Dynamic programming over stages. `strangers` counts, for each row, other rows' weights before each cut."""
        elapsed = self._elapsed
        at_end, at_start = elapsed + self._crossing, elapsed - self._crossing
        best = np.where(np.arange(len(elapsed)) == 0, 0, np.inf)
        choices: list[Sequence[int]] = []
        for stage in range(self.schedule.stages):
            counts = strangers[self.schedule.row_of(stage)]
            before, best, starts = best, np.full(len(elapsed), np.inf), [0] * len(elapsed)
            for stop, first in enumerate(np.searchsorted(counts, counts).tolist()):
                if first < stop:
                    costs = combined(before[first:stop], at_end[stop] - at_start[first:stop])
                    starts[stop], best[stop] = first + int(costs.argmin()), costs.min()
            choices.append(starts)
        cuts = [len(elapsed) - 1]
        for chosen in reversed(choices[1:]):
            cuts.append(chosen[cuts[-1]])
        return best[-1], cuts[:0:-1]
