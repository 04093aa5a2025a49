"""Putting tensors on a mesh, taking them off, and pinning their layout."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.host import dispatcher, trees
from shardfn._dtensor_core.host.keywords import jax_keywords
from shardfn._dtensor_core.layout import blocks
from shardfn._dtensor_core.layout.layout import Layout, devices_in
from shardfn._dtensor_core.layout.mesh import Mesh, NamedSharding, checked_shape, layout_of
from shardfn._dtensor_core.layout.spec_trees import array_as_tensor, warn_if_unapplied, with_specs
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.primitives.local_blocks import LocalBlock
from shardfn._dtensor_core.primitives.specs import resolved
from shardfn._dtensor_core.runtime.ranks import provenance
from shardfn._dtensor_core.tensor import rank_checks
from shardfn._dtensor_core.tensor.cell import Sharded
from shardfn._dtensor_core.tensor.surroundings import is_tracing
from shardfn.errors import ShardingError
from shardfn.partition_spec import P, names_in


def _each_tensor(fn: Callable[[Tensor, Mesh, P], Tensor], tree: Any, shardings: Any, name: str) -> Any:
    given = with_specs(tree, shardings, f"{name}: tree")
    leaves = [
        leaf if leaf.spec is None else leaf._replace(value=array_as_tensor(leaf.value, leaf.path)) for leaf in given
    ]
    for leaf in leaves:
        if leaf.spec is not None and isinstance(leaf.value, torch.nn.Module):
            raise ShardingError(f"{leaf.path} is a module. Use shard_module, or pass dict(module.named_parameters()).")
        warn_if_unapplied(leaf)
    targets = [resolved(leaf) if isinstance(leaf.value, Tensor) and leaf.spec is not None else None for leaf in leaves]
    paths = [leaf.path.removeprefix(f"{name}: ") for leaf in leaves]
    placings = [(path, leaf.value, *to) for path, leaf, to in zip(paths, leaves, targets) if to]
    checksums = {} if is_tracing() else rank_checks.check_placing(name, placings)
    values = []
    for path, leaf, target in zip(paths, leaves, targets):
        with provenance.known(checksums.get(path)):
            values.append(fn(leaf.value, *target) if target else leaf.value)
    return trees.flatten(tree)[1].unflatten(values)


@torch.compiler.disable
@jax_keywords(x="tree", xs="tree", device="shardings", out_shardings="shardings")
def device_put(tree: Any, shardings: Any) -> Any:
    """Copies of the tensors and NumPy arrays in `tree`, sharded. Differentiable.

    A plain one must be the same on every rank.
    `shardings` is a prefix of `tree`, of `NamedSharding`s or bare specs; `None` leaves a subtree as it is.
    """
    return _each_tensor(placement.moved, tree, shardings, "device_put")


reshard = device_put


@torch.compiler.disable
@jax_keywords(x="tree")
def with_sharding_constraint(tree: Any, shardings: Any) -> Any:
    """The same values, with their layout and their cotangents' pinned."""
    return _each_tensor(placement.constrained, tree, shardings, "with_sharding_constraint")


@torch.compiler.disable
@jax_keywords(x="tree")
def device_get(tree: Any) -> Any:
    """The tensors in `tree` as plain ones, whole on every rank. Differentiable."""
    wholes: dict[Hashable, Tensor] = {}

    def whole(x: Tensor) -> Tensor:
        # The names of a tied weight go on sharing memory, even after `state_dict()` has detached each.
        key = x._cell if isinstance(x, Sharded) and not x.requires_grad else id(x)
        if key not in wholes:
            wholes[key] = placement.gathered(x)
        return wholes[key]

    return trees.map_only(Tensor, whole, tree)


