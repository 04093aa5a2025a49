"""Choosing a strategy for every node.

It minimises the time of the nodes, each on its largest block, plus the time of the reshards between them, plus a
price on memory. One mesh axis is solved at a time, exactly, with the others held; then each pair of axes may trade
roles; and so on until nothing improves. With several axes that finds a local optimum, so it starts more than once.

A value with several readers passes through a *hub*, a free node from which they all reshard. That is how a gather is
paid for once however many share it.

In a function with no backward pass, a value that the specs leave replicated is not split and then sent for the sake of
speed: such traffic counts many times over, unless memory is short. Replicating a language model's head for inference
is how a user says that its logits should not travel.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shardfn._dtensor_core.blocks import largest_block
from shardfn._dtensor_core.cost import compute_time, hardware
from shardfn._dtensor_core.layout import Axes, Axis, Layout, axes_of, without
from shardfn._dtensor_core.lower import Origin
from shardfn._dtensor_core.propagator import Call, Hole, describe
from shardfn._dtensor_core.route import route, route_time
from shardfn._dtensor_core.rules.primitives import Constraint, hold, relabel
from shardfn._dtensor_core.strategy import Strategy, is_free
from shardfn._dtensor_core.traced.choices import Menu, Space, State, factor_cuts, may_pend
from shardfn._dtensor_core.traced.graph import Graph, Node, Var
from shardfn._dtensor_core.traced.solver import Solver

TICK = 1e-12
"""Costs are whole numbers of these seconds."""
_RELAYOUT = 1000  # ticks for any change of layout, so that a free one is still not made for nothing
_UNASKED = 10_000  # see the top
_SMALL_GRAPH = 4000  # up to this many nodes, the search is repeated with the axes in the opposite order


class Edge(NamedTuple):
    """Result `result` of vertex `source` is read as operand `operand` of vertex `target`; -1 is its result."""

    source: int
    result: int
    target: int
    operand: int
    itemsize: int


class Solution(NamedTuple):
    strategies: dict[Node, Strategy]
    inputs: dict[Var, Layout]
    hubs: dict[Var, Layout]


def _holder(var: Var, how: Any) -> Call:
    return describe(relabel if isinstance(how, Constraint) else hold, (Hole(0), how), {}, [var.aval])


def idle_axes(graph: Graph) -> Axes:
    """The axes that no spec mentions. With an `AUTO` input there are none."""
    if any(var not in graph.layouts for var in graph.inputs):
        return ()
    used = {axis for layout in graph.layouts.values() for axis in layout.axes}
    used.update(axis for node in graph.nodes for axis, role in node.call.factors.rule.pins if role)
    return tuple(axis for axis in graph.mesh.axes if axis not in used and axis.size > 1)


def _axis_order(graph: Graph) -> Axes:
    """Where two axes split one dim, they take the order that some spec gives them, else the mesh's."""
    pinned = [axes_of(dim) for layout in graph.layouts.values() for dim in layout.dims]
    for node in graph.nodes:
        pins = [(role.factor, axis) for axis, role in node.call.factors.rule.pins if role]
        pinned += [tuple(axis for _, axis in same) for _, same in itertools.groupby(pins, lambda pin: pin[0])]
    ordered = dict.fromkeys(
        axis for axes in (*(axes for axes in pinned if len(axes) > 1), graph.mesh.axes) for axis in axes
    )
    return tuple(axis for axis in ordered if axis.size > 1)


