"""Changes of placement as differentiable ops. All are linear, so one `autograd.Function` serves them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from shardfn._dtensor_core.host import autograd, dispatcher, functorch
from shardfn._dtensor_core.layout.layout import Axes, Layout, devices_in, without
from shardfn._dtensor_core.layout.mesh import Mesh, layout_of
from shardfn._dtensor_core.primitives import deferred_sums
from shardfn._dtensor_core.rules.ops.primitives import Border, Constraint, Permutation, Relabelling, relabel
from shardfn._dtensor_core.runtime.backends import backend_of
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.aliasing import primitive
from shardfn._dtensor_core.tensor.cell import Cell, Sharded, aval_of, current, root_of, wrap
from shardfn._dtensor_core.tensor.eager.value import Value, placed, value_of, whole
from shardfn._dtensor_core.tensor.surroundings import (
    current_tracer,
    is_tracing,
)
from shardfn.errors import ShardingError
from shardfn.partition_spec import P


def varying_axes(tensor: Tensor) -> Axes:
    bare = functorch.unwrapped(tensor)
    return bare._cell.value.aval.varying if isinstance(bare, Sharded) else ()


def carries_gradient(tensor: Tensor) -> bool:
    """Whether a derivative may be taken through it, at any level of `torch.func`."""
    if functorch.forward_mode_active():  # a tangent may need a gradient where its primal doesn't
        return tensor.is_floating_point() or tensor.is_complex()
    return any(layer.requires_grad for layer in functorch.layers(tensor))


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def mesh_under(tensor: Tensor) -> Mesh | None:
    bare = functorch.unwrapped(tensor)
    return bare._cell.value.mesh if isinstance(bare, Sharded) else None


def visible_layout(tensor: Tensor) -> Layout | None:
    """The layout of the dims that `vmap` leaves visible; `None` for a plain tensor, and in a trace for most."""
    bare = functorch.unwrapped(tensor)
    if not isinstance(bare, Sharded):
        return None
    value = current(bare._cell)
    layout = value.layout if isinstance(value, Value) else value.graph.layouts.get(value)
    if layout is None:
        return None
    dims = list(layout.dims)
    for dim in functorch.batch_dims(tensor):
        del dims[dim]
    return Layout.of(dims, layout.partial, layout.varying)


def relabelled(x: Tensor, mesh: Mesh, how: Relabelling) -> Tensor:
    if not isinstance(x, Sharded):
        tracer = current_tracer()
        x = tracer.lift(x, mesh) if tracer else wrap(Cell(placed(x, mesh, Layout.whole(x.shape), copy=True)))
    if x._cell.value.mesh != mesh:
        raise ShardingError(
            f"A tensor of shape {tuple(x.shape)} on {x._cell.value.mesh} is used on {mesh}. One `shard` or `shard_map` "
            "runs on one mesh: move the tensor with device_put outside it."
        )
    result = primitive(relabel, x, how)
    root_of(x).shared = result._cell.shared = True
    return result


@attrs.frozen(cache_hash=True)
class ToSpec:
    """To a spec. The unconstrained dims may be split by any axis that the spec leaves out, but the `unused`."""

    mesh: Mesh
    spec: P
    unused: Axes = ()
    device: torch.device | None = None
    """Where the blocks go. By default those of a tensor on this mesh stay, and others go to the mesh's device."""

    def __call__(self, x: Tensor) -> Tensor:
        if x.layout != torch.strided:
            if autograd.running_autograd_number() is None:
                raise ShardingError(f"A {x.layout} tensor can't be sharded. Leave it plain, or call .to_dense() first.")
            return x  # a sparse gradient stays plain
        wanted = _constraint(self, x.shape, varying_axes(x))
        value = value_of(x) if isinstance(x, Sharded) and not is_tracing() else None
        stays = value and value.mesh == self.mesh and self.device in (None, x.device)
        if is_tracing() or (stays and value and (wanted.open or value.layout is wanted.layout)):
            return relabelled(x, self.mesh, wanted)
        return wrap(Cell(placed(x, self.mesh, wanted.layout, self.device, copy=True)))

    def batched(self) -> ToSpec:
        return attrs.evolve(self, spec=P(P.UNCONSTRAINED, *self.spec, unreduced=self.spec.unreduced))


