"""`shard_map`: a function that sees one device's blocks, and communicates by hand."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core import compat, placement
from shardfn._dtensor_core.cell import Sharded, root_of, state
from shardfn._dtensor_core.compat import pytree
from shardfn._dtensor_core.layout import Axes, devices_in, in_mesh_order, without
from shardfn._dtensor_core.placement import vary
from shardfn._dtensor_core.rules.primitives import Border
from shardfn._dtensor_core.trees import Leaf, argument_specs, with_specs
from shardfn._dtensor_core.varying import Manual, inside
from shardfn.collectives import axis_index
from shardfn.errors import ShardingError
from shardfn.mesh import Mesh, checked_mesh
from shardfn.partition_spec import Merged, P, names_in
from shardfn.shard import mesh_for, name_of
from shardfn.with_sharding import resolved


def _new_axes(mesh: Mesh, axis_names: Any, where: str) -> Axes:
    outer = state.manual.axes if state.manual else ()
    if state.manual and state.manual.mesh != mesh:
        raise ShardingError(f"{where} is on {mesh}, inside a shard_map on {state.manual.mesh}. Use one mesh.")
    names = [axis_names] if not isinstance(axis_names, Collection) or isinstance(axis_names, str) else axis_names
    axes = (
        in_mesh_order(mesh.axis(name, f"{where}: axis_names") for name in names)
        if axis_names
        else without(mesh.axes, outer)
    )
    if taken := [axis.name for axis in axes if axis in outer]:
        raise ShardingError(
            f"{where}: {taken[0]!r} is already manual in the shard_map around it. Leave it out of axis_names."
        )
    return axes


def _splits(leaf: Leaf, mesh: Mesh, manual: Axes) -> tuple[P, tuple[Axes, ...], Axes]:
    """A leaf's spec, the axes that split each dim, and those over which a sum is pending."""
    _, spec = resolved(leaf._replace(spec=leaf.spec or P()), mesh)
    about = f"{leaf.path} has shape {tuple(leaf.value.shape)} and spec {spec} on {mesh}"
    if any(isinstance(entry, Merged) for entry in spec):
        raise ShardingError(f"{about}: a device's block must be one chunk of each dim. Use a plain spec.")
    if others := [name for name in spec.axis_names if mesh.axis(name) not in manual]:
        raise ShardingError(
            f"{about}, but only {[axis.name for axis in manual]} are manual here. Add {others[0]!r} to axis_names, or drop it."
        )
    entries = (*spec, *[None] * leaf.value.ndim)[: leaf.value.ndim]
    return (
        spec,
        tuple(tuple(map(mesh.axis, names_in(entry))) for entry in entries),
        tuple(map(mesh.axis, sorted(spec.unreduced))),
    )


def _pinned(x: Tensor, mesh: Mesh, manual: Axes, splits: tuple[Axes, ...], pending: Axes) -> Tensor:
    """The manual axes do what the spec says and no more. The other axes may split any dim."""
    automatic = len(in_mesh_order(manual, state.manual.axes if state.manual else ())) < len(mesh.axes)
    if automatic and any(splits):  # the border places those axes itself; naming them here would close their dims
        manual, splits = without(manual, in_mesh_order(*splits)), ((),) * x.ndim
    entries = [tuple(axis.name for axis in axes) or (P.UNCONSTRAINED if automatic else None) for axes in splits]
    return placement.constrained(x, mesh, P(*entries, unreduced=[axis.name for axis in pending]), manual)


