"""A graph as the planner sees it: vertices with choices, edges with reshards, and what is known of each beforehand."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeVar

import attrs

from shardfn._dtensor_core.graph.graph import Graph, Node, Var
from shardfn._dtensor_core.layout.layout import Axes, Axis, Layout, axes_of, without
from shardfn._dtensor_core.layout.route import Move
from shardfn._dtensor_core.planner.choices import Group, Space, State, factor_cuts, may_pend
from shardfn._dtensor_core.planner.vertices import Edge, Vertices
from shardfn._dtensor_core.rules.call import Hole
from shardfn._dtensor_core.rules.ops.regions import stack, unstack
from shardfn._dtensor_core.rules.propagator import describe
from shardfn._dtensor_core.rules.rule import Stage
from shardfn._dtensor_core.rules.strategy import Strategy, is_free

T = TypeVar("T")

_TEMPORARY = 0.02  # the chance, roughly, that a value which is not saved is alive at the peak


class Urgency(NamedTuple):
    """What decides whether the devices stall for a collective on a vertex's values."""

    computed: bool
    """If not, the result is at hand from the start."""
    awaited: bool
    """Whether some matmul depends on the result."""
    computed_operands: frozenset[int] = frozenset()

    def stalls(self, move: Move) -> bool:
        """Weights are gathered ahead, even if they are first scaled and cast, and gradients are reduced behind."""
        return self.computed and (self.awaited or not move.reduced)

    def of_statistic(self, stage: Stage) -> "Urgency":
        """A statistic of inputs alone, such as a count of labels, is at hand too."""
        return Urgency(not self.computed_operands.issubset(stage.unread), self.awaited)


@attrs.frozen(eq=False)
class EdgeKind:
    """What an edge's cost depends on besides the choices at its ends. Equal kinds are one object."""

    edge: Edge
    """Without its ends."""
    urgency: Urgency


def _axis_order(graph: Graph) -> Axes:
    """Where two axes split one dim, they take the order that some spec gives them, else the mesh's."""
    pinned = [axes_of(dim) for layout in graph.layouts.values() for dim in layout.dims]
    for call in graph.distinct_calls():
        pins = [(role.factor, axis) for axis, role in call.factors.rule.pins if role]
        pinned += [tuple(axis for _, axis in same) for _, same in itertools.groupby(pins, lambda pin: pin[0])]
    ordered = dict.fromkeys(
        axis for axes in (*(axes for axes in pinned if len(axes) > 1), graph.mesh.axes) for axis in axes
    )
    return tuple(axis for axis in ordered if axis.size > 1)


