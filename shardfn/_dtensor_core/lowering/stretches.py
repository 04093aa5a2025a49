"""Cutting scheduled steps into stretches for a compiler, so that what repeats, such as a layer, is compiled once."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from shardfn._dtensor_core.lowering.partition import storages
from shardfn._dtensor_core.lowering.schedule import between_barriers, is_barrier
from shardfn._dtensor_core.lowering.steps import Apply, Compute, Copy, Reshard, Slot, Start, Step, Wait
from shardfn._dtensor_core.rules.strategy import is_free

Chain = list[Step]

_SHORTEST = 32
"""Steps. Calling a compiled graph costs as much as several small kernels, so shorter periods are joined."""


def _form(slot: Slot | None) -> Hashable:
    return slot and (slot.layout, slot.aval)


def _work(step: Step) -> Hashable:
    """Equal only for steps that do the same to operands of the same forms."""
    if isinstance(step, Compute):
        return step.strategy, id(step.stage), step.into
    if isinstance(step, Reshard):
        return step.move
    if isinstance(step, Start):
        return tuple((member.move, _form(member.makes[0])) for member in step.bucket)
    if isinstance(step, Apply):
        return step.recipe or step
    return type(step).__name__ if isinstance(step, Copy | Wait) else step


def structure(steps: Sequence[Step], inputs: Sequence[Slot | None], outputs: Sequence[Slot | None]) -> Hashable:
    """Equal only for stretches that compute the same function of their inputs."""
    numbers: dict[Slot | Step | None, int] = {None: 0}

    def numbered(slots: Sequence[Slot | None]) -> Hashable:
        return tuple((numbers.setdefault(slot, len(numbers)), _form(slot)) for slot in slots)

    def described(step: Step) -> Hashable:
        start = step.start if isinstance(step, Wait) else step
        return _work(step), numbers.setdefault(start, len(numbers)), numbered(step.ins), numbered(step.outs)

    return numbered(inputs), *map(described, steps), numbered(outputs)


def is_free_op(step: Step) -> bool:
    return isinstance(step, Compute) and step.stage is None and is_free(step.strategy.call)


def _can_be_fused(step: Step) -> bool:
    if isinstance(step, Compute) and step.strategy.call.effects:
        return False
    return isinstance(step, Compute | Apply | Copy | Reshard) and not step.flops


def _last_link(item: Hashable, links: dict[Hashable, Hashable]) -> Hashable:
    """The root of an item in a union-find forest."""
    while (parent := links.get(item, item)) != item:
        links[item] = links.get(parent, parent)
        item = parent
    return item


def _chains(steps: Sequence[Step], owners: dict[Slot, Slot]) -> list[Chain]:
    """The steps in groups that share no memory but for scalars, such as the update of each weight.

    A step that spreads a scalar over a tensor is a level later than the scalar, and each step is as late as it can be.
    """
    made = {step: {owners.get(slot, slot) for slot in step.makes} for step in steps}
    changed = set().union(*made.values())
    needed, overwritten = Counter[Slot](), Counter[Slot]()
    depths: dict[Step, int] = {}
    links: dict[Hashable, Hashable] = {}
    for step in reversed(steps):
        read = changed.intersection(owners.get(slot, slot) for slot in step.reads)
        spreads = any(slot.aval.shape for slot in step.makes)
        scalars = {slot for slot in read - made[step] if spreads and not slot.aval.shape}
        depth = max([0, *(needed[slot] for slot in made[step]), *(overwritten[slot] for slot in read | made[step])])
        depths[step] = depth
        for slot in read:
            needed[slot] = max(needed[slot], depth + (slot in scalars))
        for slot in made[step]:
            overwritten[slot] = depth + (not slot.aval.shape)
        for slot in (read | made[step]) - scalars:
            links[_last_link((slot, depth), links)] = _last_link(step, links)
    chains: dict[Hashable, Chain] = {}
    for step in sorted(steps, key=lambda step: -depths[step]):
        chains.setdefault(_last_link(step, links), []).append(step)
    return list(chains.values())


def _longest_repeat(tokens: np.ndarray) -> tuple[int, int, int]:
    """The start, the end and the period of the run in which the most tokens repeat those a period before."""
    order = np.argsort(tokens, kind="stable")
    gaps = np.diff(order)[np.diff(tokens[order]) == 0]
    best, most = (0, 0, 0), 0
    for period in np.unique(gaps).tolist():
        if period > len(tokens) // 2 or len(tokens) - period <= most:
            break
        breaks = np.flatnonzero(np.concatenate([[True], tokens[period:] != tokens[:-period], [True]]))
        at = int(np.diff(breaks).argmax())
        start, repeated = int(breaks[at]), int(breaks[at + 1] - breaks[at] - 1)
        if repeated >= period and repeated > most:
            best, most = (start, start + repeated + period, period), repeated
    return best


def _cuts(chains: Sequence[Chain], tokens: np.ndarray) -> list[Step]:
    """The steps before which a period begins or has just ended."""
    start, end, period = _longest_repeat(tokens)
    if not period:
        return []
    if end - start >= _SHORTEST and all(len(chain) == 1 and _can_be_fused(chain[0]) for chain in chains[start:end]):
        places = range(start, end + 1, end - start)  # such as the norm of each gradient, which is not compiled at all
    else:
        places = range(start, end + 1, period * math.ceil(_SHORTEST / sum(map(len, chains[start : start + period]))))
        places = places if len(places) > 2 else range(0)
    if not places:
        return [*_cuts(chains[:start], tokens[:start]), *_cuts(chains[end:], tokens[end:])]
    own, end = [chains[at][0] for at in places if at < len(chains)], places[-1]
    return [*_cuts(chains[:start], tokens[:start]), *own, *_cuts(chains[end:], tokens[end:])]


def _kind(step: Step) -> Hashable:
    """It goes by value, so that all ranks cut alike."""
    return step.strategy.call.op if isinstance(step, Compute) else type(step).__name__, *map(_form, step.outs)


def _periods(steps: Sequence[Step], owners: dict[Slot, Slot]) -> list[list[Step]]:
    """No cut parts steps that a compiler would fuse. Buckets need not follow a period, so transfers don't count."""
    chains: list[Chain] = []
    for can_be_fused, group in itertools.groupby(steps, _can_be_fused):
        run = list(group)
        chains += _chains(run, owners) if can_be_fused else [[step] for step in run]
    local = [chain for chain in chains if not isinstance(chain[0], Start | Wait)]
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(tuple(map(_kind, chain)), len(numbers)) for chain in local]
    cuts = set(_cuts(local, np.array(tokens, dtype=np.int64)))
    periods: list[list[Step]] = [[]]
    for step in itertools.chain(*chains):
        if step in cuts:
            periods.append([])
        periods[-1].append(step)
    return periods


