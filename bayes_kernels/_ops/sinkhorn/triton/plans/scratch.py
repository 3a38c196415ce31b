"""Where a streamed matrix and its vectors are kept.

The lines of the longer side are shared among `chunks` programs. Scratch has the shorter side
adjacent in memory, and both are rounded up to multiples of 4, so that loads are vectors.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.plans import potentials
from bayes_kernels._ops.sinkhorn.triton.plans.potentials import ROWS, Lines, Scale
from bayes_kernels._ops.sinkhorn.triton.tiles import Item, Pair, Strided
from bayes_kernels._runtime.triton_parts import INF

# The vectors of an iteration. Rows have no iteration 0, and keep their direct adjoints there.
SHIFT, MANTISSA, ADJOINT, FIELDS = map(tl.constexpr, range(4))


class Config(NamedTuple):
    """What is fixed at compile time."""

    long: int  # the longer side: ROWS or COLUMNS
    alone: bool  # whether one program has the whole matrix
    elements: int  # of a tile
    block: int  # the shorter side's lines in one
    collected: int  # the same in a tile of the chunks' parts
    panel: int  # the same in a tile that has them all, or 0 if none can
    panel_elements: int
    log: bool
    measures: bool  # whether row steps find the error of the iteration before


class Scratch(NamedTuple):
    """Each has the items as its first axis."""

    d: Any  # (longer side, shorter side). At first it holds the noisy scores
    peaks: Any  # (2, rows + columns): a row's peak and offset, and a column's peak as a pair
    history: Any  # (slots, FIELDS, rows + columns), where iteration t uses slot t % slots
    parts: Any  # (chunks, 2, shorter side): each chunk's part of a reduction
    notes: Any  # int32 (3, chunks): the errors of even and odd iterations, and the last iteration


class Work(NamedTuple):
    """One program's share of an item, and all that it reads."""

    item: Item
    scores: Strided
    key: Any
    noise_scale: Any
    row_sums: Any
    col_sums: Any
    upstream: Strided
    rate: Any
    scratch: Scratch  # the item's own
    padded: Item  # its shape and its block, as scratch rounds them up
    slots: Any
    chunks: Any
    number: Any
    top: Any
    bottom: Any


@triton.jit
def own_scratch(
    scratch: Scratch, index: tl.tensor, padded: Item, slots: tl.tensor, chunks: tl.tensor
) -> Scratch:
    lines = index * (padded.r + padded.c)
    return Scratch(
        scratch.d + index * padded.r * padded.c,
        scratch.peaks + lines * 2,
        scratch.history + lines * slots * FIELDS,
        scratch.parts + index * chunks * 2 * tl.minimum(padded.r, padded.c),
        scratch.notes + index * 3 * chunks,
    )


@triton.jit
def rounded_up(x: Item) -> Item:
    r, c = tl.cdiv(x.r, 4) * 4, tl.cdiv(x.c, 4) * 4
    return Item(0, 0, r, c, tl.cdiv(x.rows, 4) * 4, tl.cdiv(x.columns, 4) * 4)


@triton.jit
def span(start: tl.tensor, SIDE: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    lines = start + tl.arange(0, SIZE)
    return lines[None, :, None] if SIDE == ROWS else lines[None, None, :]


@triton.jit
def reach(w: Work, SIDE: tl.constexpr) -> tl.tensor:
    """Scratch is not touched past this line."""
    return w.padded.rows if SIDE == ROWS else w.padded.columns


@triton.jit
def load_matrix(w: Work, row: tl.tensor, col: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tiles.read(_matrix(w, C), w.padded, row, col, -INF)


@triton.jit
def store_matrix(w: Work, row: tl.tensor, col: tl.tensor, x: tl.tensor, C: tl.constexpr) -> None:
    tiles.write(_matrix(w, C), w.padded, row, col, x)


@triton.jit
def _matrix(w: Work, C: tl.constexpr) -> Strided:
    tall: tl.constexpr = C.long == ROWS
    return Strided(w.scratch.d, 0, 0, w.padded.c if tall else 1, 1 if tall else w.padded.r)


@triton.jit
def load(
    w: Work, vectors: tl.tensor, FIELD: tl.constexpr, line: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    return tl.load(_vector(w, vectors, FIELD, SIDE) + line, mask=line < reach(w, SIDE), other=0.0)


@triton.jit
def store(
    w: Work, vectors: tl.tensor, FIELD: tl.constexpr, line: tl.tensor, x: tl.tensor,
    SIDE: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(_vector(w, vectors, FIELD, SIDE) + line, x, mask=line < reach(w, SIDE))


@triton.jit
def _vector(w: Work, vectors: tl.tensor, FIELD: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    return vectors + FIELD * _length(w) + (0 if SIDE == ROWS else w.padded.r)


@triton.jit
def _length(w: Work) -> tl.tensor:
    return w.padded.r.to(tl.int64) + w.padded.c


@triton.jit
def slot(w: Work, t: tl.tensor) -> tl.tensor:
    return w.scratch.history + t % w.slots * FIELDS * _length(w)


@triton.jit
def sums_of(w: Work, line: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return potentials.target_sums(w.row_sums if SIDE == ROWS else w.col_sums, w.item, line, SIDE)


@triton.jit
def lines_of(w: Work, t: tl.tensor, line: tl.tensor, SIDE: tl.constexpr) -> Lines:
    """After iteration t. The first row step counts every column in full."""
    kept = slot(w, t)
    potential = Scale(load(w, kept, SHIFT, line, SIDE), load(w, kept, MANTISSA, line, SIDE))
    return Lines(tl.where(t == 0, 1.0, sums_of(w, line, SIDE)), potential)


@triton.jit
def keep(w: Work, t: tl.tensor, line: tl.tensor, potential: Scale, SIDE: tl.constexpr) -> None:
    store(w, slot(w, t), SHIFT, line, potential.shift, SIDE)
    store(w, slot(w, t), MANTISSA, line, potential.mantissa, SIDE)


@triton.jit
def adjoints_of(w: Work, t: tl.tensor, line: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    return load(w, slot(w, t), ADJOINT, line, SIDE)


@triton.jit
def peaks_of(w: Work, line: tl.tensor, SIDE: tl.constexpr) -> Pair:
    return Pair(load(w, w.scratch.peaks, 0, line, SIDE), load(w, w.scratch.peaks, 1, line, SIDE))


@triton.jit
def exponents(w: Work, d: tl.tensor, row: tl.tensor, t: tl.tensor) -> tl.tensor:
    offset = None if w.row_sums is None else load(w, w.scratch.peaks, 1, row, ROWS)
    return potentials.exponents(d, offset, t, w.rate)
