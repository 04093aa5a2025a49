"""The linear map behind `from_local` on ranks."""

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.layout.aval import Aval
from shardfn._dtensor_core.layout.layout import Layout
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.runtime.backends import backend_of
from shardfn._dtensor_core.runtime.ranks import agreement
from shardfn._dtensor_core.tensor.cell import Cell, wrap
from shardfn._dtensor_core.tensor.eager.value import Value, absent, kind_of, placed
from shardfn.errors import ShardingError


@attrs.frozen
class LocalBlock:
    """Between a rank's block and the tensor that all ranks' blocks make."""

    mesh: Mesh
    layout: Layout
    block_shape: tuple[int, ...]
    inward: bool

    def __call__(self, x: Tensor) -> Tensor:
        if self.inward:
            held = placed(x, self.mesh, self.layout.pending(()), copy=True).blocks[0]
            return torch.zeros(self.block_shape, dtype=x.dtype, device=x.device) if self.mesh.is_outside else held
        if self.mesh.is_outside:
            aval = Aval.contiguous(self.layout.shape, x.dtype, x.device if x.is_meta else backend_of(self.mesh).device)
            return wrap(Cell(absent(kind_of(self.mesh, aval, self.layout))))
        block = x.to(
            x.device if x.is_meta else backend_of(self.mesh).device, memory_format=torch.contiguous_format, copy=True
        )
        aval = Aval.contiguous(self.layout.shape, block.dtype, block.device)
        return wrap(Cell(Value(kind_of(self.mesh, aval, self.layout), [block], agreement.new_provenance(self.mesh))))

    def batched(self) -> "LocalBlock":
        raise ShardingError("from_local can't run under vmap on ranks. Call it on the whole batch, outside.")