def _cut_at_halves(steps: Sequence[Step]) -> list[list[Step]]:
    """A `Start` or a `Wait` whose other half lies outside these steps stands alone."""
    paired = {step.start for step in steps if isinstance(step, Wait)}.intersection(steps)
    halves = {step for step in steps if isinstance(step, Start | Wait) and getattr(step, "start", step) not in paired}
    return [list(group) for _, group in itertools.groupby(steps, lambda step: step in halves and step)]


def stands_alone(stretch: Sequence[Step]) -> bool:
    """Whether the stretch is a barrier, or half of a transfer. Those are not compiled."""
    return len(stretch) == 1 and (isinstance(stretch[0], Start | Wait) or is_barrier(stretch[0], compile=True))


def has_nothing_to_fuse(stretch: Sequence[Step]) -> bool:
    """Whether no step of the stretch reads what another has computed."""
    owners, computing = storages(stretch), [step for step in stretch if not is_free_op(step)]
    if len(computing) < _SHORTEST or not all(map(_can_be_fused, computing)):
        return all(step.is_view for step in stretch)
    made = {slot for step in computing for slot in step.makes}
    return not any(slot in made or owners.get(slot) in made for step in computing for slot in step.reads)


def _views_for(slots: Iterable[Slot | None], views: dict[Slot | None, Step]) -> list[Step]:
    """The steps that take these slots from their bases, in the order in which they can run."""
    found: list[Step] = []
    while steps := [views[slot] for slot in slots if slot in views]:
        found += reversed(steps)
        slots = [slot for step in steps for slot in step.reads]
    return found[::-1]


def stretches_of(steps: Sequence[Step], outputs: Sequence[Slot | None]) -> list[list[Step]]:
    """The steps in groups. Each takes again the views that it reads, which is cheaper than handing them over."""
    owners = storages(steps)
    views: dict[Slot | None, Step] = {slot: step for step in steps if is_free_op(step) for slot in step.makes}
    groups = between_barriers([step for step in steps if not is_free_op(step)], compile=True)
    cut = [stretch for group in groups for period in _periods(group, owners) for stretch in _cut_at_halves(period)]
    if len(cut) <= 1 and not any(map(stands_alone, cut)):
        return [list(steps)]
    stretches = []
    for stretch in cut:
        if stands_alone(stretch):
            stretches += [_views_for(stretch[0].reads, views), stretch]
        else:
            stretches.append([own for step in stretch for own in (*_views_for(step.reads, views), step)])
    return [list(dict.fromkeys(stretch)) for stretch in (*stretches, _views_for(outputs, views)) if stretch]
