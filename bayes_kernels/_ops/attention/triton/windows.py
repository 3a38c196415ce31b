"""Which pairs of tokens each pass computes for itself.

A tile of queries has a window: the keys around it, in the original order. Each pass sweeps the
window with its own bias. The other keys are the far field, swept once and without a bias.
A stray is a key of the far field that some pass puts within R slots of its query.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Head, Scalars, Strided
from bayes_kernels._ops.attention.triton.tiles import (
    INF,
    REACH,
    TOKEN,
    address,
    any_of,
    is_query,
    key_terms,
    load_rows,
    look_up,
    row_products,
    to_scores,
)

SCAN = tl.constexpr(1024)


class Span(NamedTuple):
    """The tokens first...last-1, without the `gap` tokens from `gap_start` on."""

    first: Any
    last: Any
    gap_start: Any
    gap: Any


@triton.jit
def whole(first: tl.tensor, last: tl.tensor) -> Span:
    return Span(first, last, last, 0)


@triton.jit
def without(first: tl.tensor, last: tl.tensor, start: tl.tensor, end: tl.tensor) -> Span:
    start = tl.minimum(tl.maximum(start, first), last)
    return Span(first, last, start, tl.maximum(tl.minimum(end, last) - start, 0))


@triton.jit
def past_gap(span: Span, position: tl.tensor) -> tl.tensor:
    """Maps first...last-gap-1 to the span. One loop with a jump pipelines better than two."""
    return tl.multiple_of(position + tl.where(position >= span.gap_start, span.gap, 0), 16)


@triton.jit
def hull(row: Strided, size: tl.tensor, ABSENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The shortest range that holds every entry other than ABSENT. Without any, (size, 0)."""
    first, last = tl.cast(size, tl.int32), tl.cast(0, tl.int32)
    for start in range(0, size, SCAN):
        index = start + tl.arange(0, SCAN)
        present = tl.load(address(row, 0, index), mask=index < size, other=ABSENT) != ABSENT
        first = tl.minimum(first, tl.min(tl.where(present, index, size)))
        last = tl.maximum(last, tl.max(tl.where(present, index + 1, 0)))
    return first, last


@triton.jit
def tile_count(s: Scalars) -> tl.tensor:
    """Of queries, for each head."""
    return s.odd_tiles >> 1


@triton.jit
def tile_of(i: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return (i + C.shift) // C.rows


@triton.jit
def window_of(x: Head, tile: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    start = tile * C.rows - C.shift
    return start - x.s.margin, start + C.rows + x.s.margin


@triton.jit
def tiles_around(x: Head, j: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The range of the tiles of queries whose windows hold key j."""
    last = tl.minimum(tile_of(j + x.s.margin, C) + 1, tile_count(x.s))
    return tile_of(tl.maximum(j - x.s.margin, 0), C), last


@triton.jit
def keys_for(x: Head, start: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr) -> Span:
    """The far tiles that COUNT queries from `start` on can see, with their window as the gap."""
    first, last = tl.cast(0, tl.int32), tl.cast(x.s.n, tl.int32)
    if C.key_mask:
        first, last = hull(x.key_mask, x.s.n, -INF)
    if C.causal:
        last = tl.minimum(last, start + COUNT)
    window_start, window_end = window_of(x, tile_of(start, C), C)
    return without(
        first // C.cols * C.cols, tl.cdiv(last, C.cols) * C.cols, window_start, window_end
    )


@triton.jit
def may_have_strays(x: Head, m: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return any_of(look_up(x, m, REACH, tokens) > x.s.margin)


@triton.jit
def neighbours(x: Head, m: tl.tensor, slots: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """The tokens `offset` slots further on."""
    return look_up(x, m, TOKEN, tl.where(slots >= 0, slots + offset, -1))


@triton.jit
def stray_terms(x: Head, i: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`key_terms` for the near pairs that are strays, and -inf for the others."""
    start, end = window_of(x, tile_of(i, C), C)
    stray = is_query(x, i, C) & (j < start if C.causal else (j < start) | (j >= end))
    return key_terms(x, tl.where(stray, j, -1), C)


@triton.jit
def stray_scores(
    x: Head, i: tl.tensor, j: tl.tensor, terms: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The unbiased scores of pairs, with their queries and keys.

    One side is the same in each call, but holding it between calls would spill registers.
    """
    q, k = load_rows(x.query, i, terms != -INF, C), load_rows(x.key, j, terms != -INF, C)
    return to_scores(x, row_products(q, k), i, j, terms, False, C), q, k
