"""The trees that loops and branches pass around, and the errors for those that change."""

from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardfn._dtensor_core.host import trees
from shardfn._dtensor_core.layout.spec_trees import array_as_tensor
from shardfn._dtensor_core.primitives.placement import is_inexact
from shardfn._dtensor_core.transforms.control import numbers
from shardfn.errors import ShardingError


class _Type(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "_Type":
        return _Type(tensor.shape, tensor.dtype, tensor.device)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def _as_tensor(leaf: Any, floats: torch.dtype | None, path: str) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    return numbers.weak(leaf, floats) if isinstance(leaf, Number) else array_as_tensor(np.asarray(leaf), path)


class Tree:
    """A tree whose leaves are tensors or `None`. A Python number becomes a weak tensor."""

    def __init__(self, tree: Any, what: str, floats: torch.dtype | None = None) -> None:
        self.what, self.floats = what, floats
        self._leaves, self._structure = trees.flatten(tree)
        self._paths = [trees.path_text(path) for path, _ in trees.with_paths(tree)]
        self._statics = trees.statics_in(tree) if self._structure.has_statics else {}
        given = [(path, leaf) for path, leaf in zip(self._paths, self._leaves) if leaf is not None]
        for path, leaf in given:
            if not isinstance(leaf, Tensor | Number | np.ndarray | np.generic):
                raise ShardingError(
                    f"{what}{path} is a {type(leaf).__name__}, but only tensors, numbers and None can go through a "
                    "loop or a branch. Let the function close over it."
                )
        self.paths = [path for path, _ in given]
        self.values: list[Tensor] = [_as_tensor(leaf, floats, what + path) for path, leaf in given]
        self.weak = list(map(numbers.is_weak, self.values))
        self._types = list(map(_Type.of, self.values))

    def rebuilt(self, values: Sequence[Any]) -> Any:
        rest = iter(values)
        return self._structure.unflatten(None if leaf is None else next(rest) for leaf in self._leaves)

    @property
    def rounds_a_number(self) -> bool:
        """Whether a Python float in it has lost digits or range."""
        floats = [leaf for leaf in self._leaves if type(leaf) is float]
        return self.floats is None and torch.tensor(floats, device="cpu").tolist() != floats

    def dtypes_for(self, other: "Tree") -> list[Tensor]:
        """`other`'s values, of which the weak ones take the floating dtypes that these have."""
        dtypes = {path: value.dtype for path, value in zip(self.paths, self.values) if is_inexact(value)}
        return [
            numbers.weak(numbers.exact(value), dtypes[path]) if is_weak and path in dtypes else value
            for path, value, is_weak in zip(other.paths, other.values, other.weak)
        ]

    def _outline(self) -> str:
        return repr(self.rebuilt(self._types))

    def matched(self, other: "Tree", advice: str, now: Sequence[Tensor] | None = None) -> list[Tensor]:
        """`other`'s values in the order of these, whose types they must have, or those that they have `now`.

        A weak dtype gives way.
        """
        same_leaves = sorted(self._paths) == sorted(other._paths) and sorted(self.paths) == sorted(other.paths)
        if not same_leaves:
            path = min(set(self._paths) ^ set(other._paths) or set(self.paths) ^ set(other.paths), key=len)
            raise ShardingError(
                f"{self.what} is {self._outline()}, but {other.what} is {other._outline()}: their structures differ"
                f"{f' at {path}' if path else ''}. {advice}"
            )
        if self._statics != other._statics:
            raise ShardingError(
                f"{self.what} has the static fields {self._statics}, but {other.what} has {other._statics}. {advice}"
            )
        theirs = dict(zip(other.paths, zip(other.values, other.weak)))
        values = []
        for path, own, is_weak in zip(self.paths, self._types if now is None else map(_Type.of, now), self.weak):
            value, gives_way = theirs[path]
            if gives_way and torch.can_cast(value.dtype, own.dtype):
                value = numbers.weak(numbers.exact(value).to(own.device), own.dtype)
            fits = value.dtype == own.dtype or (is_weak and torch.can_cast(own.dtype, value.dtype))
            if value.shape != own.shape or not fits:
                raise ShardingError(
                    f"{self.what}{path} is {own!r}, but {other.what}{path} is {_Type.of(value)!r}. {advice}"
                )
            values.append(value)
        return values
