"""Between the user's trees and the flat tensors that autograd takes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.layout.layout import Axes
from shardfn._dtensor_core.layout.mesh import Mesh
from shardfn._dtensor_core.layout.spec_trees import array_as_tensor
from shardfn._dtensor_core.primitives import placement
from shardfn._dtensor_core.transforms.control.numbers import float_type
from shardfn.errors import ShardingError


def with_tensors(tree: Any) -> Any:
    """`tree` with tensors for its NumPy values and its Python floats. Those are float64 beside a float64 tensor."""
    leaves, structure = trees.flatten(tree)
    real = float_type(leaves) or torch.get_default_dtype()

    def converted(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.number):
            return array_as_tensor(np.asarray(leaf), "A leaf")
        if isinstance(leaf, float | complex):
            return torch.tensor(leaf, dtype=real if isinstance(leaf, float) else real.to_complex())
        return leaf

    return structure.unflatten(map(converted, leaves))


def conjugated(x: Tensor) -> Tensor:
    """From torch's convention for a complex cotangent to JAX's, or back."""
    return x.conj().resolve_conj() if x.is_complex() else x


class TensorType(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    mesh: Mesh | None
    varying: Axes

    @staticmethod
    def of(x: Tensor) -> "TensorType":
        return TensorType(x.shape, x.dtype, x.device, placement.mesh_under(x), placement.varying_axes(x))

    def filled(self, derivative: Tensor | None) -> Tensor:
        """A derivative of such a tensor: zeros for `None`, and in `shard_map` varying as the tensor does."""
        x = torch.zeros(self.shape, dtype=self.dtype, device=self.device) if derivative is None else derivative
        return placement.vary(x, self.mesh, self.varying) if self.mesh else x


class Outline:
    """A tree without its tensors, of which it keeps only the paths and types."""

    def __init__(self, tree: Any) -> None:
        found = trees.with_paths(tree)
        self._structure = trees.flatten(tree)[1]
        self.others = {path: leaf for path, leaf in found if not isinstance(leaf, Tensor)}
        self.types = {path: TensorType.of(leaf) for path, leaf in found if isinstance(leaf, Tensor)}
        self._paths = [path for path, _ in found]

    def rebuilt(self, tensors: Iterable[Any]) -> Any:
        leaves = self.others | dict(zip(self.types, tensors))
        return self._structure.unflatten(map(leaves.get, self._paths))

    def of_derivatives(self, derivatives: Sequence[Tensor | None]) -> Any:
        """The tree of these derivatives, with zeros for `None`. What is no tensor has the derivative `None`."""
        filled = {path: own.filled(x) for (path, own), x in zip(self.types.items(), derivatives)}
        return self._structure.unflatten(map(filled.get, self._paths))

    def derivatives_in(self, tree: Any, what: str, of: str) -> list[Tensor | None]:
        """A derivative for each float tensor, from a `tree` of this structure, in which `None` stands for zeros."""
        given = dict(trees.with_paths(tree))
        absent = {path for path, leaf in given.items() if leaf is None}
        missing = [p for p in self.types if p not in given and absent.isdisjoint(p[:n] for n in range(len(p)))]
        if odd := [*missing, *(given.keys() - absent - set(self._paths))]:
            where = trees.path_text(min(odd, key=len)) or "their roots"
            raise ShardingError(f"{what} must have the structure of {of}, but the two differ at {where}.")
        found: list[Tensor | None] = []
        for path, own in self.types.items():
            leaf = given.get(path) if own.dtype.is_floating_point or own.dtype.is_complex else None
            if isinstance(leaf, int | float | complex | np.ndarray | np.number):
                leaf = torch.tensor(leaf, dtype=own.dtype, device=own.device)
            fits = isinstance(leaf, Tensor) and leaf.shape == own.shape and torch.can_cast(leaf.dtype, own.dtype)
            if leaf is not None and not fits:
                got = f"{leaf.dtype} of shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)
                raise ShardingError(
                    f"{what}{trees.path_text(path)} is {got}, but in {of} that is {own.dtype} of shape "
                    f"{tuple(own.shape)}. A derivative has the type of its tensor."
                )
            found.append(None if leaf is None else leaf.to(own.dtype))
        return found


def taken_apart(tree: Any) -> tuple[list[Tensor], Outline]:
    return [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Tensor)], Outline(tree)


def checked_pair(result: Any, rule: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise ShardingError(f"{rule}; got {found}.")
    return result[0], result[1]
