"""The language of rules: how the dims of an op's operands and results line up.

A rule maps dims to *factors* and never sees a mesh. Splitting a factor splits every dim that has it. A factor may be
split only if each result has it, or it is `summed`, or the rule's `local` function deals with it (`across`).
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from shardfn._dtensor_core.host import operators
from shardfn._dtensor_core.layout.layout import Axes, Axis, Boundary, Part, Window

Factor = int | str


class Slide(NamedTuple):
    """A dim of which index `i` of `factor` reads, or adds to, `length` entries from `start + i * stride`.

    Splitting the factor exchanges halos. `local` sees only the entries that exist; `ctx.margins` gives the rest.
    """

    factor: Factor
    stride: int = 1
    start: int = 0
    length: int = 1
    boundary: Boundary = "clip"

    def window(self, steps: Part) -> Window:
        """For a factor that is split as `steps`."""
        return Window(steps.size, self.stride, self.start, self.length, self.boundary, steps.window)


Entry = Factor | tuple[Factor, ...] | Slide | None
"""One dim: a factor, several (major first), a sliding window, or `None` for a dim that stays whole."""

Dims = Sequence[Entry] | str
"""A tensor's entries, or a string such as `"b (h d) _"`. Extra leading entries are ignored, as in broadcasting."""


class Role(NamedTuple):
    """What a mesh axis does: split the part of `factor` that has `size` entries and `outer` entries before it.

    With `factor=None` it carries a pending sum through the rule's linear group number `outer`.
    """

    factor: Factor | None
    outer: int
    size: int


Assignment = tuple[tuple[Axis, Role | None], ...]
"""Roles by axis, major first where axes share one. An axis without a role repeats the work."""


class Stage(NamedTuple):
    """A statistic that `local` needs from all blocks, such as a row's maximum.

    `fn(ctx, *earlier_statistics, *args)` is combined by `sum`, `prod`, `max` or `min` over the axes that split
    `over` (by default the rule's `across`). A `None` among `dims` has size 1. With `stack` the blocks' values are
    stacked along a new first dim instead, in the order of `ctx.spans`; an empty block gives zeros.
    """

    fn: Callable[..., Tensor]
    combine: str
    dims: Dims
    dtype: torch.dtype
    over: Collection[Factor] | None = None
    unread: Collection[int] = ()
    """Positions of operands that `fn` gets `None` for, so that it can run before they exist."""


@attrs.frozen(eq=False)
class Rule:
    """`operands` is keyed by the tensors that the rule was given. What it and `results` leave out stays whole.

    The results of an op that writes are the tensors written, then those returned besides. A dim of size 1 that
    broadcasts loses its factor, and a factor whose dims disagree in size stays whole. A set of factors may be a string
    of names, such as `"batch seq"`, in which a word that names no factor stands for its letters.
    """

    operands: Mapping[Any, Dims] = attrs.field(factory=dict)
    results: Sequence[Dims] = ()
    summed: Collection[Factor] = ()
    """Splitting one of these leaves a pending sum in each result that lacks it."""
    whole: Collection[Factor] = ()
    sizes: Mapping[Factor, int] = attrs.field(factory=dict)
    """Needed only where a dim has several factors and no other dim tells them apart."""
    linear: Sequence[Sequence[Any]] = ()
    """Groups of operands that may all hold pending sums while the op runs. A product of tensors is never listed:
    an infinite factor would turn addends of opposite sign into NaN."""
    addends: Sequence[Any] = ()
    """Operands that are added to a `summed` result, and so must count once."""
    shape_only: Sequence[Any] = ()
    """Operands whose values are not read. `local` gets `None` for them."""
    complete: Mapping[int, Collection[Factor]] = attrs.field(factory=dict)
    """For a result's index, factors that it lacks but is not summed over: each block computes all of it."""
    local: Callable[..., Any] | None = None
    """`local(ctx, *statistics, *args, **kwargs)` runs in place of the op: always, or if `across` is given, only
    when one of those factors is split. Neither runs on an empty block whose results are plainly zeros."""
    across: Collection[Factor] = ()
    stages: Sequence[Stage] = ()
    at_once: Collection[Factor] = ()
    """Factors that devices may split, but turns may not: `local` branches on where its block lies in them."""
    flops: int = 0
    """Of the whole op, for matmuls, convolutions and attention."""
    attention: float = 0.0
    """For fused attention, which has a rate of its own: the work that its kernel does for each of its `flops`."""
    rereads: bool = False
    """Whether the kernel reads its operands twice: for the statistics of each row, and then to apply them."""
    ring: Factor | None = None
    """The sequence of causal attention. Where it is split, a ring of devices runs the op in turns."""
    refine: Callable[..., Any] | None = None
    """Changes each `Strategy`, for an op whose layouts and traffic do not follow from its factors alone."""
    pins: Assignment = ()
    """Roles that are not open to choice. This and the fields below serve constraints and `shard_map`."""
    pending: Axes = ()
    pairs: tuple[Axes, frozenset[tuple[int, int]]] | None = None

    def __attrs_post_init__(self) -> None:
        for field in ("summed", "whole", "across", "at_once"):
            object.__setattr__(self, field, self._factor_set(getattr(self, field)))

    def _factor_set(self, given: Iterable[Factor]) -> frozenset[Factor]:
        if not isinstance(given, str) or len(given) < 2:
            return frozenset(given)
        dims = (dim for term in (*self.operands.values(), *self.results) for dim in entries(term))
        known = {name for dim in dims for name in (dim if isinstance(dim, tuple) else [dim])}
        words = given.replace(",", " ").split()
        return frozenset(name for word in words for name in ([word] if word in known else word))

    @staticmethod
    def elementwise(site: Site, whole: Iterable[int] = (), **options: Any) -> Rule:
        """Every operand and result broadcasts to one shape; dim `i` of it is factor `i`."""
        ndim = max(tensor.ndim for tensor in (*site.tensors, *site.results) if tensor is not None)
        dims = range(ndim)
        kept = [dim % max(ndim, 1) for dim in whole]
        return Rule(dict.fromkeys(site.tensors, dims), [dims] * len(site.results), whole=kept, **options)

    @staticmethod
    def batched(site: Site, cores: str, **options: Any) -> Rule:
        """`cores` gives the last dims of each tensor, as in `"_ _, _ k -> _ k"`. The dims before them broadcast.

        On either side the last term also serves any further tensors.
        """
        batch = range(max(tensor.ndim for tensor in (*site.tensors, *site.results) if tensor is not None))

        def dims(side: str, count: int) -> list[Dims]:
            terms = side.split(",")
            return [[*batch, *entries(term)] for term in (*terms, *terms[-1:] * count)[:count]]

        operands, results = cores.split("->")
        return Rule(
            dict(zip(site.tensors, dims(operands, len(site.tensors)))), dims(results, len(site.results)), **options
        )


