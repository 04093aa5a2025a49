"""Cutting pieces out of blocks, and building blocks from pieces."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardfn._dtensor_core.host import gpus
from shardfn._dtensor_core.layout import blocks
from shardfn._dtensor_core.layout.aval import Aval, strides_for
from shardfn._dtensor_core.layout.block_subset import BlockSubset
from shardfn._dtensor_core.layout.blocks import Point
from shardfn._dtensor_core.layout.route import Move, Piece
from shardfn._dtensor_core.rules.rule import COMBINE, accumulator, no_addend


def combine_along(combine: str, pieces: Tensor, dims: Sequence[int]) -> Tensor:
    """Combine stacked pieces in the `accumulator` dtype, in the kernel's own order. The dims are kept, with size 1."""
    wide = accumulator(pieces.dtype)
    if pieces.itemsize == 1:  # torch has no reductions of float8
        pieces = pieces.to(wide)
    for dim in dims:
        if combine in ("sum", "prod"):
            pieces = getattr(torch, combine)(pieces, dim, keepdim=True, dtype=wide)
        else:
            pieces = (torch.amax if combine == "max" else torch.amin)(pieces, dim, keepdim=True)
    return pieces


def incoming(move: Move, receiver: Point) -> list[tuple[Point, Piece]]:
    """The pieces that make the receiver's block, in the order in which CPUs add them up."""
    pieces = ((sender, move.piece(sender, receiver)) for sender in blocks.points_along(move.axes, receiver))
    return [(sender, piece) for sender, piece in pieces if piece]


class BlockAssembler:
    """Builds the target block at `receiver` from its pieces."""

    def __init__(self, move: Move, aval: Aval, receiver: Point, pieces: Sequence[tuple[Point, Piece]]) -> None:
        self.shape = blocks.local_shape(move.target, receiver)
        self.strides, self.aval, self.combine = strides_for(self.shape, aval.order), aval, COMBINE[move.combine]
        self.regions = [BlockSubset(piece.target, self.shape, aval.device) for _, piece in pieces]
        self.folds = len(pieces) > 1 and all(piece.shape == self.shape for _, piece in pieces)
        self.from_zeros = move.source.has_window or not pieces
        self.adds = [self.from_zeros or blocks.place_in_group(move.reduced, sender) > 0 for sender, _ in pieces]
        self.widens = any(self.adds) and accumulator(aval.dtype) != aval.dtype

    def allocate(self, dtype: torch.dtype | None = None) -> Tensor:
        device = gpus.here(self.aval.device)
        block = torch.empty_strided(self.shape, self.strides, dtype=dtype or self.aval.dtype, device=device)
        return block.zero_() if self.from_zeros else block

    def __call__(self, pieces: Iterable[Tensor]) -> Tensor:
        block = self.allocate(torch.float32 if self.widens else None)
        if self.folds:
            fold(self.combine, list(pieces), block)
        else:
            for region, add, piece in zip(self.regions, self.adds, pieces):
                region.write(block, piece.float() if self.widens else piece, add)
        return block.to(self.aval.dtype) if self.widens else block


def fold(combine: Callable[..., Tensor], pieces: Sequence[Tensor], out: Tensor) -> Tensor:
    """Combine two or more pieces into `out`, left to right, in `out`'s dtype."""
    rest = (gpus.moved(out.device, piece).to(out.dtype) for piece in pieces)
    combine(next(rest), next(rest), out=out)
    for piece in rest:
        combine(out, piece, out=out)
    return out


def local_move(move: Move, aval: Aval, point: Point) -> Callable[[Tensor], Tensor] | None:
    """A move in which no device needs anything from another. `None` if the block at `point` stays as it is."""
    if move.kind == "mask":
        silent = any(point[axis.position] for axis in move.target.partial if axis not in move.source.partial)
        return partial(torch.full_like, fill_value=no_addend(aval.dtype)) if silent else None
    piece = move.piece(point, point)
    if piece is None:
        return lambda _: BlockAssembler(move, aval, point, [])([])
    region = BlockSubset(piece.source, blocks.local_shape(move.source, point), aval.device)
    if piece.shape == blocks.local_shape(move.target, point):
        return region.read if region.ranges or region.lists else None
    return partial(
        lambda assemble, block: assemble([region.read(block)]), BlockAssembler(move, aval, point, [(point, piece)])
    )