def _enter(leaf: Leaf, body: Manual, manual: Axes) -> Any:
    x, mesh = leaf.value, body.mesh
    if not isinstance(x, Tensor):
        if isinstance(leaf.spec, P) and leaf.spec.axis_names and x is not None:
            raise ShardingError(
                f"{leaf.path} has the spec {leaf.spec}, but is a {type(x).__name__}. Only a tensor can be split: "
                "convert it with torch.as_tensor, or give it the spec None."
            )
        return x
    spec, splits, pending = _splits(leaf, mesh, manual)
    for dim, axes in enumerate(splits):
        if x.shape[dim] % devices_in(axes):
            raise ShardingError(
                f"{leaf.path} has shape {tuple(x.shape)} and spec {spec} on {mesh}, but dim {dim} does not divide by "
                f"{devices_in(axes)}, and every device must see the same shape. Pad that dim, or use `shard`."
            )
    block = placement.crossed(_pinned(x, mesh, manual, splits, ()), mesh, Border(True, splits))
    if pending:  # in the body, the addends of a pending sum are a varying value
        with inside(body):
            block = torch.where(axis_index([axis.name for axis in pending]) == 0, block, torch.zeros_like(block))
    return vary(block, mesh, body.unchecked)


def _leave(leaf: Leaf, mesh: Mesh, manual: Axes, check: bool) -> Any:
    x = leaf.value
    if not isinstance(x, Tensor):
        return x
    spec, splits, pending = _splits(leaf, mesh, manual)
    named, varying = in_mesh_order(*splits), placement.varying_axes(x)
    unnamed = tuple(axis for axis in without(manual, (*named, *pending)) if axis in varying)
    if unnamed and check:
        name = unnamed[0].name
        raise ShardingError(
            f"{leaf.path} of shape {tuple(x.shape)} differs between the devices of axis {name!r} of {mesh}, but its "
            f"out_spec {spec} promises one value for all of them. Combine the values with psum(x, {name!r}), or keep "
            f"them all by naming {name!r} in the spec."
        )
    summed = tuple(axis for axis in pending if axis in varying)
    joined = placement.crossed(vary(x, mesh, named), mesh, Border(False, splits, summed, unnamed))
    return _pinned(joined, mesh, manual, splits, pending)


def _version(value: Any) -> int:
    """It changes when a tensor is written to."""
    bare = compat.unwrapped(value) if isinstance(value, Tensor) else None
    return root_of(bare).writes if isinstance(bare, Sharded) else 0


def shard_map(
    fn: Callable[..., Any] | None = None,
    *,
    in_specs: Any,
    out_specs: Any,
    mesh: Mesh | None = None,
    axis_names: str | Collection[str] | None = None,
    check_vma: bool = True,
) -> Any:
    """Run `fn` on each device's blocks. Use it as a call or as a decorator.

    `axis_names` makes only those axes manual; along the others, tensors stay global. With `check_vma=False` a result
    that varies over an axis may be returned under a spec that omits it, on your word that the devices agree. Then,
    as in JAX, a gradient taken in the body is each device's own, with no implicit sum.
    """
    checked_mesh(mesh, "shard_map")

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(fn):
            raise ShardingError(
                f"shard_map takes a function first, and the rest by keyword, as in mesh=...; got {fn!r}."
            )
        where = f"shard_map({name_of(fn)})"

        @functools.wraps(fn, updated=())
        def mapped(*args: Any, **kwargs: Any) -> Any:
            on = mesh_for(mesh, (in_specs, out_specs), pytree.tree_leaves(args), where)
            manual = _new_axes(on, axis_names, where)
            outer = state.manual or Manual(on, ())
            unchecked = in_mesh_order(outer.unchecked, () if check_vma else manual)
            body, leaves = (
                Manual(on, in_mesh_order(outer.axes, manual), unchecked),
                argument_specs(args, in_specs, where),
            )
            blocks = [_enter(leaf, body, manual) for leaf in leaves]
            versions = list(map(_version, blocks))
            with inside(body):
                result = fn(*pytree.tree_unflatten(blocks, pytree.tree_structure(args)), **kwargs)
            for leaf, block, version in zip(leaves, blocks, versions):
                if _version(block) != version:
                    is_parameter = leaf.value.requires_grad and leaf.value.is_leaf
                    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
                        leaf.value.copy_(_leave(leaf._replace(value=block), on, manual, check_vma))
            outputs = [
                _leave(leaf, on, manual, check_vma) for leaf in with_specs(result, out_specs, f"{where}: result")
            ]
            return pytree.tree_unflatten(outputs, pytree.tree_structure(result))

        return torch.compiler.disable(mapped)

    return decorate if fn is None else decorate(fn)
