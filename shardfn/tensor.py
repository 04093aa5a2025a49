"""`ShardedTensor`."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import attrs
import torch
from torch import Tensor

from shardfn import pickling
from shardfn._dtensor_core.guards.checks import ENGINE_ATTRIBUTES
from shardfn._dtensor_core.host import dispatcher, operators
from shardfn._dtensor_core.layout import blocks
from shardfn._dtensor_core.layout.layout import Layout
from shardfn._dtensor_core.layout.mesh import Mesh, NamedSharding
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.runtime.backends import backend_of
from shardfn._dtensor_core.tensor import aliasing, boxes, proofs, raw_memory
from shardfn._dtensor_core.tensor.cell import Sharded
from shardfn._dtensor_core.tensor.dispatch import dispatch, fx_refusal
from shardfn._dtensor_core.tensor.eager import across_meshes
from shardfn._dtensor_core.tensor.eager.value import TwoMeshes, Value, value_of
from shardfn._dtensor_core.tensor.surroundings import (
    current_tracer,
    is_tracing,
)
from shardfn.errors import ShardingError
from shardfn.inspecting.display import describe
from shardfn.partition_spec import P

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_OWN = tuple(name for name in ENGINE_ATTRIBUTES if name != "_is_param")
"""The attributes that are ours, and not the user's or torch's."""


@attrs.frozen(eq=False)
class Shard:
    """One device's block: `data` is `full[index]`, or an addend of that where a sum is pending."""

    device: int
    index: tuple[slice | Tensor, ...]
    data: Tensor


