"""Loads, masks and dropout: the pieces that every attention kernel is made of.

`i` holds indices of queries and `j` of keys. An index outside 0...n-1 stands for no token.
"""

import math

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Head, Inputs, Scalars, Strided
from bayes_kernels._runtime.triton_parts import INF

LOG2_E = tl.constexpr(math.log2(math.e))
SLOT, TOKEN, ORIGIN = map(tl.constexpr, range(3))  # the rows of `order`
AS_QUERY, AS_KEY = map(tl.constexpr, range(2))  # the rows of `words`


@triton.jit
def moved(t: Strided, offset: tl.tensor) -> Strided:
    return Strided(t.ptr + offset, t.by_pass, t.by_batch, t.by_head, t.by_row, t.by_col)


@triton.jit
def in_head(t: Strided, b: tl.tensor, h: tl.tensor) -> Strided:
    return moved(t, tl.cast(b, tl.int64) * t.by_batch + tl.cast(h, tl.int64) * t.by_head)


@triton.jit
def in_pass(t: Strided, m: tl.tensor) -> Strided:
    return moved(t, tl.cast(m, tl.int64) * t.by_pass)


@triton.jit
def select_head(x: Inputs, s: Scalars, index: tl.tensor) -> Head:
    b, h = tl.cast(index // s.heads, tl.int32), tl.cast(index % s.heads, tl.int32)
    return Head(
        in_head(x.query, b, h),
        in_head(x.key, b, h),
        in_head(x.value, b, h),
        in_head(x.bias, 0, h),
        in_head(x.gentle, 0, h),
        in_head(x.order, b, 0),
        in_head(x.plan, b, 0),
        in_head(x.key_mask, b, h),
        in_head(x.pair_mask, b, h),
        in_head(x.query_mask, b, 0),
        in_head(x.words, b, h),
        b,
        h,
        s,
    )


@triton.jit
def tile_count(s: Scalars) -> tl.tensor:
    return s.odd_tiles >> 1


@triton.jit
def own_tile(inputs: Inputs, s: Scalars) -> tuple[Head, tl.tensor]:
    """The last tiles of a head start first: under a causal mask their queries take longest."""
    tiles = tile_count(s)
    return select_head(inputs, s, tl.program_id(0) // tiles), tiles - 1 - tl.program_id(0) % tiles


@triton.jit
def address(t: Strided, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    return t.ptr + tl.cast(row, tl.int64) * t.by_row + tl.cast(col, tl.int64) * t.by_col


@triton.jit
def tokens_from(start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Seeing that `start` is a multiple of 16 below 2**30, the compiler folds the offsets."""
    return (start & 0x3FFFFFFF) // 16 * 16 + tl.arange(0, WIDTH)


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < size)


@triton.jit
def is_query(x: Head, i: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The other rows are never read: they may hold NaN, and so may their gradients."""
    asks = within(i, x.s.n)
    if C.query_mask:
        asks = tl.load(address(x.query_mask, 0, i), mask=asks, other=0) != 0
    return asks


@triton.jit
def afresh(start: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """`start` itself, but the compiler takes it to vary with a loop's counter.

    Otherwise it computes every address before the loop, and spills them to make room.
    """
    return start + (counter >> 30) * 64


@triton.jit
def _row_tile(
    t: Strided, rows: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    dims = tl.arange(0, C.padded_d)[None, :]
    mask = wanted[:, None]
    if C.d < C.padded_d:
        mask = mask & (dims < C.d)
    return address(t, rows[:, None], dims), mask


@triton.jit
def every(tokens: tl.tensor) -> tl.tensor:
    """A mask that the compiler removes."""
    return tl.full(tokens.shape, 1, tl.int1)


@triton.jit
def load_rows(t: Strided, rows: tl.tensor, wanted: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """(rows, padded_d). Rows that are not wanted are zero, whatever memory holds."""
    pointers, mask = _row_tile(t, rows, wanted, C)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(
    t: Strided, rows: tl.tensor, wanted: tl.tensor, tile: tl.tensor, C: tl.constexpr
) -> None:
    pointers, mask = _row_tile(t, rows, wanted, C)
    tl.store(pointers, tile.to(t.ptr.dtype.element_ty), mask=mask)


@triton.jit
def look_up(x: Head, m: tl.tensor, ROW: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """Entries of a row of `order`, and -1 outside it."""
    return tl.load(address(in_pass(x.order, m), ROW, index), mask=within(index, x.s.n), other=-1)


@triton.jit
def entries_of(x: Head, m: tl.tensor, ROW: tl.constexpr, tokens: tl.tensor) -> tl.tensor:
    """For the tokens of a tile or a window, which the table's row always covers."""
    return tl.load(address(in_pass(x.order, m), ROW, tokens))


@triton.jit
def products(a: tl.tensor, b: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of each row of a with each row of b."""
    return tl.dot(a, tl.trans(b), input_precision=C.precision)


@triton.jit
def row_products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)


@triton.jit
def add_product(
    total: tl.tensor, weights: tl.tensor, rows: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=C.precision)


@triton.jit
def awaited(product: tl.tensor, counter: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The product itself, through a choice that LLVM removes, so that a loop's turn waits for it.

    One that is still running as the loop turns makes ptxas serialise all of a kernel's (C7515).
    """
    return tl.where((counter & 0x3FFFFFFF) >= 0, product, 0.0) if C.awaits else product


@triton.jit
def exp(score: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.exp2(score * (LOG2_E / C.unit))


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(top) == INF, 0.0, top)


@triton.jit
def inverse(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1.0 / total)


@triton.jit
def key_terms(x: Head, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """What each key adds to its scores."""
    if C.key_mask:
        terms = tl.load(address(x.key_mask, 0, j), mask=within(j, x.s.n), other=-INF)
    else:
        terms = tl.where(within(j, x.s.n), 0.0, -INF)
    return terms


@triton.jit
def tile_terms(x: Head, j: tl.tensor) -> tl.tensor:
    """The same for the keys of a window. Loading them is cheaper than a choice for each score."""
    return tl.load(address(x.key_mask, 0, j))


@triton.jit
def is_key(x: Head, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For the keys of a window."""
    return tile_terms(x, j) != -INF if C.key_mask else j < x.s.n


@triton.jit
def load_mask(t: Strided, i: tl.tensor, j: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Entries of the user's mask, in additive form."""
    entries = tl.load(address(t, i, j), mask=wanted, other=0)
    if t.ptr.dtype.element_ty.is_int():
        entries = tl.where(entries != 0, 0.0, -INF)
    return tl.where(wanted, entries.to(tl.float32), -INF)


@triton.jit
def to_scores(
    x: Head, dots: tl.tensor, i: tl.tensor, j: tl.tensor, terms: tl.tensor,
    FAR: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Scales and masks q . k. The indices and the key terms broadcast against it."""
    scores = dots * (x.s.scale * C.unit)
    if C.pair_mask:
        entries = load_mask(x.pair_mask, i, j, within(i, x.s.n) & (terms != -INF))
        scores = tl.where(entries == -INF, -INF, scores + entries)
    elif terms is not None:
        scores += terms
    if C.causal and not FAR:  # the diagonal is never in the far field
        scores = tl.where(j <= i, scores, -INF)
    return scores


@triton.jit
def words_of(
    x: Head, SIDE: tl.constexpr, tokens: tl.tensor, wanted: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return tl.load(address(x.words, SIDE, tokens), mask=wanted, other=1) if C.dropout else tokens


@triton.jit
def dropped(
    x: Head, weights: tl.tensor, words: tl.tensor, others: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The words broadcast. Dropout's scale is left out: it is cheaper to apply to the sums."""
    if C.dropout:
        weights = tl.where(words * others > x.s.keep_above, weights, 0.0)
    return weights
