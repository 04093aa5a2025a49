"""`shard_map`: a function that sees one device's blocks, and communicates by hand."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import functorch, trees
from shardfn._dtensor_core.jit.function import mesh_for, name_of
from shardfn._dtensor_core.layout.layout import Axes, in_mesh_order, without
from shardfn._dtensor_core.layout.mesh import Mesh, checked_mesh
from shardfn._dtensor_core.layout.spec_trees import argument_specs, splittable, with_specs
from shardfn._dtensor_core.tensor.cell import Sharded, root_of
from shardfn._dtensor_core.tensor.surroundings import Manual, current_manual, manual_axes
from shardfn._dtensor_core.transforms.borders import as_it_lies, enter, leave, with_batch_axes
from shardfn._dtensor_core.transforms.varying import inside
from shardfn.errors import ShardingError


def _new_axes(mesh: Mesh, axis_names: Any, where: str) -> Axes:
    around, outer = current_manual(), manual_axes()
    if around and around.mesh != mesh:
        raise ShardingError(f"{where} is on {mesh}, inside a shard_map on {around.mesh}. Use one mesh.")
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


def _version(value: Any) -> int:
    """It changes when a tensor is written to."""
    bare = functorch.unwrapped(value) if isinstance(value, Tensor) else None
    return root_of(bare).writes if isinstance(bare, Sharded) else 0


def shard_map(
    fn: Callable[..., Any] | None = None,
    *,
    out_specs: Any,
    in_specs: Any = ...,
    mesh: Mesh | None = None,
    axis_names: str | Collection[str] | None = None,
    check_vma: bool = True,
) -> Any:
    """Run `fn` on each device's blocks. Use it as a call or as a decorator.

    Without `in_specs`, each argument is taken as it lies, and a plain one whole.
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
            on = mesh_for(mesh, (in_specs, out_specs), trees.leaves(args), where)
            manual = _new_axes(on, axis_names, where)
            outer = current_manual() or Manual(on, ())
            unchecked = in_mesh_order(outer.unchecked, () if check_vma else manual)
            body = Manual(on, in_mesh_order(outer.axes, manual), unchecked)
            leaves = list(map(splittable, argument_specs(args, None if in_specs is ... else in_specs, where)))
            if in_specs is ...:
                leaves = [as_it_lies(leaf, manual) for leaf in leaves]
            body = with_batch_axes(body, manual, leaves)
            blocks = [enter(leaf, body, manual) for leaf in leaves]
            versions = list(map(_version, blocks))
            with inside(body):
                result = fn(*trees.flatten(args)[1].unflatten(blocks), **kwargs)
            for leaf, block, version in zip(leaves, blocks, versions):
                if _version(block) != version:
                    is_parameter = leaf.value.requires_grad and leaf.value.is_leaf
                    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
                        leaf.value.copy_(leave(leaf._replace(value=block), body, manual, check_vma))
            outputs = map(splittable, with_specs(result, out_specs, f"{where}: result"))
            return trees.flatten(result)[1].unflatten(leave(leaf, body, manual, check_vma) for leaf in outputs)

        return torch.compiler.disable(mapped)

    return decorate if fn is None else decorate(fn)
