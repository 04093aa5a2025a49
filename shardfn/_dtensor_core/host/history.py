"""Walks over autograd's graph."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from shardfn._dtensor_core.host import compat

Edge = tuple[Any, int]
"""A node, and the number of one of its outputs."""


def edges_from(roots: Iterable[Any], is_inside: Callable[[Any], bool]) -> set[Edge]:
    """All that a walk down from these nodes takes, if it enters only the nodes that are inside."""
    edges: set[Edge] = set()
    seen, todo = {None}, list(roots)
    while todo:
        if (node := todo.pop()) not in seen and is_inside(node):
            seen.add(node)
            edges.update(node.next_functions)
            todo += [child for child, _ in node.next_functions]
    return edges


def _places(tensor: Tensor) -> Iterator[Hashable]:
    """Where its gradient arrives, at each level of `torch.func`: an edge, or the `id` of a leaf."""
    for layer in compat.layers(tensor):
        if layer.requires_grad:
            with contextlib.suppress(RuntimeError):  # a view that autograd refuses since a write is in no new graph
                yield id(layer) if layer.grad_fn is None else (layer.grad_fn, layer.output_nr)


def reached_by_gradients(results: Sequence[Tensor], candidates: Sequence[Tensor], since: int) -> list[Tensor]:
    """The candidates that the results' gradients reach through nodes whose numbers are `since` or more."""
    by_place = {place: tensor for tensor in candidates for place in _places(tensor)}
    if not by_place:
        return []
    roots = [layer.grad_fn for result in results for layer in compat.layers(result)]
    edges = edges_from(roots, lambda node: compat.autograd_number(node) >= since)
    reached = edges | {id(node.variable) for node, _ in edges if isinstance(node, compat.AccumulateGrad)}
    return [by_place[place] for place in by_place.keys() & reached]