@functools.lru_cache(maxsize=1 << 12)
def _constraint(place: ToSpec, shape: torch.Size, varying: Axes) -> Constraint:
    layout = layout_of(place.mesh, place.spec, shape, "A tensor")
    if manual := [axis.name for axis in varying if axis in layout.axes]:
        raise ShardingError(
            f"A tensor of shape {tuple(shape)} varies over {manual[0]!r} in shard_map, so {place.spec} can't use "
            "that axis. Move blocks along a manual axis with the collectives."
        )
    free = tuple(dim for dim, entry in enumerate(place.spec[: len(shape)]) if entry is P.UNCONSTRAINED)
    return Constraint(Layout.of(layout.dims, layout.partial, varying), free, place.unused)


@attrs.frozen
class Gather:
    """To a plain tensor; in a trace, where there are none, to a replicated one."""

    def __call__(self, x: Tensor) -> Tensor:
        if (tracer := current_tracer()) and not aval_of(x).varying:
            return ToSpec(tracer.mesh, P())(x)
        if not isinstance(x, Sharded):
            return x.clone()
        return whole(current(x._cell) if is_tracing() else value_of(x), "A plain tensor", copy=True)

    def batched(self) -> Gather:
        return self


@attrs.frozen
class Cross:
    """Over a border of `shard_map`, in either direction. `scale` divides the result.

    With `at_once` it communicates on the way out. Otherwise that waits, so that the next border can choose how.
    """

    mesh: Mesh
    border: Border
    at_once: bool = False
    scale: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        x = relabelled(x, self.mesh, self.border)
        if self.at_once and not self.border.inward:
            everywhere = Constraint(Layout.whole(x.shape, aval_of(x).varying), tuple(range(x.ndim)), self.border.axes)
            x = relabelled(x, self.mesh, everywhere)
        return x if self.scale == 1 else x / self.scale

    def batched(self) -> Cross:
        return attrs.evolve(self, border=attrs.evolve(self.border, splits=((), *self.border.splits)))

    def transposed(self) -> Cross:
        border = self.border
        # Leaving on the user's word that devices agree is their mean, with the sum skipped.
        back = Border(not border.inward, border.splits, border.plain + border.equal)
        return Cross(self.mesh, back, self.at_once, self.scale * devices_in(border.equal))


@attrs.frozen
class Permute:
    mesh: Mesh
    permutation: Permutation

    def __call__(self, x: Tensor) -> Tensor:
        return relabelled(x, self.mesh, self.permutation)

    def batched(self) -> Permute:
        return self


@attrs.frozen
class Both:
    """Two changes as one op, which spares autograd a node."""

    mesh: Mesh
    first: ToSpec | Cross | Gather
    second: ToSpec | Cross | Gather

    def __call__(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))

    def batched(self) -> Both:
        return Both(self.mesh, self.first.batched(), self.second.batched())