class Problem:
    """The `unplanned` axes replicate."""

    def __init__(self, graph: Graph, unplanned: Axes = ()) -> None:
        self.graph, self.axes = graph, without(_axis_order(graph), unplanned)
        self._flat = flat = Vertices(graph)
        self.vertices, self.trips, self.edges, self.joins = flat.nodes, flat.trips, flat.edges, flat.joins
        self.places, self.sources, self.fanouts, self.borders = flat.places, flat.sources, flat.fanouts, flat.borders
        self.spaces = self._spaces()
        self.urgencies = self._urgencies()
        self._keep_stacks_split()
        self._reduce_split_stacks_early()
        self.is_confined = any(axis.size > 1 for axis in unplanned)

    def _keep_stacks_split(self) -> None:
        """A scanned input is sliced as it lies, so stacked weights are gathered a layer at a time and not all ahead."""
        slicers = [v for v in self.borders.values() if self.vertices[v].call.op is unstack]
        at_hand = [v for v in slicers if not self.urgencies[v].computed]
        for vertex in at_hand:
            node, pins = self.vertices[vertex], zip(self.axes, self.propagated[vertex])
            call = describe(unstack, (Hole(0), tuple(pin for pin in pins if pin[1])), {}, node.call.operands)
            self.vertices[vertex] = attrs.evolve(node, call=call)
        if at_hand:
            self.spaces = self._spaces()
            del self.propagated

    @cached_property
    def _pending_stacks(self) -> list[int]:
        """The vertices that may stack more than scalars as pending sums."""
        stacks = (v for v in self.borders.values() if self.vertices[v].call.op is stack)
        roles = {v: itertools.chain(*self.spaces[v].roles) for v in stacks if self.vertices[v].call.operands[0].shape}
        return [v for v in roles if any(role and role.factor is None for role in roles[v])]

    def _reduce_split_stacks_early(self) -> None:
        """Along an axis that splits values of its shape, such as stacked weights, a stack is no pending sum.

        Each device would hold the gradients of all layers whole, which is what that split is there to avoid.
        """
        split: dict[tuple[int, ...], set[Axis]] = defaultdict(set)
        for followed in set(self.strategies(self.propagated)) if self._pending_stacks else ():
            for aval, layout in zip(followed.call.results, followed.results):
                if aval and layout:
                    split[aval.shape].update(layout.split)
        for vertex in self._pending_stacks:
            space = self.spaces[vertex]
            closed = split[space.call.args[1].shape]
            roles = (
                tuple(role for role in own if axis not in closed or not role or role.factor is not None)
                for axis, own in zip(self.axes, space.roles)
            )
            self.spaces[vertex] = Space(space.call, space.axes, tuple(roles))

    def _pending_groups(self) -> list[tuple[int, ...]]:
        """For each vertex, the linear groups worth carrying. A sum may reach a carry from the trip before."""
        joined: set[int] = set()
        pends = cache(may_pend)
        while True:
            pending, found = set[Var | None](), []
            for vertex, node in enumerate(self.vertices):
                groups, leaves_sum = pends(node.call, *[var in pending or vertex in joined for var in node.operands])
                if leaves_sum:
                    pending.update(filter(None, node.results))
                found.append(groups)
            reached = {edge.target for edge in self.joins if self.vertices[edge.source].results[edge.result] in pending}
            if reached <= joined:
                return found
            joined |= reached

    def _spaces(self) -> list[Space]:
        visible = {*self.graph.outputs, *filter(None, self.graph.gradients), *self.sources}  # these keep plain layouts
        fanouts = set(self.fanouts.values())
        pins = (pin for call in {node.call for node in self.vertices} for pin in call.factors.rule.pins)
        pinned = frozenset((axis, role.size) for axis, role in pins if role)
        space_of, pending_groups = cache(partial(Space.of, self.axes, pinned)), self._pending_groups()
        spaces = []
        for vertex, (node, cuts) in enumerate(zip(self.vertices, factor_cuts(self.vertices))):
            if vertex not in fanouts and not visible.isdisjoint(node.results):
                cuts = tuple((factor, ()) for factor, _ in cuts)
            spaces.append(space_of(node.call, cuts, pending_groups[vertex], node.manual))
        return spaces

    def confine(self, open_axes: Sequence[Collection[Axis]]) -> None:
        """Let each vertex be split by its `open_axes` alone. Those must include what `propagated` uses."""
        closing = cache(Space.closing)
        self.spaces = [closing(space, without(self.axes, axes)) for space, axes in zip(self.spaces, open_axes)]
        self.is_confined = True

    @cached_property
    def groups(self) -> list[Group]:
        """Axes that have the same link, and that the specs only ever name together, are planned as one."""
        pins = [dict(call.factors.rule.pins) for call in dict.fromkeys(node.call for node in self.vertices)]
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for position, axis in enumerate(self.axes):
            roles = [pinned.get(axis) for pinned in pins]
            groups[(axis.bandwidth, axis.latency, axis.network, *roles) if any(roles) else axis].append(position)
        return list(map(tuple, groups.values()))

    def strategies(self, states: Sequence[State]) -> list[Strategy]:
        return list(map(cache(lambda space, state: space.menu(state, ()).strategies[0]), self.spaces, states))

    @cached_property
    def ends(self) -> tuple[tuple[int, int], ...]:
        """The source and the target of each edge."""
        return tuple(zip(*self._columns))

    @cached_property
    def edge_kinds(self) -> list[EdgeKind]:
        @cache
        def kind(result: int, rest: tuple[Any, ...], computed: bool, awaited: bool) -> EdgeKind:
            return EdgeKind(Edge(0, result, 0, *rest), Urgency(computed, awaited))

        return [kind(edge.result, edge[3:], *self.urgencies[edge.source][:2]) for edge in self.edges]

    def along_edges(self, at_vertices: Sequence[T]) -> tuple[Iterator[T], Iterator[T], list[EdgeKind]]:
        """For all edges: the items at their sources, those at their targets, and their kinds."""
        sources, targets = self._columns
        return map(at_vertices.__getitem__, sources), map(at_vertices.__getitem__, targets), self.edge_kinds

    @cached_property
    def _columns(self) -> tuple[list[int], list[int]]:
        return [edge.source for edge in self.edges], [edge.target for edge in self.edges]

    @cached_property
    def lifetimes(self) -> list[float]:
        """For each vertex, how much of its results' memory counts towards the peak."""
        graph = self.graph
        lasting = {
            var
            for node in graph.nodes
            if node.origin.phase == "backward"
            for var in node.operands
            if var and var.phase == "forward"
        }
        lasting |= {*graph.outputs, *filter(None, graph.gradients), *graph.inputs}
        for node in reversed(graph.nodes):
            if isinstance(node, Node) and is_free(node.call) and lasting.intersection(node.results):
                lasting.update(filter(None, node.operands))
        lasting.update(var for vertex in self._pending_stacks for var in self.vertices[vertex].results if var)
        regathered = set(graph.inputs)
        fanouts = set(self.fanouts.values())
        weights = []
        for vertex, node in enumerate(self.vertices):
            is_source = node.operands == (None,) and is_free(node.call)
            stays = not lasting.isdisjoint(node.results) and vertex not in fanouts
            if is_free(node.call) and not is_source and node.operands[0] in regathered:
                regathered.update(filter(None, node.results))
                stays = False
            if stays:
                weights.append(1.0)
            else:
                weights.append(0.0 if is_free(node.call) else _TEMPORARY)
        return weights

    def _urgencies(self) -> list[Urgency]:
        """A value is at hand if cheap ops make it from one input alone."""
        edges = [edge for edge in self.edges if edge.operand is not None]
        is_matmul = [node.call.factors.rule.flops > 0 for node in self.vertices]
        first_input = {vertex: vertex for vertex in self.sources.values()}
        computed = list(is_matmul)
        for vertex in self._flat.carries:
            computed[vertex] = True
        for edge in edges:
            computed[edge.target] |= computed[edge.source]
            if (source := first_input.get(edge.source)) is not None:
                computed[edge.target] |= first_input.setdefault(edge.target, source) != source
        awaited = [False] * len(self.vertices)
        for edge in self.joins:  # the next trip waits for it
            awaited[edge.source] = True
        for edge in reversed(edges):
            awaited[edge.source] |= awaited[edge.target] or is_matmul[edge.target]
        operands: list[tuple[int, ...]] = [()] * len(self.vertices)
        for edge in edges:
            if computed[edge.source] and edge.operand is not None:
                operands[edge.target] += (edge.operand,)
        return list(map(cache(Urgency), computed, awaited, map(cache(frozenset), operands)))

    @cached_property
    def propagated(self) -> list[State]:
        """The states in which every node follows its operands."""

        @cache
        def following(space: Space, *operands: Layout | None) -> tuple[State, Sequence[Layout | None]]:
            state = space.following(operands)
            return state, space.menu(state, ()).strategies[0].results

        states: list[State] = []
        layouts: dict[Var | None, Layout | None] = {None: None}
        for node, space in zip(self.vertices, self.spaces):
            state, results = following(space, *map(layouts.__getitem__, node.operands))
            states.append(state)
            layouts.update(zip(node.results, results))
        return states
