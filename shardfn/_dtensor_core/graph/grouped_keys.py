"""Fused attention on keys and values whose heads were repeated for it takes them unrepeated.

The kernels group the query's heads themselves. That saves the copies, and a ring sends each head once.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from shardfn._dtensor_core.graph.graph import Graph, Node, Region, Var, nodes_within
from shardfn._dtensor_core.graph.replacements import Replacements
from shardfn._dtensor_core.graph.simplify import Nodes, needed_by
from shardfn._dtensor_core.host import schemas
from shardfn._dtensor_core.rules.ops.primitives import restride
from shardfn._dtensor_core.rules.propagator import describe

aten: Any = torch.ops.aten

_FORWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_BACKWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention_backward.default,
)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_COPIES = (aten.clone.default,)
_CASTS = (aten._to_copy.default,)
_GROUP = 2
"""The dim along which the heads repeat, in `[batch, heads, group, sequence, depth]`."""


def _joined(shape: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that attention takes, for one that has a group dim."""
    return (shape[0], shape[1] * shape[_GROUP], *shape[3:]) if len(shape) == 5 else None


def _only(variables: Sequence[Var | None]) -> Var:
    (var,) = filter(None, variables)
    return var


class _KeyGrouping(Replacements):
    """Finds the replacements for the nodes of one graph or body."""

    def __init__(self, nodes: Nodes, results: Iterable[Var | None]) -> None:
        super().__init__()
        self._results = set(results)
        self._needed = needed_by(nodes, self._results)
        live = [node for node in nodes if node.has_effect or not self._needed.isdisjoint(filter(None, node.results))]
        self._makers = {var: node for node in live for var in node.results}
        self._readers: dict[Var | None, list[Node | Region]] = defaultdict(list)
        for node in live:
            for var in node.operands:
                self._readers[var].append(node)
        for node in live:
            if isinstance(node, Node) and node.call.op in (*_FORWARD, *_BACKWARD):
                self._rewrite(node)

    def _made_by(self, var: Var, ops: Sequence[Any]) -> Var | None:
        """The operand of the node that makes `var`, if its op is one of these."""
        node = self._makers.get(var)
        return _only(node.operands) if isinstance(node, Node) and node.call.op in ops else None

    def _read_by(self, var: Var, ops: Sequence[Any]) -> Var | None:
        """The result of the node that reads `var`, if nothing else does and its op is one of these."""
        readers = self._readers[var]
        if var in self._results or len(readers) > 1 or not isinstance(readers[0], Node):
            return None
        return _only(readers[0].results) if readers[0].call.op in ops else None

    def _unrepeated(self, keys: Var) -> Var | None:
        """The value with a group dim of size 1 that was expanded, reshaped and perhaps cast to give `keys`."""
        repeated = self._made_by(keys, _CASTS) or keys
        groups = self._made_by(repeated, _RESHAPES)
        if groups is None or _joined(groups.aval.shape) != keys.aval.shape or groups.aval.device != keys.aval.device:
            return None
        source = self._made_by(self._made_by(groups, _COPIES) or groups, [aten.expand.default])
        shape = groups.aval.shape
        return source if source and source.aval.shape == (*shape[:_GROUP], 1, *shape[3:]) != shape else None

    def _sum_over_groups(self, gradient: Var, source: Var) -> Node | None:
        """The node that takes `gradient` back to the shape of `source`, if that is its only use."""
        gradient = self._read_by(gradient, _CASTS) or gradient
        groups = self._read_by(self._read_by(gradient, _COPIES) or gradient, _RESHAPES)
        if groups is None or _joined(groups.aval.shape) != gradient.aval.shape:
            return None
        total = self._read_by(groups, [aten.sum.dim_IntList])
        node = self._makers[total] if total else None
        is_like_source = total and (total.aval.shape, total.aval.device) == (source.aval.shape, source.aval.device)
        return node if is_like_source and isinstance(node, Node) else None

    def _grouped_form(self, at: Node, keys: Var, source: Var) -> Var:
        (grouped,) = self.add(at, aten.squeeze.dim, source, _GROUP)
        if grouped.aval.dtype != keys.aval.dtype:
            (grouped,) = self.add(at, aten._to_copy.default, grouped, dtype=keys.aval.dtype)
        return grouped

    def _rewrite(self, node: Node) -> None:
        call = node.call
        arguments = schemas.by_name(call.op, call.args, call.kwargs)
        if arguments.get("attn_bias") or not call.has_rule:  # only the CPU's kernel is known to group under a mask
            return
        repeated = {at: _only([node.operands[at]]) for at in (arguments["key"].index, arguments["value"].index)}
        sources = list(filter(None, map(self._unrepeated, repeated.values())))
        if len(sources) < 2 or sources[0].aval.shape[1] != sources[1].aval.shape[1]:
            return
        sums: dict[int, Node] = {}
        for at, source in enumerate(sources, 1) if call.op in _BACKWARD else ():
            if (gradient := _only([node.results[at]])) in self._needed:
                if (total := self._sum_over_groups(gradient, source)) is None:
                    return
                sums[at] = total
        operands, avals = list(node.operands), list(call.operands)
        for (at, keys), source in zip(repeated.items(), sources):
            operands[at] = grouped = self._grouped_form(node, keys, source)
            avals[at] = grouped.aval
        new = describe(call.op, call.args, call.kwargs, avals)
        results = [
            old if old is None or aval is None or old.aval == aval else attrs.evolve(old, aval=aval)
            for old, aval in zip(node.results, new.results)
        ]
        self.nodes[node].append(attrs.evolve(node, call=new, operands=tuple(operands), results=tuple(results)))
        for at, (old, made) in enumerate(zip(node.results, results)):
            if made and at in sums:
                total_var = _only(sums[at].results)
                (with_group,) = self.add(sums[at], aten.unsqueeze.default, made, _GROUP)
                self.add(sums[at], restride, with_group, total_var.aval, result=total_var)
            elif old and made and made is not old and old in self._needed:
                self.add(node, restride, made, old.aval, result=old)


def group_keys(graph: Graph) -> None:
    """Rewrites the graph and its bodies. The nodes that repeat the heads, and that add up their gradients, are left
    for pruning.
    """
    for region in [node for node in nodes_within(graph.nodes) if isinstance(node, Region)]:
        for body in region.bodies:
            grouping = _KeyGrouping(body.nodes, body.results)
            body.nodes = [new for node in body.nodes for new in grouping.of(node)]
    graph.replace_nodes(_KeyGrouping(graph.nodes, [*graph.outputs, *graph.gradients]).of)
