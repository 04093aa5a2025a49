"""Which ops are linear, and in which operands.

The rules' own `linear` says less: only where a pending sum may pass an op, and only for the ops that are split.
"""

import enum
import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from shardfn._dtensor_core.host import operators, schemas
from shardfn._dtensor_core.rules.rule import Primitive, op_names
from shardfn._dtensor_core.tensor.driver import Args, Kwargs

aten: Any = torch.ops.aten


class Terms(enum.Flag):
    """What a value is the sum of, as a function of some arguments. With neither term it is zero."""

    ZERO = 0
    LINEAR = 1
    CONSTANT = 2


_GROUPS: dict[str, list[set[int]]] = {
    """zeros zeros_like new_zeros empty empty_like empty_strided new_empty new_empty_strided empty_permuted
    _efficientzerotensor _new_zeros_with_same_feature_meta""": [set()],
    """clone _to_copy neg _conj_physical conj_physical deg2rad rad2deg div sum mean trace cumsum reverse_cumsum
    scalar_tensor zero cat stack block_diag repeat flip roll rot90 tril triu diag_embed _unsafe_view unsafe_split
    unsafe_split_with_sizes t transpose squeeze unsqueeze as_strided detach index _unsafe_index index_select gather take
    masked_select embedding pixel_shuffle pixel_unshuffle channel_shuffle im2col col2im max_unpool2d max_unpool3d
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d circular_pad circular_pad_backward
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d cudnn_grid_sampler
    affine_grid_generator _fft_c2c _fft_r2c _fft_c2r cholesky_solve triangular_solve native_dropout nll_loss_forward
    nll_loss2d_forward ldexp xlogy special_xlog1py relabel hold restride redescribe strided zero_unless
    ragged_all_to_all""": [{0}],
    "full full_like fitted _linalg_solve_ex linalg_solve_triangular": [{1}],
    "new_full linalg_lu_solve linalg_ldl_solve ormqr": [{2}],
    """add sub rsub complex copy fill lerp addcdiv select_scatter slice_scatter diagonal_scatter as_strided_scatter
    put_through""": [{0, 1}],
    "masked_fill masked_scatter index_put _index_put_impl _unsafe_index_put put constant_pad_nd": [{0, 2}],
    """scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce _unsafe_masked_index
    _unsafe_masked_index_put_accumulate""": [{0, 3}],
    "where": [{1, 2}],
    "mul mm bmm mv dot vdot linalg_cross _grouped_mm": [{0}, {1}],
    "addmm addbmm baddbmm addmv addr addcmul _sparse_addmm": [{0, 1}, {0, 2}],
    "convolution": [{0, 2}, {1, 2}],
    "_trilinear convolution_backward": [{0}, {1}, {2}],
    "_embedding_bag": [{0}, {6}],
}
"""An op is linear in the operands at each set of positions together, while the others are held fixed."""

_GROUPS_BY_NAME = {name: groups for names, groups in _GROUPS.items() for name in names.split()}

_LINEAR_SETTINGS: dict[str, tuple[Any, ...]] = {
    "rounding_mode": (None,),
    "reduce": ("add", "sum", "mean"),
    "mode": (0, 1),
}
"""An op that has such an argument is linear only with these values. The modes are `embedding_bag`'s sum and mean."""

_FIRST_RESULT_ONLY = {
    *("triangular_solve", "_linalg_solve_ex", "native_dropout", "nll_loss_forward", "nll_loss2d_forward"),
    "_embedding_bag",
}
"""Their other results do not depend on the operand in which they are linear."""

_READ_NO_VALUES = {
    **dict.fromkeys(("_new_zeros_with_same_feature_meta", "_has_same_storage_numel", "is_same_size"), 2),
    **dict.fromkeys(("fitted", "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"), 1),
    **{f"{name}_like": 1 for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")},
}
"""Of so many leading operands, these take only the types."""


@functools.lru_cache(maxsize=1 << 12)
def name_of(op: Any) -> str:
    """The name that an op shares with its in-place and `foreach` forms. Other libraries' ops keep their namespace."""
    namespace, _, name = op_names(op)[1].partition("::")
    return name.removeprefix("_foreach_").removesuffix("_") if namespace in ("aten", "shardfn") else str(op)


def _groups(op: Any, args: Args, kwargs: Kwargs) -> list[set[int]]:
    name = name_of(op)
    if isinstance(op, Primitive):
        return _GROUPS_BY_NAME.get(name, [])
    if name in _GROUPS_BY_NAME:
        given = schemas.by_name(op, args, kwargs)
        is_linear = all(given[key] in values for key, values in _LINEAR_SETTINGS.items() if key in given)
        return _GROUPS_BY_NAME[name] if is_linear else []
    if op.namespace not in ("aten", "shardfn") or op in (aten.view.dtype, aten.view_copy.dtype):
        return []
    takes_cotangent = "_backward" in name and operators.schema(op).arguments[0].name.startswith("grad")
    return [{0}] if takes_cotangent or schemas.returns_view(op) or torch.Tag.view_copy in op.tags else []


def joined(terms: Iterable[Terms]) -> Terms:
    return functools.reduce(operator.or_, terms, Terms.ZERO)


def _terms_in(argument: Any) -> Terms:
    if isinstance(argument, list | tuple):
        return joined(map(_terms_in, argument))
    if isinstance(argument, Terms):
        return argument
    is_zero = argument is None or (isinstance(argument, int | float | complex) and not argument)
    return Terms.ZERO if is_zero else Terms.CONSTANT


def terms_of_results(op: Any, args: Args, kwargs: Kwargs, count: int) -> list[Terms] | None:
    """Those of a call's `count` results, given `Terms` for its tensors. `None` unless it is known to keep linearity."""
    given = list(map(_terms_in, (*schemas.with_defaults(op, args, kwargs), *kwargs.values())))
    unread = _READ_NO_VALUES.get(name_of(op), 0)
    varying = {at for at, terms in enumerate(given) if at >= unread and Terms.LINEAR in terms}
    groups = [group for group in _groups(op, args, kwargs) if varying <= group]
    if varying and not groups:
        return None
    terms = Terms.LINEAR if varying else Terms.ZERO
    if all(any(Terms.CONSTANT in given[at] for at in group) for group in groups):
        terms |= Terms.CONSTANT
    return [terms, *[Terms.CONSTANT if name_of(op) in _FIRST_RESULT_ONLY else terms] * (count - 1)][:count]
