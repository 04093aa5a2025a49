"""Factories in code that runs op by op, where no sharded operand would bring them to the engine."""

import math
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.host import dispatcher, schemas
from shardfn._dtensor_core.layout.aval import Aval
from shardfn._dtensor_core.layout.layout import Layout, Part, without
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.rules import propagator
from shardfn._dtensor_core.rules.call import extracted, filled, mapped
from shardfn._dtensor_core.rules.rule import op_names
from shardfn._dtensor_core.runtime.backends import backend_of
from shardfn._dtensor_core.tensor import proofs, sampling
from shardfn._dtensor_core.tensor.cell import Cell, Sharded, wrap
from shardfn._dtensor_core.tensor.dispatch import dispatch
from shardfn._dtensor_core.tensor.eager import driver as eager
from shardfn._dtensor_core.tensor.eager.value import Value, absent, kind_of
from shardfn._dtensor_core.tensor.surroundings import (
    is_tracing,
    manual_axes,
)

_LARGE = 1 << 16
"""A factory's result with fewer elements is replicated."""

_FILLS: dict[str, Any] = {"empty": None, "empty_strided": None, "zeros": 0, "ones": 1, "full": ...}


class Factories(dispatcher.TorchDispatchMode):
    """Random factories draw from the engine's stream. With `split`, constant ones are sharded too, so that they can
    be drawn into and written to, and large results are made block by block.
    """

    def __init__(self, mesh: Mesh, split: bool) -> None:
        super().__init__()
        self.mesh, self.split = mesh, split

    def blank(self, aval: Aval) -> Tensor:
        dims = [[Part(size)] for size in aval.shape]
        if self.split and math.prod(aval.shape) >= _LARGE:
            axes = without(self.mesh.axes, manual_axes())
            dims[aval.shape.index(max(aval.shape))] = [Part(max(aval.shape), axes)]
        layout = Layout.of(dims)
        if self.mesh.is_outside:
            return wrap(Cell(absent(kind_of(self.mesh, aval, layout))))
        held = backend_of(self.mesh).empty(aval, layout)
        return wrap(Cell(Value(kind_of(self.mesh, aval, layout), held)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return proofs.as_one_op(lambda: self._run(op, types, args, kwargs), op, args, kwargs)

    def _run(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Sharded) for kind in types):
            return Sharded.public.__torch_dispatch__(op, types, args, kwargs)
        if is_tracing() or dispatcher.in_engine():
            return op(*args, **kwargs)
        name = op_names(op)[1].removeprefix("aten::")
        if torch.Tag.nondeterministic_seeded in op.tags:
            if sampling.is_sampler(op):
                return sampling.sampled(op, args, kwargs, self.blank)
            if extracted((args, kwargs))[1] and propagator.rule_for(op) is None:
                return self._on_plain_tensors(op, args, kwargs)
        elif self.split and name in _FILLS and "out" not in kwargs and kwargs.get("layout") in (None, torch.strided):
            (aval,) = filter(None, propagator.describe(op, args, kwargs, ()).results)
            if aval == aval.dense() and aval.device.type == self.mesh.device_type:
                made = self.blank(aval)
                return made if _FILLS[name] is None else made.fill_(args[1] if name == "full" else _FILLS[name])
        return op(*args, **kwargs)

    def _on_plain_tensors(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A random op that has only plain operands draws as if they were replicated."""
        if "out" in kwargs and (twin := schemas.out_of_place(op)) and sampling.is_sampler(twin):
            out, rest = kwargs["out"], {name: value for name, value in kwargs.items() if name != "out"}
            rest |= {"dtype": out.dtype} if "dtype" in schemas.by_name(twin, (), {}) else {}
            drawn = sampling.sampled(twin, args, rest, self.blank)
            return out.resize_(drawn.shape).copy_(drawn)
        template, tensors = extracted((args, kwargs))
        lifted = [eager.lift(tensor, self.mesh) for tensor in tensors]  # they share memory, so writes arrive
        originals = dict(zip(map(id, lifted), tensors))
        return mapped(lambda t: originals.get(id(t), t), dispatch(op, *filled(template, lifted)), Tensor)