@torch.compiler.disable
def from_local(block: Tensor, sharding: NamedSharding | P, shape: Sequence[int] | None = None) -> Tensor:
    """A sharded tensor from this process's own part of it: see `NamedSharding.local_index`.

    Without `shape`, all ranks' blocks must have one shape. In one process the part is the whole.
    All ranks call it together: it checks that their blocks fit, and that replicas are equal.
    """
    if not isinstance(block, Tensor):
        raise ShardingError(f"from_local takes one tensor; got {type(block).__name__}. Call it on each tensor.")
    if placement.mesh_under(block) or is_tracing():
        raise ShardingError("from_local takes a plain tensor, outside `shard`. Use device_put for one that is sharded.")
    (leaf,) = with_specs(block, P() if sharding is None else sharding, "from_local: the block")
    mesh, spec = resolved(leaf)
    entries = (*spec, *[None] * block.ndim)
    ways = [devices_in(map(mesh.axis, names_in(entry))) if mesh.group else 1 for entry in entries[: block.ndim]]
    whole = [size * n for size, n in zip(block.shape, ways)] if shape is None else checked_shape(shape, "from_local")
    layout = layout_of(mesh, spec, whole, "from_local: the tensor")
    rank_checks.check_block(mesh, layout, block, inferred=shape is None)
    expected = layout.shape if mesh.own_point is None else blocks.local_shape(layout, mesh.own_point)
    if tuple(block.shape) != expected and not mesh.is_outside:
        raise ShardingError(
            f"from_local: the block has shape {tuple(block.shape)}, but this process's part of {layout.shape} under "
            f"{spec} on {mesh} has shape {expected}. Load the slices that NamedSharding.local_index(shape) gives."
        )
    if mesh.group is None:
        return placement.moved(block, mesh, spec)
    local = LocalBlock(mesh, layout, tuple(block.shape), inward=False)
    return placement.linear(block, local, attrs.evolve(local, inward=True))


@torch.compiler.disable
def make_array_from_callback(
    shape: Sequence[int],
    sharding: NamedSharding | P,
    data_callback: Callable[[tuple[slice, ...]], Any],
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A sharded tensor whose block at the slices `index` is `data_callback(index)`, a tensor or a NumPy array.

    A process asks once for each distinct block that it holds. On ranks, all call it together, as they do `from_local`.
    """
    name = "make_array_from_callback"
    if not callable(data_callback):
        raise ShardingError(f"{name} takes a shape, a sharding and a function; got {data_callback!r} for the last.")
    shape = checked_shape(shape, name)
    (leaf,) = with_specs(torch.empty(shape, device="meta"), P() if sharding is None else sharding, name)
    mesh, spec = resolved(leaf)
    layout, sharding = layout_of(mesh, spec, shape, name), NamedSharding(mesh, spec)

    def block_at(index: tuple[slice, ...]) -> Tensor:
        block = torch.as_tensor(array_as_tensor(data_callback(index), f"{name}: a block"), dtype=dtype)
        if block.shape != (wanted := tuple(part.stop - part.start for part in index)):
            raise ShardingError(f"{name}: the block at {index} has shape {wanted}; got {tuple(block.shape)}.")
        return block

    own = sharding.local_index(shape)
    if mesh.group and not is_tracing():
        return from_local(block_at(own), sharding, shape)
    points = blocks.points_along(layout.split, (0,) * len(mesh.axes))
    indices = [tuple(slice(*blocks.span(dim[0], point)) for dim in layout.dims) for point in points]
    whole = (first := block_at(indices[0])).new_empty(shape)
    for number, index in enumerate(indices):
        if (block := block_at(index) if number else first).dtype != first.dtype:
            raise ShardingError(f"{name}: the block at {index} is {block.dtype}, the first {first.dtype}. Give dtype=.")
        whole[index] = block
    return device_put(whole, sharding)


def typeof(x: Tensor) -> str:
    """Dtype, shape, split axes, pending sums (`U`) and varying axes (`V`), like `float32[8@data,4]{V:model}`.

    It sees through `torch.func`'s wrappers. Inside `shard` only the arguments' layouts are known yet.
    """
    if not isinstance(x, Tensor):
        raise ShardingError(f"typeof takes a tensor; got {type(x).__name__}.")
    with dispatcher.below_autograd():
        layout = placement.visible_layout(x) or Layout.whole(x.shape, placement.varying_axes(x))
    return f"{str(x.dtype).removeprefix('torch.')}{layout}"
