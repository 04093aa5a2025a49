"""Looking at values from inside `shard`, on every call, without breaking the trace."""

import builtins
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfn._dtensor_core.capture.trace import running_trace
from shardfn._dtensor_core.host import dispatcher, gpus, trees
from shardfn._dtensor_core.layout.layout import in_mesh_order
from shardfn._dtensor_core.primitives import effects
from shardfn._dtensor_core.runtime.backends import backend_of
from shardfn._dtensor_core.tensor.cell import Sharded
from shardfn._dtensor_core.tensor.eager.value import resharded, value_of
from shardfn._dtensor_core.tensor.surroundings import is_tracing
from shardfn.errors import ShardingError

__all__ = ["callback", "print"]


def _run_now(fn: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
    """Call `fn` on whole values: once, or in `shard_map` once for each device here that has values of its own."""
    with dispatcher.plain_torch():
        values = [value_of(x) if isinstance(x, Sharded) else None for x in tensors]
        wholes = [value and resharded(value, value.layout.gathered(), False) for value in values]
    if not (first := next(filter(None, wholes), None)):
        fn(*tensors)
        return
    backend = backend_of(first.mesh)
    for point in backend.points(in_mesh_order(*(whole.layout.axes for whole in wholes if whole))):
        own = (w and gpus.moved(w.aval.device, w.blocks[backend.index(w.layout.axes, point)]) for w in wholes)
        fn(*(x if block is None else block for block, x in zip(own, tensors)))


class _Callback(torch.autograd.Function):
    """A callback as an op, which gets beneath `torch.func`'s wrappers and runs once for each sample of a `vmap`."""

    @staticmethod
    def forward(fn: Callable[..., None], *tensors: Tensor) -> None:
        if is_tracing():
            running_trace().call_back(fn, tensors)
        else:
            _run_now(fn, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: None) -> None:
        """Its arguments are detached, so there is nothing to save."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, fn: Callable[..., None], *tensors: Tensor) -> tuple[None, None]:
        def for_each(*batches: Tensor) -> None:
            for sample in range(info.batch_size):
                fn(*(x if dim is None else x.select(dim, sample) for x, dim in zip(batches, in_dims[1:])))

        return _Callback.apply(for_each, *tensors), None


@torch.compiler.disable
def callback(fn: Callable[..., Any], *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """Call `fn` with plain copies of the tensors in the arguments, when they have values. Its result is dropped.

    Callbacks run in the order in which they are written, so JAX's `ordered` changes nothing.
    """
    if not callable(fn):
        raise ShardingError(f"debug.callback takes a function first; got {fn!r}.")
    leaves, structure = trees.flatten((args, kwargs))
    places = tuple(at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
    tensors = [leaves[at].detach() for at in places]
    flags = [flag.detach() for flag in effects.conditions()]
    if effects.are_muted():  # only now, since closure conversion must see which tensors it uses
        return
    others = tuple(None if at in places else leaf for at, leaf in enumerate(leaves))

    def call(*values: Tensor) -> None:
        with dispatcher.plain_torch():
            if not all(values[len(places) :]):
                return
            copies = {at: value.clone() for at, value in zip(places, values)}
        given, named = structure.unflatten(copies.get(at, leaf) for at, leaf in enumerate(others))
        with dispatcher.without_dispatch_modes(), dispatcher.as_from_the_top():
            fn(*given, **named)

    _Callback.apply(call, *tensors, *flags)


def print(fmt: str, *args: Any, **kwargs: Any) -> None:
    """Print `fmt.format(*args, **kwargs)` with the tensors' values."""
    if not isinstance(fmt, str):
        raise ShardingError(
            f"debug.print takes a format first, as in debug.print('x = {{}}', x); got {type(fmt).__name__}."
        )
    callback(lambda *values, **named: builtins.print(fmt.format(*values, **named)), *args, **kwargs)
