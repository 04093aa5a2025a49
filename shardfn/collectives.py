"""The collectives of `shard_map`, with the arguments of their `jax.lax` namesakes.

Each is written as leaving the devices' own values for the global value that they make up, and entering again another
way. The engine finds the collective between the two, and transposes, jvps and batching rules follow from the borders'.
"""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Number
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core import compat, placement
from shardfn._dtensor_core.cell import state
from shardfn._dtensor_core.compat import pytree
from shardfn._dtensor_core.dispatch import dispatch
from shardfn._dtensor_core.eager import driver as eager
from shardfn._dtensor_core.layout import Axes, devices_in, without
from shardfn._dtensor_core.placement import Permute, Place, crossed, linear, varying_axes
from shardfn._dtensor_core.rules.primitives import Border, Permutation, axis_place
from shardfn._dtensor_core.varying import vary
from shardfn._dtensor_core.world import local_device
from shardfn.errors import ShardingError, suggest
from shardfn.mesh import Mesh
from shardfn.partition_spec import P

AxisName = str | Sequence[str]


def _manual_axes(name: str, axis_name: AxisName, x: Any = None, groups: Any = None) -> tuple[Mesh, Axes]:
    if groups is not None:
        raise ShardingError(f"{name}: axis_index_groups is not supported. Give the groups a mesh axis of their own.")
    names = (axis_name,) if not isinstance(axis_name, tuple | list | set | frozenset) else tuple(axis_name)
    names = tuple(sorted(names)) if isinstance(axis_name, set | frozenset) else names
    mesh, manual = state.manual or (None, ())
    if compat.running_autograd_number() is not None:  # a backward pass may run after its shard_map has returned
        meshes = (placement.mesh_under(leaf) for leaf in pytree.tree_leaves(x) if isinstance(leaf, Tensor))
        mesh = mesh or next(filter(None, meshes), None)
        manual = mesh.axes if mesh else ()
    if mesh is None:
        raise ShardingError(
            f"{name} over {axis_name!r} is called outside shard_map. Call it in the function that shard_map runs; "
            "elsewhere tensors are global, and x.sum(0) or device_put does the job."
        )
    known = [axis.name for axis in manual]
    for one in names:
        if one not in known:
            hint = " Add it to shard_map's axis_names." if one in mesh.axis_names else suggest(one, known)
            raise ShardingError(f"{name}: {one!r} is not one of the manual axes {known} of {mesh}.{hint}")
    if len(set(names)) < len(names):
        raise ShardingError(f"{name}: {axis_name!r} names an axis twice. Name each once.")
    return mesh, tuple(map(mesh.axis, names))


def _each(fn: Callable[[Tensor], Tensor], tree: Any, mesh: Mesh) -> Any:
    def one(leaf: Any) -> Any:
        return (
            leaf
            if leaf is None
            else fn(leaf if isinstance(leaf, Tensor) else torch.tensor(leaf, device=local_device(mesh.device_type)))
        )

    return pytree.tree_map(one, tree)


def _dim(name: str, argument: str, dim: Any, ndim: int) -> int:
    if not isinstance(dim, Integral) or not -ndim <= int(dim) < ndim:
        raise ShardingError(f"{name}: {argument}={dim!r} is out of range for {ndim} dims.")
    return int(dim) % ndim


def _border(inward: bool, x: Tensor, dim: int, axes: Axes) -> Border:
    return Border(inward, tuple(axes if at == dim else () for at in range(x.ndim)))


def _joined(x: Tensor, mesh: Mesh, axes: Axes, dim: int) -> Tensor:
    return crossed(vary(x, mesh, axes), mesh, _border(False, x, dim, axes))


def _summed(x: Tensor, mesh: Mesh, axes: Axes) -> Tensor:
    return crossed(x.to(torch.int32) if x.dtype == torch.bool else x, mesh, Border(False, ((),) * x.ndim, axes))