def check_gradient(grad: Tensor, allowed: Axes) -> None:
    if extra := without(varying_axes(grad), allowed):
        raise ShardingError(
            f"A gradient varies over {[axis.name for axis in extra]} in shard_map, but its tensor of shape "
            f"{tuple(grad.shape)} does not. Apply pvary to that tensor before it meets a varying one."
        )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, how: Any, back: Any) -> Tensor:
        with dispatcher.below_autograd():
            return proofs.as_one_op(lambda: how(x), relabel, (x,), {})

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.how, ctx.back = inputs
        ctx.device = x.device
        ctx.set_materialize_grads(False)
        ctx.mesh, ctx.taken, ctx.given = mesh_under(x), varying_axes(x), varying_axes(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        check_gradient(grad, ctx.given)
        grad = linear(vary(grad, ctx.how.mesh, ctx.given) if ctx.given else grad, ctx.back, ctx.how)
        return (grad if ctx.mesh or is_tracing() else gathered(grad)).to(ctx.device), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *unused: None) -> Tensor:
        # The tangent of `x + y` is that of `x` if `y` has none, and so may vary less than the sum.
        return linear(vary(tangent, ctx.mesh, ctx.taken), ctx.how, ctx.back)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, how: Any, back: Any) -> tuple[Tensor, int]:
        return linear(x.movedim(in_dims[0], 0), how.batched(), back.batched()), 0


# `Function.apply` asks for the signature on every call, which takes longer than a small op.
vars(_Linear.forward)["__signature__"] = inspect.signature(_Linear.forward)


def _is_transformed(x: Tensor) -> bool:
    """Whether autograd or a transform must see an op on `x`."""
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    return is_recorded or functorch.transforms_active() or functorch.forward_mode_active()


def linear(x: Tensor, how: Any, back: Any) -> Tensor:
    """`how(x)`, whose transpose is `back`."""
    if _is_transformed(x):
        if x.requires_grad and x.is_leaf and isinstance(x, Sharded):
            watch(x)
        return _Linear.apply(x, how, back)
    return _Linear.forward(functorch.unwrapped(x), how, back)


def _return_of(x: Tensor) -> ToSpec | Gather:
    """The placement of a cotangent of `x`."""
    mesh, layout = mesh_under(x), visible_layout(x)
    if mesh is None:
        return Gather()
    return ToSpec(mesh, layout.pending(()).spec if layout else P(*[P.UNCONSTRAINED] * x.ndim), device=x.device)


def moved(x: Tensor, mesh: Mesh, spec: P) -> Tensor:
    """`x` under `spec`, on the mesh's device. Its cotangent goes back to where `x` is."""
    device = None if x.is_meta or is_tracing() else backend_of(mesh).device
    return linear(x, ToSpec(mesh, spec, device=device), _return_of(x))


def pinned(x: Tensor, place: ToSpec, border: Border | None = None) -> Tensor:
    """`x` placed so, and its cotangent too. It crosses a `border` after that if inward, else before."""
    mesh, leaving = place.mesh, border is not None and not border.inward
    back: ToSpec | Gather = attrs.evolve(place, spec=P(*place.spec)) if place.spec.unreduced else place
    if not (leaving or is_tracing() or mesh_under(x) == mesh):
        back = _return_of(x)
    if border is None:
        return linear(x, place, back)
    cross = Cross(mesh, border)
    if leaving:
        return linear(x, Both(mesh, cross, place), Both(mesh, back, cross.transposed()))
    return linear(x, Both(mesh, place, cross), Both(mesh, cross.transposed(), back))


def constrained(x: Tensor, mesh: Mesh, spec: P) -> Tensor:
    """`x` under `spec`, and its cotangent too."""
    return pinned(x, ToSpec(mesh, spec))


def gathered(x: Tensor) -> Tensor:
    if mesh_under(x) is None:
        return x
    return linear(x, Gather(), _return_of(x) if _is_transformed(x) else None)


def crossed(x: Tensor, mesh: Mesh, border: Border, at_once: bool = False) -> Tensor:
    if not (border.plain or border.equal or any(border.splits)):
        return x
    cross = Cross(mesh, border, at_once)
    return linear(x, cross, cross.transposed())


def vary(x: Tensor, mesh: Mesh, axes: Axes, at_once: bool = True) -> Tensor:
    """`x`, varying over `axes` too. This is `pvary`, and its transpose is `summed`."""
    missing = axes and without(axes, varying_axes(x))
    return crossed(x, mesh, Border(True, ((),) * x.ndim, missing), at_once) if missing else x


