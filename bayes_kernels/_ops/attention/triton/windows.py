"""Which pairs of tokens the passes must tell apart.

A tile's window is the run of tokens that some pass puts near it. The others are its far field,
where every pass agrees: that is swept once, without a bias. Where scattered orders make a sample's
windows wide, each is cut down to the tile itself. The near pairs outside it are then strays.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Head, Strided
from bayes_kernels._ops.attention.triton.prepare import (
    ALIGNMENT,
    FIRST,
    HIGH,
    KEYS,
    LAST,
    LOW,
    OWN,
    QUERIES,
    SOLID,
    STRAYS,
)
from bayes_kernels._ops.attention.triton.tiles import (
    TOKEN,
    address,
    is_query,
    key_terms,
    load_rows,
    look_up,
    row_products,
    to_scores,
    tokens_from,
)
from bayes_kernels._runtime.triton_parts import INF, any_of

SCAN = tl.constexpr(512)


class Window(NamedTuple):
    low: Any
    high: Any
    strays: Any  # whether near pairs lie outside it
    gentle: Any  # whether the head's bias can be applied as a factor


class Extent(NamedTuple):
    """first...last-1 holds every token that a tile meets."""

    first: Any
    last: Any
    solid: Any  # whether they all count in full, and so need no mask


class Run(NamedTuple):
    """The positions start...end-1 stand for tokens, which skip `gap` from `gap_start` on."""

    start: Any
    end: Any
    gap_start: Any
    gap: Any


@triton.jit
def planned(x: Head, tile: tl.tensor, ENTRY: tl.constexpr) -> tl.tensor:
    return tl.load(address(x.plan, tile, ENTRY))


@triton.jit
def window_of(x: Head, tile: tl.tensor, C: tl.constexpr) -> Window:
    low, high = planned(x, tile, LOW), planned(x, tile, HIGH)
    strays = planned(x, tile, STRAYS) != 0 if C.gather else tl.cast(0, tl.int1)
    return Window(low, high, strays, tl.load(x.gentle.ptr) != 0)


@triton.jit
def held_window(x: Head, tile: tl.tensor, C: tl.constexpr) -> tuple[Window, tl.tensor]:
    """Says if it stays in registers. If so, it grows to fill them."""
    w = window_of(x, tile, C)
    held = w.gentle & ~w.strays & (w.high - w.low <= C.held)
    return Window(w.low, tl.where(held, w.low + C.held, w.high), w.strays, w.gentle), held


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
def _planned_extent(x: Head, tile: tl.tensor, SIDE: tl.constexpr, MASKED: tl.constexpr) -> Extent:
    if MASKED:
        solid = planned(x, tile, SIDE + SOLID) != 0
        found = Extent(planned(x, tile, SIDE + FIRST), planned(x, tile, SIDE + LAST), solid)
    else:
        found = Extent(tl.cast(0, tl.int32), tl.cast(x.s.n, tl.int32), tl.cast(1, tl.int1))
    return found


@triton.jit
def keys_for(x: Head, tile: tl.tensor, C: tl.constexpr) -> Extent:
    first, last, solid = _planned_extent(x, tile, KEYS, C.planned_mask)
    if C.key_mask and not C.planned_mask:
        first, last = hull(x.key_mask, x.s.n, -INF)
        solid = tl.cast(0, tl.int1)
    if C.causal:
        last = tl.minimum(last, (tile + 1) * C.rows)
    return Extent(first, last, solid)


@triton.jit
def queries_for(x: Head, tile: tl.tensor, C: tl.constexpr) -> Extent:
    first, last, solid = _planned_extent(x, tile, QUERIES, C.query_mask)
    if C.causal:
        first = tl.maximum(first, tile * C.rows)
    return Extent(first, last, solid & (not C.pair_mask))


@triton.jit
def has_queries(x: Head, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return planned(x, tile, QUERIES + OWN) != 0 if C.query_mask else True


@triton.jit
def has_keys(x: Head, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.planned_mask:
        found = planned(x, tile, KEYS + OWN) != 0
    elif C.key_mask:
        found = any_of(key_terms(x, tile * C.rows + tl.arange(0, C.rows), C) != -INF)
    else:
        found = True
    return found


@triton.jit
def far_runs(others: Extent, w: Window, C: tl.constexpr) -> tuple[Run, Run]:
    """The whole tiles around the window that need no mask; and all the rest."""
    solid = others.solid & (w.low <= others.last) & (w.high >= others.first)
    GRAIN: tl.constexpr = ALIGNMENT if C.straddles else C.cols
    before = tl.where(solid, tl.maximum(w.low - others.first, 0) // GRAIN * GRAIN, 0)
    after = tl.where(solid, tl.maximum(others.last - w.high, 0) // GRAIN * GRAIN, 0)
    whole = (before + after) // C.cols * C.cols
    before = tl.minimum(before, whole)
    after = whole - before
    first = others.first // ALIGNMENT * ALIGNMENT
    gap_start = tl.maximum(w.low - before, first)
    gap = tl.maximum(w.high + after - gap_start, 0)
    end = tl.minimum(gap_start, others.last) + tl.maximum(others.last - gap_start - gap, 0)
    return Run(w.low - before, w.low + after, w.low, w.high - w.low), Run(
        first, end, gap_start, gap
    )


@triton.jit
def near_run(others: Extent, low: tl.tensor, high: tl.tensor, C: tl.constexpr) -> Run:
    """The steps of low...high-1 that hold any of the others."""
    low += tl.maximum(others.first - low, 0) // C.step * C.step
    return Run(low, tl.minimum(high, others.last), low, 0)


@triton.jit
def tokens_at(run: Run, position: tl.tensor, WIDTH: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    """A WHOLE tile lies on one side of the gap. One loop with a jump pipelines better than two."""
    if WHOLE:
        tokens = tokens_from(position + tl.where(position >= run.gap_start, run.gap, 0), WIDTH)
    else:
        tokens = tokens_from(position, WIDTH)
        tokens += tl.where(tokens >= run.gap_start, run.gap, 0)
        tokens = tl.max_contiguous(tl.multiple_of(tokens, 16), 16)
    return tokens


@triton.jit
def neighbours(x: Head, m: tl.tensor, slots: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """The tokens `offset` slots further on."""
    return look_up(x, m, TOKEN, tl.where(slots >= 0, slots + offset, -1))


@triton.jit
def stray_terms(x: Head, i: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`key_terms` for the near pairs that are strays, and -inf for the others."""
    apart = j // C.rows < i // C.rows if C.causal else j // C.rows != i // C.rows
    return key_terms(x, tl.where(is_query(x, i, C) & apart, j, -1), C)


@triton.jit
def stray_scores(
    x: Head, i: tl.tensor, j: tl.tensor, terms: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The unbiased scores of pairs, with their queries and keys.

    One side is the same in each call, but holding it between calls would spill registers.
    """
    q, k = load_rows(x.query, i, terms != -INF, C), load_rows(x.key, j, terms != -INF, C)
    return to_scores(x, row_products(q, k), i, j, terms, False, C), q, k