def _chunk(name: str, x: Tensor, mesh: Mesh, axes: Axes, dim: int, tiled: bool) -> Tensor:
    ways = devices_in(axes)
    if x.shape[dim] % ways if tiled else x.shape[dim] != ways:
        raise ShardingError(
            f"{name}: dim {dim} has size {x.shape[dim]}, and {[axis.name for axis in axes]} of {mesh} has {ways} devices. "
            + ("Pad it to a multiple of that." if tiled else "The two must be equal, unless tiled=True.")
        )
    return crossed(x, mesh, _border(True, x, dim, axes))


def _on_every_device(x: Tensor, mesh: Mesh, axes: Axes) -> Tensor:
    """Communicate now, and not when the value is first needed."""
    everywhere = Place(mesh, P(*[P.UNCONSTRAINED] * x.ndim), axes)
    return linear(x, everywhere, everywhere)


def psum(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The sum over the devices along `axis_name`. A value that does not vary is multiplied by their number."""
    mesh, axes = _manual_axes("psum", axis_name, x, axis_index_groups)

    def one(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf * devices_in(axes) if isinstance(leaf, Number) else leaf  # type: ignore[operator]
        same = without(axes, varying_axes(leaf))
        total = _on_every_device(_summed(leaf, mesh, without(axes, same)), mesh, axes)
        return total * devices_in(same) if same else total

    return pytree.tree_map(one, x)


def pmean(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The mean over the devices along `axis_name`."""
    ways = devices_in(_manual_axes("pmean", axis_name, x, axis_index_groups)[1])
    return pytree.tree_map(lambda total: None if total is None else total / ways, psum(x, axis_name))


def _extreme(name: str, best: Callable[..., Tensor], x: Any, axis_name: AxisName, groups: Any) -> Any:
    mesh, axes = _manual_axes(name, axis_name, x, groups)

    def one(leaf: Tensor) -> Tensor:
        differing = tuple(axis for axis in axes if axis in varying_axes(leaf))
        return _on_every_device(best(_joined(leaf[None], mesh, differing, 0), 0), mesh, axes)

    return _each(one, x, mesh)


def pmax(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The maximum over the devices along `axis_name`. Devices that tie share the gradient."""
    return _extreme("pmax", torch.amax, x, axis_name, axis_index_groups)


def pmin(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any:
    """The minimum over the devices along `axis_name`. Devices that tie share the gradient."""
    return _extreme("pmin", torch.amin, x, axis_name, axis_index_groups)


def all_gather(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: None = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """Every device's value, stacked on a new dim `axis`, or with `tiled` joined along it.

    The result counts as varying unless `to="invarying"`.
    """
    mesh, axes = _manual_axes("all_gather", axis_name, x, axis_index_groups)
    if to not in ("varying", "invarying", "invariant", "reduced"):
        raise ShardingError(f"all_gather: to={to!r} must be 'varying', 'invarying' or 'reduced'.")

    def one(leaf: Tensor) -> Tensor:
        dim = _dim("all_gather", "axis", axis, leaf.ndim + (not tiled))
        joined = _joined(leaf if tiled else leaf.unsqueeze(dim), mesh, axes, dim)
        return vary(joined, mesh, axes) if to == "varying" else _on_every_device(joined, mesh, axes)

    return _each(one, x, mesh)


def psum_scatter(
    x: Any, axis_name: AxisName, *, scatter_dimension: int = 0, axis_index_groups: None = None, tiled: bool = False
) -> Any:
    """Each device's chunk of the sum. Without `tiled`, the dim has one entry for each device, and is dropped."""
    mesh, axes = _manual_axes("psum_scatter", axis_name, x, axis_index_groups)

    def one(leaf: Tensor) -> Tensor:
        dim = _dim("psum_scatter", "scatter_dimension", scatter_dimension, leaf.ndim)
        chunk = _chunk("psum_scatter", _summed(vary(leaf, mesh, axes), mesh, axes), mesh, axes, dim, tiled)
        return chunk if tiled else chunk.squeeze(dim)

    return _each(one, x, mesh)


def all_to_all(
    x: Any,
    axis_name: AxisName,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: None = None,
    tiled: bool = False,
) -> Any:
    """Chunk `i` of `split_axis` goes to device `i`, which joins what it gets along `concat_axis`.

    Without `tiled`, `split_axis` has one entry for each device and is dropped, and `concat_axis` is a new dim.
    """
    mesh, axes = _manual_axes("all_to_all", axis_name, x, axis_index_groups)

    def one(leaf: Tensor) -> Tensor:
        split = _dim("all_to_all", "split_axis", split_axis, leaf.ndim)
        concat = _dim("all_to_all", "concat_axis", concat_axis, leaf.ndim)
        if not tiled:
            stacked = _joined(leaf.movedim(split, 0).unsqueeze(concat + 1), mesh, axes, concat + 1)
            return _chunk("all_to_all", stacked, mesh, axes, 0, tiled).squeeze(0)
        chunks = _chunk("all_to_all", _joined(leaf[None], mesh, axes, 0), mesh, axes, split + 1, tiled)
        return chunks.movedim(0, concat).flatten(concat, concat + 1)

    return _each(one, x, mesh)


def ppermute(x: Any, axis_name: AxisName, perm: Iterable[tuple[int, int]]) -> Any:
    """For each `(source, destination)`, one device's value goes to another. A device that gets none has zeros."""
    mesh, axes = _manual_axes("ppermute", axis_name, x)
    ways, pairs = devices_in(axes), list(perm) if isinstance(perm, Iterable) else [perm]
    valid = all(
        isinstance(p, tuple | list) and len(p) == 2 and all(isinstance(i, Integral) and 0 <= int(i) < ways for i in p)
        for p in pairs
    )
    if not valid or any(len(set(side)) < len(pairs) for side in zip(*pairs)):
        raise ShardingError(
            f"ppermute: {pairs} is not a permutation of the {ways} devices along {axis_name!r}. "
            f"Write (source, destination) pairs from 0 to {ways - 1}, with no source or destination twice."
        )
    there, back = (
        Permute(mesh, Permutation(axes, frozenset((int(p[i]), int(p[1 - i])) for p in pairs))) for i in (0, 1)
    )
    return _each(lambda leaf: linear(vary(leaf, mesh, axes), there, back), x, mesh)


def axis_index(axis_name: AxisName) -> Tensor:
    """This device's place along `axis_name`, as a 0-d integer tensor."""
    mesh, axes = _manual_axes("axis_index", axis_name)
    device = local_device(mesh.device_type)
    with compat.below_autograd():
        anchor = None if state.trace else eager.lift(torch.empty(0, device=device), mesh)
        return dispatch(axis_place, (axes, device, anchor), {})


def axis_size(axis_name: AxisName) -> int:
    """The number of devices along `axis_name`."""
    return devices_in(_manual_axes("axis_size", axis_name)[1])


def pcast(x: Any, axis_name: AxisName, *, to: str) -> Any:
    """Change a value's type and move nothing: `varying` from invariant, or `unreduced`, a pending sum, from varying."""
    mesh, axes = _manual_axes("pcast", axis_name, x)
    if to == "varying":
        return _each(lambda leaf: vary(leaf, mesh, axes), x, mesh)
    if to == "unreduced":
        return _each(lambda leaf: _summed(vary(leaf, mesh, axes), mesh, axes), x, mesh)
    if to == "reduced" and not any(
        set(axes) & set(varying_axes(leaf)) for leaf in pytree.tree_leaves(x) if isinstance(leaf, Tensor)
    ):
        return x  # the gradient of an invariant value is already left pending until it is needed
    raise ShardingError(
        f"pcast: can't cast to {to!r}. The types are 'varying', 'unreduced', and for an invariant value 'reduced'. "
        "To make a varying value invariant, use psum or pmean."
    )


def pvary(x: Any, axis_name: AxisName) -> Any:
    """Short for `pcast(x, axis_name, to="varying")`."""
    return pcast(x, axis_name, to="varying")
