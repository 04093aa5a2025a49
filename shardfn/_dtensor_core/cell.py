"""The tensor subclass's insides, common to both drivers: a cell that holds its current value."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from shardfn._dtensor_core import compat
from shardfn._dtensor_core.aval import Aval


class Link(NamedTuple):
    """How a view comes from its parent: it is result `number` of `op(parent, *args, **kwargs)`."""

    parent: Cell
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    number: int | None


class Cell:
    """Holds a value: blocks when eager, a variable of the graph in a trace. Both have `.aval` and `.mesh`.

    A view is computed like any other value and remembers its parent. A write goes up to the root and is counted
    there, and a view that has missed one is computed again. So it does not matter whether blocks share memory.
    """

    __slots__ = ("link", "root", "shared", "value", "writes")

    def __init__(self, value: Any, link: Link | None = None) -> None:
        self.value, self.link = value, link
        self.root: Cell | None = link and (link.parent.root or link.parent)
        self.writes: int = self.root.writes if self.root else 0
        self.shared = False
        """Another root has the same blocks, so they must be copied before a write."""


class Sharded(Tensor):
    """The base of `ShardedTensor`, which sets `public` to itself."""

    public: ClassVar[type[Sharded]]
    _cell: Cell
    __torch_function__ = compat.no_torch_function


def wrap(cell: Cell, aval: Aval | None = None) -> Sharded:
    shape, stride, offset, dtype, device, _ = aval or cell.value.aval
    tensor = compat.make_wrapper(Sharded.public, shape, stride, offset, None, dtype, torch.strided, device)
    tensor._cell = cell
    return tensor


def root_of(tensor: Sharded) -> Cell:
    return tensor._cell.root or tensor._cell


def aval_of(tensor: Tensor) -> Aval:
    return tensor._cell.value.aval if isinstance(tensor, Sharded) else Aval.of(tensor)


class _State(threading.local):
    trace: Any = None
    """The trace being recorded, if any."""
    manual: Any = None
    """Inside `shard_map`: the mesh and the manual axes."""


state = _State()


class hooks:
    """What the engine needs from the layers above it, which fill these in."""

    dispatch: ClassVar[Callable[..., Any]]
    """`(op, args, kwargs)`: any op on sharded tensors."""
    watch: ClassVar[Callable[[Tensor], None]]
    """Arrange that a tensor's gradient gets the tensor's own placement."""


def current(cell: Cell) -> Any:
    """The cell's value, brought up to date."""
    link = cell.link
    if link is not None and cell.root is not None and cell.writes != cell.root.writes:
        with compat.below_autograd():
            fresh = hooks.dispatch(link.op, (wrap(link.parent), *link.args), link.kwargs)
        cell.value = (fresh if link.number is None else fresh[link.number])._cell.value
        cell.writes = cell.root.writes
    return cell.value