class ShardedTensor(Sharded):
    """A tensor with its global shape, whose blocks live on a mesh. Make one with `device_put` or `from_local`."""

    _boxed: Value

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise ShardingError("A ShardedTensor is made by device_put, from_local or a `shard`ed function.")

    @classmethod
    @dispatcher.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if dispatcher.is_fx_tracing():
            raise fx_refusal()
        placement.watch_operands((*args, *kwargs.values()) if kwargs else args)
        try:
            return dispatch(op, args, kwargs or {})
        except TwoMeshes:
            if op is across_meshes.UNSCALE:
                return across_meshes.mesh_by_mesh(dispatch, op, args, kwargs or {})
            if (together := across_meshes.on_one_mesh(op, args, kwargs or {})) is None:
                raise
        for tensor in together[2]:
            placement.returns_gradient(tensor)
        return dispatch(op, *together[:2])

    @property
    def _layout(self) -> Layout:
        with dispatcher.below_autograd():
            layout = placement.visible_layout(self)
        if layout is None:
            raise ShardingError(
                f"A tensor of shape {tuple(self.shape)} inside `shard` has no spec yet: the planner chooses after "
                "tracing. Pin one with with_sharding_constraint, or look at f.plan(...)."
            )
        return layout

    @property
    def mesh(self) -> Mesh:
        return self._cell.value.mesh

    @property
    def spec(self) -> P:
        return self._layout.spec

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec)

    @property
    def addressable_shards(self) -> list[Shard]:
        """The blocks in this process, by rank. Replicas in one process share their `data`, on the first one's GPU."""
        value, mesh = value_of(self), self.mesh
        backend, shards = backend_of(mesh), []
        for point in () if mesh.is_outside else backend.points(mesh.axes):
            held = [blocks.selection(dim, point) for dim in value.layout.dims]
            index = tuple(s if isinstance(s, slice) else torch.from_numpy(s) for s in held)
            shards.append(Shard(mesh.rank_at(point), index, value.blocks[backend.index(value.layout.axes, point)]))
        return sorted(shards, key=lambda shard: shard.device)

    @torch.compiler.disable
    def full_tensor(self) -> Tensor:
        """The whole tensor, plain, on every rank. Differentiable."""
        return placement.gathered(self)

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        """A plain tensor takes this one's sharding."""
        if not isinstance(new, Sharded):
            new = placement.moved(
                new.detach(), self.mesh, self._layout.pending(()).spec if new.shape == self.shape else P()
            )
        _DATA.__set__(self, new)
        self._cell = new._cell  # type: ignore[attr-defined]

    @property
    def grad(self) -> Tensor | None:
        if tracer := current_tracer():
            tracer.note_use_of_grad(self, sets=False)
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, new: Tensor | None) -> None:
        if tracer := current_tracer():
            tracer.note_use_of_grad(self, sets=True)
        elif new is not None and placement.mesh_under(new) is None and new.shape == self.shape:
            new = placement.moved(new, self.mesh, self._layout.pending(()).spec).to(self.device)
        _GRAD.__set__(self, new)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    def _whole(self, what: str) -> Tensor:
        proofs.refuse("a conversion that takes its values to Python", [self])
        with dispatcher.below_autograd():
            return aliasing.current_driver().gather(self, what)

    def _number(self) -> Tensor:
        if self.numel() != 1:
            raise ValueError("only one element tensors can be converted to Python scalars")
        return self._whole("A Python value (.item(), or a branch)")

    # `torch.tensor([x, y])` calls these with `__torch_dispatch__` switched off.
    def __float__(self) -> float:
        number = self._number()
        with dispatcher.plain_torch():
            return float(number)

    def __index__(self) -> int:
        if self.numel() != 1 or self.is_floating_point() or self.is_complex():
            raise TypeError("only integer tensors of a single element can be converted to an index")
        number = self._number()
        with dispatcher.plain_torch():
            return int(number)

    def untyped_storage(self) -> torch.UntypedStorage:
        return raw_memory.storage_of(self)

    def data_ptr(self) -> raw_memory.Address:  # type: ignore[override]
        return raw_memory.storage_of(self).data_ptr() + int(self.storage_offset()) * self.element_size()

    def share_memory_(self) -> NoReturn:
        raw_memory.refuse("share_memory()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raw_memory.refuse("DLPack")

    def apply_(self, callable: Any) -> NoReturn:
        raw_memory.refuse("apply_")

    def map_(self, tensor: Tensor, callable: Any) -> NoReturn:
        raw_memory.refuse("map_")

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError("A sharded tensor's memory is in blocks. Use x.full_tensor().")  # as `hasattr` expects

    def tolist(self) -> Any:
        values = self._whole("A Python list (.tolist())")
        with dispatcher.plain_torch():
            return values.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy of the whole tensor: writing into it does not change this one."""
        if self.requires_grad and not force and torch.is_grad_enabled():
            raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
        values = self._whole("A NumPy array")
        with dispatcher.plain_torch():
            return values.clone().numpy(force=force)

    def __format__(self, spec: str) -> str:
        if self.ndim == 0 and (spec or not is_tracing()):
            return format(self.item(), spec)
        return object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return describe(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "Only tensors created explicitly by the user (graph leaves) support the deepcopy protocol"
            )
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({name: copy.deepcopy(item, memo) for name, item in vars(self).items() if name not in _OWN})
        twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __copy__(self) -> Tensor:
        twin = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update({name: item for name, item in vars(self).items() if name not in _OWN})
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        attributes = {name: item for name, item in vars(self).items() if name not in (*_OWN, "_is_param")}
        return pickling.restore_tensor, (pickling.plain_data(self, attributes),)

    # torch.distributed.checkpoint calls one of the first two on every rank, then the third for each box that it picks.

    def __create_write_items__(self, fqn: str, tensor: Any) -> list[Any]:
        from shardfn._dtensor_core.tensor.dcp_items import write_items

        value = boxes.as_boxes(value_of(self))
        if not self._layout.is_plain:
            self._boxed = value
        return write_items(fqn, self.shape, boxes.boxes_of(value))

    def __create_chunk_list__(self) -> list[Any]:
        from shardfn._dtensor_core.tensor.dcp_items import chunks

        try:
            return chunks(boxes.boxes_of(boxes.to_overwrite(self)))
        except ShardingError as error:  # DCP would take any ValueError for a fault in the checkpoint's index
            raise RuntimeError(error) from error

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        value = value_of(self)
        return dict(boxes.boxes_of((value.settled or value) if value.layout.is_plain else self._boxed))[index.offset]


def may_take_data(tensor: Tensor, data: Tensor) -> bool:
    """What torch asks before `tensor.data = data`, and in `Module.to`.

    Its own answer would let a plain tensor take a sharded one's empty storage, and crash at the next op. It would also
    refuse to go from meta to a real device, and so make `to_empty` untie weights.
    """
    if not isinstance(data, Sharded):
        return _torchs_answer(tensor, data)
    if not isinstance(tensor, Sharded):
        raise ShardingError(
            f"A plain tensor of shape {tuple(tensor.shape)} can't become sharded by assigning to its .data. "
            "Use shard_module, or put nn.Parameter(device_put(...)) in its place."
        )
    return True


_torchs_answer: Any = operators.composite_kernel(torch.ops.aten._has_compatible_shallow_copy_type.default)
Sharded.public = ShardedTensor
