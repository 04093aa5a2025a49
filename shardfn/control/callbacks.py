"""`pure_callback`: Python that computes a value on the host, in the middle of a plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from shardfn._dtensor_core.capture.trace import running_trace
from shardfn._dtensor_core.host import dispatcher, trees
from shardfn._dtensor_core.host.pass_local import PassLocal
from shardfn._dtensor_core.layout.aval import Aval
from shardfn._dtensor_core.primitives.placement import mesh_under
from shardfn._dtensor_core.rules.ops import regions
from shardfn._dtensor_core.tensor import proofs
from shardfn._dtensor_core.tensor.aliasing import primitive
from shardfn._dtensor_core.tensor.surroundings import is_tracing
from shardfn._dtensor_core.transforms.control.running import check_callable
from shardfn.errors import ShardingError

_Flat = Callable[..., Sequence[Tensor]]
_Types = tuple[tuple[tuple[int, ...], torch.dtype], ...]
"""The shape and dtype of each result."""

_VMAP_METHODS = (None, "sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized")

_running = PassLocal[Any]("pure callback", None)


def _call_the_running_one(*tensors: Tensor) -> Sequence[Tensor]:
    """An eager op is cached by its arguments, so all callbacks go under this one name."""
    return _running.get()(*tensors)


def _as_tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array.copy())  # torch takes no negative strides


def _checked_result(value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if isinstance(value, np.ndarray | np.generic):
        value = _as_tensor(np.asarray(value))
    elif isinstance(value, int | float | complex) and torch.can_cast(torch.tensor(value).dtype, dtype):
        value = torch.tensor(value, dtype=dtype)
    if not isinstance(value, Tensor) or (value.shape, value.dtype) != (shape, dtype):
        found = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ShardingError(
            f"pure_callback: the callback returned {found}, but result_shape_dtypes promises {dtype} of shape {shape}."
        )
    return value.detach()


def _on_the_host(fn: Callable[..., Any], types: _Types, device: torch.device, *tensors: Tensor) -> list[Tensor]:
    """Call `fn`, which returns a flat list, on copies on the CPU. Its results come back to `device`."""
    with dispatcher.plain_torch():
        copies = [x.to("cpu", copy=True) for x in tensors]
    with dispatcher.without_dispatch_modes(), dispatcher.as_from_the_top():
        results = [_checked_result(value, *own) for value, own in zip(fn(*copies), types)]
    with dispatcher.plain_torch():
        return [x.to(device, memory_format=torch.contiguous_format, copy=True) for x in results]


def _for_each_sample(fn: _Flat, types: _Types, batched: tuple[bool, ...], *tensors: Tensor) -> list[Tensor]:
    """The `types` are those of the whole batch."""
    stacks = [torch.empty(shape, dtype=dtype) for shape, dtype in types]
    for sample in range(len(tensors[batched.index(True)])):
        values = fn(*(x[sample] if is_batched else x.clone() for x, is_batched in zip(tensors, batched)))
        for stack, value in zip(stacks, values):
            stack[sample] = _checked_result(value, tuple(stack.shape[1:]), stack.dtype)
    return stacks


class _PureCallback(torch.autograd.Function):
    """The callback as an op, which gets beneath `torch.func`'s wrappers."""

    @staticmethod
    def forward(fn: _Flat, types: _Types, vmap_method: str | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        proofs.refuse("pure_callback, which is not known to be linear in it", tensors)
        device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        run = functools.partial(_on_the_host, fn, types, device)
        avals = tuple(Aval.contiguous(shape, dtype, device) for shape, dtype in types)
        if is_tracing():
            return tuple(running_trace().call_back_for(avals, run, tensors))
        if not any(map(mesh_under, tensors)):
            return tuple(run(*tensors))
        with dispatcher.below_autograd(), _running.holding(run):
            return tuple(primitive(regions.pure_callback, _call_the_running_one, list(tensors), list(avals)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """It has no derivative, so there is nothing to save."""

    @staticmethod
    def backward(ctx: Any, *derivatives: Tensor) -> NoReturn:
        raise ShardingError("pure_callback has no derivative. Give it one with custom_jvp, or detach its arguments.")

    jvp = backward

    @staticmethod
    def vmap(info: Any, in_dims: Any, fn: _Flat, types: _Types, method: str | None, *tensors: Tensor) -> Any:
        types, batched = tuple(((info.batch_size, *shape), dtype) for shape, dtype in types), in_dims[3:]
        args = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, batched)]
        if method in ("expand_dims", "broadcast_all"):
            size = info.batch_size if method == "broadcast_all" else 1
            args = [x.expand(size, *x.shape) if dim is None else x for x, dim in zip(args, batched)]
        elif method != "legacy_vectorized":
            fn = functools.partial(_for_each_sample, fn, types, tuple(dim is not None for dim in batched))
        return _PureCallback.apply(fn, types, method, *args), (0,) * len(types)


def _type_of(path: trees.Path, like: Any) -> tuple[tuple[int, ...], torch.dtype]:
    if not isinstance(like, Tensor | np.ndarray | np.generic):
        raise ShardingError(
            f"pure_callback: result_shape_dtypes{trees.path_text(path)} is {like!r}. Describe each result by a tensor, "
            "such as torch.empty(3, device='meta')."
        )
    return tuple(like.shape), like.dtype if isinstance(like, Tensor) else torch.from_numpy(
        np.empty(0, like.dtype)
    ).dtype


@torch.compiler.disable
def pure_callback(
    callback: Callable[..., Any], result_shape_dtypes: Any, *args: Any, vmap_method: str | None = None, **kwargs: Any
) -> Any:
    """`callback(*args, **kwargs)`, which gets whole, plain tensors on the CPU, and may return NumPy arrays.

    `result_shape_dtypes` is a tree of tensors like its result, whose values are not read. It must be a pure function:
    every rank calls it, and a plan may repeat or drop the call. Under `vmap` it runs once for each sample, or once for
    them all if `vmap_method` is "expand_dims" or "broadcast_all", which say what becomes of unbatched arguments.
    """
    check_callable("pure_callback", callback=callback)
    if vmap_method not in _VMAP_METHODS:
        raise ShardingError(f"pure_callback: vmap_method must be one of {_VMAP_METHODS}; got {vmap_method!r}.")
    wanted = [(path, like) for path, like in trees.with_paths(result_shape_dtypes) if like is not None]
    types, paths = tuple(_type_of(*pair) for pair in wanted), tuple(path for path, _ in wanted)
    leaves, structure = trees.flatten(trees.map_only(np.ndarray, _as_tensor, (args, kwargs)))
    places = tuple(at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
    others = tuple(None if at in places else leaf for at, leaf in enumerate(leaves))

    def flat(*tensors: Tensor) -> list[Any]:
        given = dict(zip(places, tensors))
        positional, named = structure.unflatten(given.get(at, leaf) for at, leaf in enumerate(others))
        found = {path: leaf for path, leaf in trees.with_paths(callback(*positional, **named)) if leaf is not None}
        if found.keys() != set(paths):
            own, promised = ([f"result{trees.path_text(path)}" for path in some] for some in (found, paths))
            raise ShardingError(f"pure_callback: the callback gave {own}, but result_shape_dtypes has {promised}.")
        return [found[path] for path in paths]

    results = iter(_PureCallback.apply(flat, types, vmap_method, *(leaves[at] for at in places)) if types else ())
    return trees.tree_map(lambda like: None if like is None else next(results), result_shape_dtypes)
