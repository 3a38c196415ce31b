"""Loads, masks, bias and dropout: the pieces that every attention kernel is made of.

`i` holds indices of queries and `j` of keys. An index outside 0...n-1 stands for no token.
"""

import math

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Head, Inputs, Scalars, Strided

INF = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
SLOT, TOKEN, REACH = map(tl.constexpr, range(3))  # the rows of `order`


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
def select_head(x: Inputs, s: Scalars, index: tl.tensor, C: tl.constexpr) -> Head:
    b, h = tl.cast(index // s.heads, tl.int32), tl.cast(index % s.heads, tl.int32)
    seed = 0
    if C.dropout:
        seed = tl.load(x.dropout_key) | (tl.load(x.dropout_key + 1) << 32)
    return Head(
        in_head(x.query, b, h),
        in_head(x.key, b, h),
        in_head(x.value, b, h),
        in_head(x.bias, b, h),
        in_head(x.order, b, h),
        in_head(x.key_mask, b, h),
        in_head(x.pair_mask, b, h),
        in_head(x.query_mask, b, h),
        seed,
        b,
        h,
        s,
    )


@triton.jit
def address(t: Strided, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    return t.ptr + tl.cast(row, tl.int64) * t.by_row + tl.cast(col, tl.int64) * t.by_col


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
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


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
def exp(score: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.exp2(score * (LOG2_E / C.unit))


@triton.jit
def key_terms(x: Head, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """What each key adds to its scores."""
    if C.key_mask:
        terms = tl.load(address(x.key_mask, 0, j), mask=within(j, x.s.n), other=-INF)
    else:
        terms = tl.where(within(j, x.s.n), 0.0, -INF)
    return terms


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
    elif C.ragged or not FAR:
        scores += terms
    if C.causal and not FAR:  # the diagonal is never in the far field
        scores = tl.where(j <= i, scores, -INF)
    return scores


@triton.jit
def bias_at(x: Head, offset: tl.tensor) -> tl.tensor:
    """The bias for slot_j - slot_i, not yet times `unit`."""
    index = offset + x.s.radius
    near = index.to(tl.uint32) <= tl.cast(2 * x.s.radius, tl.uint32)
    return tl.load(address(x.bias, 0, index), mask=near, other=0.0)


@triton.jit
def bias_tile(x: Head, offsets: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`bias_at` for a whole tile, times `unit`. A narrow band is looked up on the chip."""
    if C.table:
        index = tl.minimum((offsets + x.s.radius).to(tl.uint32), C.table - 1).to(tl.int32)
        table = bias_at(x, tl.arange(0, C.table) - x.s.radius)  # it ends in a zero
        bias = tl.reshape(tl.gather(table, tl.ravel(index), 0), offsets.shape)
    else:
        bias = bias_at(x, offsets)
    return C.unit * bias


@triton.jit
def kept_tile(
    x: Head, i: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Dropout's (i, WIDTH) mask for keys from a multiple of 8 on: one draw serves eight keys."""
    if C.dropout:
        groups = start // 8 + tl.arange(0, WIDTH // 8)
        w0, w1, w2, w3 = tl.philox(x.seed, i[:, None], groups[None, :], x.h, x.b)
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
        bits = tl.join(words & 0xFFFF, words >> 16).to(tl.int32)
        kept = tl.reshape(bits >= x.s.keep_from, (i.shape[0], WIDTH))
    else:
        kept = tl.full((1, 1), 1, tl.int1)
    return kept


@triton.jit
def kept_pairs(x: Head, i: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The same mask at any indices, which broadcast against each other."""
    if C.dropout:
        w0, w1, w2, w3 = tl.philox(x.seed, i, j >> 3, x.h, x.b)
        second = (j & 2) != 0
        word = tl.where((j & 4) != 0, tl.where(second, w3, w2), tl.where(second, w1, w0))
        kept = tl.where((j & 1) != 0, word >> 16, word & 0xFFFF).to(tl.int32) >= x.s.keep_from
    else:
        kept = tl.full((1,), 1, tl.int1)
    return kept


@triton.jit
def dropped(weights: tl.tensor, kept: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Without dropout's scale, which is cheaper to apply to the sums."""
    if C.dropout:
        weights = tl.where(kept, weights, 0.0)
    return weights