def summed(x: Tensor, mesh: Mesh, axes: Axes, at_once: bool = True) -> Tensor:
    """The sum of the devices' values along `axes`, over which `x` varies."""
    return crossed(x, mesh, Border(False, ((),) * x.ndim, axes), at_once)


@unserializable_hook
def _plain_gradient(grad: Tensor | None) -> Tensor | None:
    return grad if grad is None or is_tracing() else gathered(grad)


class _OwnLayout:
    """A hook that gives a leaf's gradient the leaf's layout. It holds the leaf's attributes, and so not the leaf."""

    __torch_unserializable__ = True

    def __init__(self, leaf: Sharded) -> None:
        self._attributes = vars(leaf)
        self.finishes = False
        """Whether `after_accumulating` is a hook of the leaf."""

    def _placed(self, grad: Tensor) -> Tensor:
        value = self._attributes["_cell"].value
        layout = value.layout.pending(())
        if visible_layout(grad) is layout:
            return grad
        check_gradient(grad, layout.varying)
        return linear(grad, ToSpec(value.mesh, layout.spec, device=grad.device), _return_of(grad))

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or is_tracing():
            return grad
        cell = self._attributes["_cell"]
        is_deferred = (self.finishes and deferred_sums.is_open()) or cell.owes_sum
        if is_deferred and (layout := visible_layout(grad)) and layout.partial and not layout.varying:
            cell.owes_sum = True
            return grad
        return self._placed(grad)

    def after_accumulating(self, leaf: Tensor) -> None:
        if (cell := self._attributes["_cell"]).owes_sum and not deferred_sums.is_open():
            cell.owes_sum = False
            if leaf.grad is not None:
                leaf.grad = self._placed(leaf.grad)


def is_own_hook(hook: object) -> bool:
    return hook is _plain_gradient or type(getattr(hook, "__self__", hook)) is _OwnLayout


def watch(tensor: Tensor) -> None:
    """A sharded leaf's gradient gets its sharding, and a plain tensor's stays plain."""
    own = next(filter(is_own_hook, autograd.gradient_hooks(tensor)), None)
    if own is None:
        if tensor.is_inference() or is_tracing() or "_is_set_aside" in vars(tensor):
            return
        tensor.register_hook(own := _OwnLayout(tensor) if isinstance(tensor, Sharded) else _plain_gradient)
    if type(own) is _OwnLayout and not own.finishes and deferred_sums.is_open() and not is_tracing():
        tensor.register_post_accumulate_grad_hook(own.after_accumulating)
        own.finishes = True


def returns_gradient(tensor: Tensor) -> None:
    """The 0-d tensor has met others on another mesh. Its gradient comes back to its own."""
    if tensor.requires_grad and not tensor.is_leaf and (mesh := mesh_under(tensor)):
        tensor.register_hook(functools.partial(_on_mesh, mesh))


def _on_mesh(mesh: Mesh, grad: Tensor | None) -> Tensor | None:
    return grad if grad is None or mesh_under(grad) == mesh else moved(grad, mesh, P())


def watch_operands(operands: Iterable[Any]) -> None:
    """`watch` those of an eager op's operands that get a gradient from outside the engine."""
    for operand in operands:
        if type(operand) in (list, tuple):
            watch_operands(operand)
        elif isinstance(operand, Tensor) and operand.requires_grad:  # noqa: SIM102
            if not isinstance(operand, Sharded) or autograd.is_leaf(operand):
                watch(operand)


def is_inexact(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())


def placed_like(gradient: Tensor | None, primal: Tensor) -> Tensor | None:
    """The gradient of a plain tensor is plain, and any gradient is on its tensor's device."""
    if gradient is None or is_tracing():
        return gradient
    return (gradient if mesh_under(primal) else gathered(gradient)).to(primal.device)
