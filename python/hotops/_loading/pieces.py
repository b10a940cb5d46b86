"""A piece is some rows of a weight, plain or quantised. Loading holds only a few at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from hotops._packed import SLAB_ROWS, Quantised, map_parts

Piece = Quantised | Tensor

_PIECE_ELEMENTS = 1 << 22


def row_ranges(rows: int, depth: int) -> Iterator[slice]:
    """Each but the last has whole slabs, so that it can be packed alone."""
    step = max(_PIECE_ELEMENTS // depth // SLAB_ROWS, 1) * SLAB_ROWS
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def take_rows(piece: Piece, rows: slice | Tensor) -> Piece:
    if isinstance(piece, Tensor):
        return piece[rows]
    return map_parts(piece, lambda part: part[rows])


def take_columns(name: str, piece: Piece, columns: range) -> Piece:
    """Groups that the cut would cross are divided, and their parts share a scale."""
    assert isinstance(piece, Quantised)
    assert piece.mins is None
    assert not piece.super_group_size
    if len(columns) == piece.shape[1]:
        return piece
    codes = piece.codes[:, columns.start : columns.stop]
    if piece.group_size >= piece.shape[1]:
        return piece._replace(codes=codes, group_size=len(columns))
    size = math.gcd(piece.group_size, columns.start, len(columns))
    if size % 16:
        raise ValueError(
            f"{name} has groups of {piece.group_size}, "
            f"which cannot be cut into shares of {len(columns)} columns; use fewer ranks"
        )
    groups = torch.arange(columns.start, columns.stop, size, device="cpu") // piece.group_size
    zeros = None if piece.zero_points is None else piece.zero_points[:, groups]
    return piece._replace(
        codes=codes, scales=piece.scales[:, groups], zero_points=zeros, group_size=size
    )


def in_whole_slabs(name: str, pieces: Iterable[Piece], rows: int) -> Iterator[Piece]:
    """Joins pieces until they end a slab, or a matrix of `rows` rows."""
    held: list[Piece] = []
    row = 0
    for piece in pieces:
        held.append(piece)
        require_alike(name, held[0], piece)
        row = (row + piece.shape[0]) % rows
        if row % SLAB_ROWS == 0:
            yield joined(held)
            held = []


def require_alike(name: str, first: Piece, other: Piece) -> None:
    if _kind_of(other) != _kind_of(first):
        raise ValueError(f"the parts of {name} are quantised in different ways")


def _kind_of(piece: Piece) -> object:
    return None if isinstance(piece, Tensor) else piece.format(False)._replace(rows=0)


def joined(pieces: Sequence[Piece]) -> Piece:
    """Pieces of one kind, one below the other."""
    if isinstance(pieces[0], Tensor):
        return torch.cat(pieces)  # type: ignore[arg-type]
    fields = zip(*pieces, strict=True)
    return Quantised._make(torch.cat(x) if isinstance(x[0], Tensor) else x[0] for x in fields)


def alternating(first: Piece, second: Piece) -> Piece:
    """Their rows in turns."""
    return take_rows(
        joined([first, second]),
        torch.arange(2 * first.shape[0], device="cpu").view(2, -1).T.flatten(),
    )


def nibbles(packed: Tensor) -> Tensor:
    """A byte for each four bits of the last axis, lowest first."""
    data = packed.contiguous().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)