def no_addend(dtype: torch.dtype) -> Any:
    """What a device adds to a value that another holds. Adding `0.0` would turn `-0.0` into `0.0`."""
    if dtype.is_complex:
        return complex(-0.0, -0.0)
    return -0.0 if dtype.is_floating_point else 0


COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def identity_of(combine: str, dtype: torch.dtype) -> float:
    """The statistic of a block that holds nothing."""
    if combine in ("sum", "prod", "stack") or dtype == torch.bool:
        return int(combine in ("prod", "min"))
    if dtype.is_floating_point:
        return math.inf if combine == "min" else -math.inf
    return torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min


def has_narrow_range(dtype: torch.dtype) -> bool:
    """Whether ordinary values come near the largest that `dtype` holds, as with float16's 65,504."""
    return (dtype.is_floating_point or dtype.is_complex) and torch.finfo(dtype).max < 2.0**64


def entries(dims: Dims) -> list[Entry]:
    if not isinstance(dims, str):
        return list(dims)
    tokens = re.findall(r"\(([^()]*)\)|([^\s()]+)", dims)
    return [_named_entry(word) if word else tuple(group.split()) for group, word in tokens]


def _named_entry(word: str) -> Entry:
    return None if word in ("_", "1") else word


class Site(NamedTuple):
    """The call that a rule is asked about. Its tensors are meta tensors."""

    op: Any
    tensors: Sequence[Tensor]
    results: Sequence[Tensor | None]

    @property
    def out(self) -> Tensor:
        first = self.results[0]
        assert first is not None
        return first

    @property
    def name(self) -> str:
        """The op's name without its namespace and overload."""
        return op_names(self.op)[1].partition("::")[2]


@attrs.frozen(eq=False, repr=False)
class Primitive:
    """An op of the engine's own. `shape` takes avals for tensors, and gives one or a list. Its rule computes it."""

    label: str
    shape: Callable[..., Any]

    def __repr__(self) -> str:
        return f"shardfn.{self.label}"


RuleFn = Callable[..., Rule | None]
"""`fn(site, *args, **kwargs)`, with the op's defaults filled in. It returns `None` for a call that it can't handle."""

RULES: dict[str, RuleFn] = {}
USER_RULES: dict[str, RuleFn] = {}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
SHAPES: dict[str, Callable[..., Any]] = {}
"""By family name, shape functions that stand in for torch's where those refuse calls that the kernel takes."""


@lru_cache(maxsize=1 << 12)
def op_names(op: Any) -> tuple[str, str]:
    """`("aten::add.Tensor", "aten::add")`: the overload's name, then the family's."""
    if isinstance(op, Primitive):
        return (f"shardfn::{op.label}",) * 2
    schema = operators.schema(op)
    return f"{schema.name}.{schema.overload_name or 'default'}", schema.name


def _registrar(table: dict[str, Any], names: str) -> Callable[[Any], Any]:
    def register(fn: Any) -> Any:
        for name in names.split():
            name = name if "::" in name else f"aten::{name}"
            assert name not in table, f"{name} is registered twice"
            table[name] = fn
        return fn

    return register


def rule(names: str) -> Callable[[Any], Any]:
    """Register a rule under space-separated names: `add`, `add.Tensor`, `npu::fast_gelu`. The ops need not exist.

    It serves the in-place form too. An op that torch itself defines by other ops takes it only by its overload's name.
    """
    return _registrar(RULES, names)


def decomposition(names: str) -> Callable[[Any], Any]:
    """Register a definition by other ops, for calls that no rule takes. It may return `NotImplemented`."""
    return _registrar(DECOMPOSITIONS, names)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch's kernels add up values of `dtype`."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
