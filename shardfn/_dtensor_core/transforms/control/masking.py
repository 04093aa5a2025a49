"""Predicates that differ between the samples of a `vmap` or the devices of a `shard_map`.

Then all take every path that any takes, and each keeps the results of its own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.capture.closure import Closed
from shardfn._dtensor_core.capture.trace import Untraceable, running_trace
from shardfn._dtensor_core.graph.graph import Node, nodes_within
from shardfn._dtensor_core.host import functorch
from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.layout.layout import Axes
from shardfn._dtensor_core.lowering.traffic import count_collectives
from shardfn._dtensor_core.primitives import effects, placement
from shardfn._dtensor_core.primitives.placement import carries_gradient, varying_axes
from shardfn._dtensor_core.rules.ops.primitives import Border, Permutation, relabel
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.surroundings import current_tracer, is_tracing
from shardfn._dtensor_core.transforms import varying
from shardfn._dtensor_core.transforms.control.scopes import Tensors
from shardfn.errors import ShardingError

_first_run = PassLocal[tuple[object, list[str]] | None]("first run of a masked path", None)
"""In a trace: the tracer, and the paths within this one that wait for its second run, so that runs don't multiply."""


def differs(pred: Tensor) -> bool:
    return bool(varying_axes(pred) or functorch.batch_dims(pred))


def anywhere(pred: Tensor) -> Tensor:
    """Whether the predicate holds for any sample or device, as one flag that they all share."""
    flag = functorch.unwrapped(pred).any() if functorch.batch_dims(pred) else pred
    if axes := varying_axes(flag):
        mesh = placement.mesh_under(flag)
        assert mesh
        return placement.summed(flag.int(), mesh, axes) > 0
    return flag


def _communicates_over(node: Node) -> Axes:
    how = node.call.args[1] if node.call.op is relabel else None
    return how.axes if isinstance(how, Permutation) or (isinstance(how, Border) and not how.inward) else ()


@contextlib.contextmanager
def _without_collectives(pred: Tensor, name: str) -> Iterator[None]:
    """Refuse a collective over an axis along which `pred` varies, since devices on different paths can't meet."""
    nodes = running_trace().graph.nodes if is_tracing() else []
    first = len(nodes)
    with count_collectives() as issued:
        yield
    used = {axis for collective in issued for axis in collective.axes}
    used.update(
        a.name for node in nodes_within(nodes[first:]) if isinstance(node, Node) for a in _communicates_over(node)
    )
    if clash := [axis.name for axis in varying_axes(pred) if axis.name in used]:
        raise ShardingError(
            f"{name}: the predicate varies over {clash[0]!r} in shard_map, and the body communicates over that axis, "
            f"which needs all its devices. Make them agree first, as with pmax(pred, {clash[0]!r})."
        )


def _only_where(taken: Tensor, tensors: Tensors) -> list[Tensor]:
    """The same values, through which no gradient passes, not even a NaN, where the path is not `taken`."""

    def masked(x: Tensor) -> Tensor:
        return proofs.as_copy_of(x, lambda: torch.where(taken, x, x.detach()))

    return [masked(x) if carries_gradient(x) else x for x in tensors]


def run_masked(
    name: str, taken: Tensor, fn: Callable[..., Tensors], roots: tuple[Any, ...], operands: Tensors
) -> Tensors:
    """`fn(*operands)` everywhere. Only its results can be dropped where it is not `taken`, so it may write nowhere."""
    outer, waiting = _first_run.get(), list[str]()
    with (
        _without_collectives(taken, name),
        effects.only_if((*effects.conditions(), taken)),
        _first_run.holding((current_tracer(), waiting) if is_tracing() else None),
    ):
        try:
            closed = Closed(varying.rerun(fn), _only_where(taken, operands), roots=roots)
        except (IndexError, RuntimeError) as error:
            error.add_note(f"{name}: the predicate differs between samples or devices, so this path ran for them all.")
            raise
    if closed.writes:
        raise ShardingError(
            f"{name}: the predicate differs between samples or devices, and the function writes into an operand or a "
            "tensor that it closes over, which would change it for them all. Return the new value instead."
        )
    if closed.obstacle and waiting:
        raise Untraceable(f"the body of {name} {closed.obstacle}")
    if closed.obstacle or not (waiting or (torch.is_grad_enabled() and any(map(carries_gradient, closed.closure)))):
        return closed.result
    if outer and outer[0] is current_tracer():
        outer[1].append(name)
        return closed.result
    arguments = closed.tensors[: len(closed.tensors) - len(closed.closure)]
    with closed.random.replayed(), effects.muted():  # now that its closure is known, that is masked too
        return closed.again(*arguments, *_only_where(taken, closed.closure))