class Planner:
    def __init__(self, graph: Graph, unplanned: Axes = ()) -> None:
        self.graph, self.axes = graph, without(_axis_order(graph), unplanned)
        self.vertices: list[Node] = []
        self.edges: list[Edge] = []
        self.sources: dict[Var, int] = {}
        self.hubs: dict[Var, int] = {}
        self._connect()
        self.spaces = self._spaces()
        self.fixed = {v for v, space in enumerate(self.spaces) if all(len(roles) == 1 for roles in space.roles)}
        sizes = [
            max([4, *map(len, space.roles)] if len(self.axes) > 1 else map(len, space.roles), default=1)
            for space in self.spaces
        ]
        self.solver = Solver(sizes, [(edge.source, edge.target) for edge in self.edges], self.fixed)
        self.lifetimes = self._lifetimes()
        self.propagated, self.replicated = self._propagate()
        self._tables: dict[Any, np.ndarray] = {}
        self._distinct: dict[Any, np.ndarray] = {}
        self._device = hardware(graph.mesh.device_type)

    def _connect(self) -> None:
        graph = self.graph
        readers: dict[Var, int] = defaultdict(int)
        for node in graph.nodes:
            for var in filter(None, node.operands):
                readers[var] += 1
        made: dict[Var, tuple[int, int]] = {}

        def add(node: Node) -> int:
            self.vertices.append(node)
            vertex = len(self.vertices) - 1
            for operand, var in enumerate(node.operands):
                if var:
                    self.edges.append(Edge(*made[var], vertex, operand, var.aval.dtype.itemsize))
            made.update({var: (vertex, result) for result, var in enumerate(node.results) if var})
            return vertex

        def add_with_hubs(node: Node) -> int:
            vertex = add(node)
            for var in node.results:
                if var and readers[var] > 1:
                    self.hubs[var] = add(Node(_holder(var, True), (var,), (var,), node.origin, node.manual))
            return vertex

        for var in (*graph.inputs, *graph.constants, *graph.keys, *graph.cotangents):
            how = Constraint(graph.layouts[var]) if var in graph.layouts else False
            self.sources[var] = add_with_hubs(Node(_holder(var, how), (None,), (var,), Origin()))
        self.places = {node: add_with_hubs(node) for node in graph.nodes}
        self.edges += [Edge(*made[out], self.sources[var], -1, var.aval.dtype.itemsize) for out, var in graph.ties]

    def _spaces(self) -> list[Space]:
        space_of, pending = cache(Space.of), set[Var]()
        visible = {*self.graph.outputs, *self.graph.gradients, *self.sources}  # these keep plain layouts
        hubs, spaces = set(self.hubs.values()), []
        for vertex, (node, cuts) in enumerate(zip(self.vertices, factor_cuts(self.vertices))):
            groups, leaves_sum = may_pend(node.call, [var in pending for var in node.operands])
            pending.update(filter(None, node.results) if leaves_sum else ())
            plain = vertex not in hubs and any(var in visible for var in node.results if var)
            inner = tuple((f, () if plain else tuple(sorted(cuts[f]))) for f in node.call.factors.splittable)
            spaces.append(space_of(node.call, inner, groups, self.axes, node.manual))
        return spaces

    def _lifetimes(self) -> list[float]:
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
            if is_free(node.call) and lasting.intersection(node.results):
                lasting.update(filter(None, node.operands))
        regathered, hubs = set(graph.inputs), set(self.hubs.values())
        weights = []
        for vertex, node in enumerate(self.vertices):
            is_source = node.operands == (None,) and is_free(node.call)
            stays = not lasting.isdisjoint(node.results) and vertex not in hubs
            if is_free(node.call) and not is_source and node.operands[0] in regathered:
                regathered.update(filter(None, node.results))
                stays = False
            weights.append(1.0 if stays else 0.0 if is_free(node.call) else 0.02)
        return weights

    def _propagate(self) -> tuple[list[State], list[Axes]]:
        """The states in which every node follows its operands, and the axes along which that leaves each replicated."""
        incoming: dict[int, dict[int, Edge]] = defaultdict(dict)
        for edge in self.edges:
            incoming[edge.target][edge.operand] = edge
        following, states = cache(Space.following), list[State]()
        results: list[Sequence[Layout | None]] = []
        split: list[set[Axis]] = []  # or gathered from something split
        pending: list[set[Axis]] = []
        for vertex, space in enumerate(self.spaces):
            edges = list(map(incoming[vertex].get, range(len(space.call.operands))))
            states.append(following(space, tuple(edge and results[edge.source][edge.result] for edge in edges)))
            results.append(space.menu(states[-1], ()).strategies[0].results)
            layouts, linear = list(filter(None, results[-1])), set().union(*space.call.factors.linear)
            summed = {axis for layout in layouts for axis in layout.partial}
            inherited = set().union(*(split[edge.source] for edge in edges if edge)) - summed
            split.append(inherited.union(*(layout.split for layout in layouts)))
            pending.append(summed.union(*(pending[edge.source] for edge in edges if edge and edge.operand in linear)))
        trains = any(node.origin.phase == "backward" for node in self.graph.nodes)
        if trains or any(var not in self.graph.layouts for var in self.graph.inputs):
            return states, [()] * len(states)
        return states, [without(self.axes, a | b) for a, b in zip(split, pending)]

    def _table(self, key: Any, values: Any) -> np.ndarray:
        table = np.array(values, dtype=np.int64)
        self._tables[key] = self._distinct.setdefault((table.shape, table.tobytes()), table)
        return self._tables[key]

    def _vertex_costs(self, menu: Menu, price: float) -> np.ndarray:
        if (table := self._tables.get((id(menu), price))) is not None:
            return table

        def held(option: Strategy) -> int:
            return sum(
                largest_block(r) * aval.dtype.itemsize
                for r, aval in zip(option.results, option.call.results)
                if r and aval
            )

        return self._table((id(menu), price), [round((s.time + price * held(s)) / TICK) for s in menu.strategies])

    def _edge_costs(self, edge: Edge, source: Menu, target: Menu, price: float) -> np.ndarray:
        quiet = () if price else self.replicated[edge.source]
        key = id(source), edge.result, id(target), edge.operand, edge.itemsize, quiet
        if (table := self._tables.get(key)) is not None:
            return table

        def ticks(have: Any, want: Any) -> int:
            if have is want:
                return 0
            seconds = route_time(have, want, edge.itemsize)
            if seconds or want.partial != have.partial:
                seconds += compute_time(self._device, 0, (largest_block(have) + largest_block(want)) * edge.itemsize)
            if quiet and any(axis in quiet for move in route(have, want) for axis in move.axes):
                seconds *= _UNASKED
            return round(seconds / TICK) + _RELAYOUT

        wanted = [s.results[0] if edge.operand < 0 else s.operands[edge.operand] for s in target.strategies]
        return self._table(key, [[ticks(s.results[edge.result], want) for want in wanted] for s in source.strategies])

    def costs(self, menus: Sequence[Menu], price: float) -> tuple[list[np.ndarray], list[np.ndarray]]:
        vertices = [self._vertex_costs(menu, price * weight) for menu, weight in zip(menus, self.lifetimes)]
        return vertices, [self._edge_costs(edge, menus[edge.source], menus[edge.target], price) for edge in self.edges]

    def total(self, states: Sequence[State], price: float = 0.0) -> int:
        vertices, edges = self.costs([space.menu(state, ()) for space, state in zip(self.spaces, states)], price)
        return sum(table.item() for table in (*vertices, *edges))

    def _improve(
        self, states: list[State], free: tuple[int, ...], price: float, blind: bool
    ) -> tuple[list[State], int]:
        """One exact solve, and its cost. Vertices that the solver sets aside then each take their best state."""
        aside = set(self.solver.aside)
        menus = [
            space.menu(state, () if v in aside else free) for v, (space, state) in enumerate(zip(self.spaces, states))
        ]
        vertices, edges = self.costs(menus, price)
        touching = [(i, edge) for i, edge in enumerate(self.edges) if edge.source in aside or edge.target in aside]
        for index, _ in touching if blind else ():  # their states mean nothing yet, so they don't pull
            edges[index] = self._table(("zeros", edges[index].shape), np.zeros(edges[index].shape))
        picks = self.solver.solve(vertices, edges)
        states = [menu.states[pick] for menu, pick in zip(menus, picks)]
        if not aside:
            cost = sum(table.item(pick) for table, pick in zip(vertices, picks))
            return states, cost + sum(
                table.item(picks[e.source], picks[e.target]) for table, e in zip(edges, self.edges)
            )
        near = defaultdict(list)
        for _, edge in touching:
            near[edge.source].append(edge)
            near[edge.target].append(edge)
        for v in self.solver.aside:
            menu = self.spaces[v].menu(states[v], free)
            costs = self._vertex_costs(menu, price * self.lifetimes[v])
            for edge in near[v]:
                source, target = (
                    menu if u == v else self.spaces[u].menu(states[u], ()) for u in (edge.source, edge.target)
                )
                costs = costs + self._edge_costs(edge, source, target, price).ravel()
            states[v] = menu.states[int(costs.argmin())]
        return states, self.total(states, price)

    def _descend(
        self, states: list[State], singles: Sequence[tuple[int, ...]], price: float
    ) -> tuple[int, list[State]]:
        moves = [*singles, *itertools.combinations(range(len(self.axes)), 2)]
        best, idle = self.total(states, price), 0
        for turn, free in enumerate(itertools.cycle(moves)):
            if idle >= len(moves):
                break
            blind = turn < len(singles) and bool(self.solver.aside)
            found, cost = self._improve(states, free, price, blind)
            gained = cost < best - best // 10_000
            # An exact solve can't gain from being repeated at once.
            idle = 0 if blind or (gained and self.solver.aside) else 1 if gained else idle + 1
            states, best = (found, cost) if cost < best else (states, best)
        return best, states

    def search(self, price: float = 0.0) -> list[State]:
        """The best states found. `price` is in seconds for each byte that stays in memory."""
        singles = [(index,) for index in range(len(self.axes))]
        replicated: list[State] = [(None,) * len(self.axes)] * len(self.vertices)
        starts = [(replicated, singles)]
        if len(singles) > 1 or self.solver.aside:
            starts.append((self.propagated, singles))
        if len(singles) > 1 and len(self.vertices) <= _SMALL_GRAPH:
            starts.append((replicated, singles[::-1]))
        return min((self._descend(*start, price) for start in starts), key=lambda found: found[0])[1]

    def solve(self, price: float = 0.0) -> Solution:
        states = self.search(price)
        chosen: list[Any] = [space.menu(state, ()).strategies[0] for space, state in zip(self.spaces, states)]
        return Solution(
            {node: chosen[vertex] for node, vertex in self.places.items()},
            {var: chosen[vertex].results[0] for var, vertex in self.sources.items()},
            {var: chosen[vertex].results[0] for var, vertex in self.hubs.items()},
        )
