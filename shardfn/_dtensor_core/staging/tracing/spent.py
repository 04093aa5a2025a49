"""The parts of a trace's autograd graph that the function's own backward passes have used up.

The loss that a training step returns still has a history. No gradient can go through it, so nothing is kept for one.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from shardfn._dtensor_core.host import compat
from shardfn._dtensor_core.host.history import edges_from
from shardfn._dtensor_core.host.pass_local import PassLocal

_nodes = PassLocal[set[Any] | None]("spent nodes", None)


def _saving_nodes(tensor: Tensor) -> set[Any]:
    nodes = {tensor.grad_fn, *(node for node, _ in edges_from([tensor.grad_fn], lambda node: True))}
    return set(filter(compat.saves_tensors, nodes))


@contextlib.contextmanager
def noting() -> Iterator[set[Any]]:
    nodes: set[Any] = set()
    with _nodes.holding(nodes):
        yield nodes


def note_backward(outputs: Sequence[Any], keeps_graph: bool, is_partial: bool) -> None:
    if (nodes := _nodes.get()) is not None and not keeps_graph and not is_partial:
        nodes.update(*(_saving_nodes(output) for output in outputs if isinstance(output, Tensor)))


def reaches(tensor: Tensor, nodes: set[Any]) -> bool:
    return bool(nodes) and tensor.grad_fn is not None and not nodes.isdisjoint(_saving_nodes(tensor))
