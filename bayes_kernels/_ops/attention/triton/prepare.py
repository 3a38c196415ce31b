"""The small launch that fills the saved tables. A program's number decides which it works on.

Positions and ranks arrive unchecked. Whatever they hold, the tables name no token outside 0...n-1.
Rows are filled to their ends, so that the op returns no uninitialised memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton import layout
from bayes_kernels._ops.attention.triton.layout import Head, Inputs, Scalars, Strided
from bayes_kernels._ops.attention.triton.tiles import (
    ORIGIN,
    SLOT,
    TOKEN,
    address,
    in_head,
    in_pass,
    is_query,
    load_mask,
    select_head,
    tile_count,
    within,
)
from bayes_kernels._runtime.triton_parts import INF, any_of, seed_of

ALIGNMENT, SLACK = tl.constexpr(layout.aligned(1)), tl.constexpr(layout.row_length(0))
PLAN_SIZE, CHUNK = tl.constexpr(layout.PLAN_SIZE), tl.constexpr(512)
MASK_ROWS, MASK_COLS = tl.constexpr(32), tl.constexpr(128)
# Up to this size, a bias's exponential times a score's stays well inside fp32's range.
GENTLE = tl.constexpr(30.0)
GATHER_COST = tl.constexpr(layout.GATHER_COST)

# A tile's row of the plan. Its window is LOW...HIGH-1: every token that counts, and that some pass
# puts within R slots of one of the tile's. Nearness is mutual, so it serves queries and keys.
# Under STRAYS it is the tile alone. LAST_SLOT is past every query's slot.
LOW, HIGH, STRAYS, LAST_SLOT = map(tl.constexpr, range(4))
# From each of these on, four entries: the range that holds the sample's keys or queries, whether
# that has no hole or additive term, and whether the tile has any.
KEYS, QUERIES = tl.constexpr(4), tl.constexpr(8)
FIRST, LAST, SOLID, OWN = map(tl.constexpr, range(4))


class Extent(NamedTuple):
    first: Any
    last: Any
    plain: Any  # how many tokens count in full


@triton.jit(do_not_specialize=["orders", "plans", "ranked", "worded"])
def prepare_tables(
    inputs: Inputs, s: Scalars, positions: Strided, mask: Strided, mask_heads: tl.tensor,
    ranks: Strided, by_rank: Strided, dropout_key: tl.tensor,
    orders: tl.tensor, plans: tl.tensor, ranked: tl.tensor, worded: tl.tensor,
    RANKS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """The four counts are of the programs of each kind."""
    # Triton 3.6 loses the constants of a nested argument inside a branch, unless it is rebuilt.
    inputs = Inputs(*inputs)
    program = tl.program_id(0)
    if program < orders:
        _fill_order(inputs.order, positions, program % s.passes, program // s.passes, s)
    elif program < orders + plans:
        program -= orders
        x = select_head(inputs, s, program // tile_count(s) * s.heads)
        _fill_plan(x, in_head(positions, x.b, 0), in_head(mask, x.b, 0), program % tile_count(s), C)
    elif program < orders + plans + s.heads:
        _fill_gentle(select_head(inputs, s, program - orders - plans))
    else:
        program -= orders + plans + s.heads
        if program < ranked:
            if RANKS:
                _invert(in_head(ranks, program, 0), in_head(by_rank, program, 0), 0, s.n)
        elif program < ranked + worded:
            if C.dropout:
                _fill_words(select_head(inputs, s, program - ranked), dropout_key)
        else:
            _fill_key_mask(inputs.key_mask, mask, mask_heads, program - ranked - worded, s.n, C)


@triton.jit
def _row_length(n: tl.tensor) -> tl.tensor:
    return tl.cdiv(n + SLACK, ALIGNMENT) * ALIGNMENT


@triton.jit
def _load_places(places: Strided, tokens: tl.tensor, n: tl.tensor) -> tl.tensor:
    loaded = tl.load(address(places, 0, tokens), mask=tokens < n, other=-1)
    return tl.where(within(loaded, n), loaded, -1).to(tl.int32)


@triton.jit
def _invert(places: Strided, table: Strided, ROW: tl.constexpr, n: tl.tensor) -> None:
    """Sets table[ROW, places[token]] = token, and the other entries to -1."""
    for start in range(0, _row_length(n), CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        tl.store(address(table, ROW, tokens), -1, mask=tokens < _row_length(n))
    tl.debug_barrier()
    for start in range(0, n, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        place = _load_places(places, tokens, n)
        tl.store(address(table, ROW, place), tokens, mask=place >= 0)
        tl.debug_barrier()  # bad places may repeat


@triton.jit
def _fill_order(order: Strided, positions: Strided, m: tl.tensor, b: tl.tensor, s: Scalars) -> None:
    n = s.n
    order, positions = in_pass(in_head(order, b, 0), m), in_pass(in_head(positions, b, 0), m)
    _invert(positions, order, TOKEN, n)
    for start in range(0, _row_length(n), CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        slots = _load_places(positions, tokens, n)
        tl.store(address(order, SLOT, tokens), slots, mask=tokens < _row_length(n))
        tl.store(address(order, ORIGIN, tokens), s.radius - slots, mask=tokens < _row_length(n))


@triton.jit
def _planned_terms(x: Head, mask: Strided, tokens: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.planned_mask:
        terms = load_mask(mask, 0, tokens, tokens < x.s.n)
    else:
        terms = tl.where(tokens < x.s.n, 0.0, -INF)
    return terms


@triton.jit
def _counts(x: Head, mask: Strided, tokens: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return is_query(x, tokens, C) | (_planned_terms(x, mask, tokens, C) != -INF)


@triton.jit
def _fill_plan(
    x: Head, positions: Strided, mask: Strided, tile: tl.tensor, C: tl.constexpr
) -> None:
    n, start = x.s.n, tile * C.rows
    own = start + tl.arange(0, C.rows)
    own_counts = _counts(x, mask, own, C)
    scan = tl.reshape(tl.arange(0, C.scan), (C.scan // C.rows, C.rows))
    low, high, last_slot = 0 * scan + start, 0 * scan, 0 * scan
    longest = tl.zeros((), tl.float32)
    for m in range(x.s.passes):
        places, jumps = in_pass(positions, m), tl.full((C.scan // C.rows,), 0, tl.float32)
        slots = _load_places(places, own, n)
        least = tl.min(tl.where(own_counts, slots, n + x.s.radius)) - x.s.radius
        most = tl.max(tl.where(own_counts, slots, -1 - x.s.radius)) + x.s.radius
        for at in range(0, n, C.scan):
            tokens = at + scan
            others, counts = _load_places(places, tokens, n), _counts(x, mask, tokens, C)
            near = counts & (others >= least) & (others <= most)
            low = tl.where(near, tl.minimum(low, tokens), low)
            high = tl.where(near, tl.maximum(high, tokens + 1), high)
            last_slot = tl.maximum(last_slot, tl.where(is_query(x, tokens, C), others + 1, 0))
            if C.gather:
                jump = tl.abs(_load_places(places, tokens + 1, n) - others)
                jump = tl.where(counts & _counts(x, mask, tokens + 1, C), jump, 0)
                jumps += tl.max(jump, 1).to(tl.float32)
        longest = tl.maximum(longest, tl.sum(jumps) / tile_count(x.s))

    # Whole steps, which hold the tile itself and end with the last tile at the latest.
    first = tl.min(low) // ALIGNMENT * ALIGNMENT
    length = tl.cdiv(tl.maximum(tl.max(high), start + C.rows) - first, C.step) * C.step
    first = tl.minimum(first, tile_count(x.s) * C.rows - length)
    # All of a sample's tiles must agree on this. A window reaches about as far each way as the
    # longest jump between two neighbours' slots in its tile.
    strays = 2 * longest > tl.cast(2 * x.s.radius + 1, tl.float32) * GATHER_COST
    first, length = tl.where(strays, start, first), tl.where(strays, C.rows, length)
    entry = tl.arange(0, PLAN_SIZE)
    row = tl.where(entry == LOW, first, tl.where(entry == HIGH, first + length, 0))
    row = tl.where(entry == STRAYS, strays.to(tl.int32), row)
    row = tl.where(entry == LAST_SLOT, tl.max(last_slot), row)
    if C.planned_mask:
        has_keys = any_of(_planned_terms(x, mask, own, C) != -INF)
        row = _with_extent(row, entry - KEYS, _extent(x, mask, KEYS, C), has_keys)
    if C.query_mask:
        has_queries = any_of(is_query(x, own, C))
        row = _with_extent(row, entry - QUERIES, _extent(x, mask, QUERIES, C), has_queries)
    tl.store(address(x.plan, tile, entry), row)


@triton.jit
def _extent(x: Head, mask: Strided, SIDE: tl.constexpr, C: tl.constexpr) -> Extent:
    first, last, plain = tl.cast(x.s.n, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for at in range(0, x.s.n, CHUNK):
        tokens = at + tl.arange(0, CHUNK)
        if SIDE == KEYS:
            terms = _planned_terms(x, mask, tokens, C)
        else:
            terms = tl.where(is_query(x, tokens, C), 0.0, -INF)
        first = tl.minimum(first, tl.min(tl.where(terms != -INF, tokens, x.s.n)))
        last = tl.maximum(last, tl.max(tl.where(terms != -INF, tokens + 1, 0)))
        plain += tl.sum((terms == 0).to(tl.int32))
    return Extent(first, last, plain)


@triton.jit
def _with_extent(row: tl.tensor, entry: tl.tensor, found: Extent, own: tl.tensor) -> tl.tensor:
    solid = found.plain == found.last - found.first
    row = tl.where(entry == FIRST, found.first, tl.where(entry == LAST, found.last, row))
    row = tl.where(entry == SOLID, solid.to(tl.int32), row)
    return tl.where(entry == OWN, own.to(tl.int32), row)


@triton.jit
def _fill_gentle(x: Head) -> None:
    gentle = tl.full((CHUNK,), 1, tl.int32)
    for start in range(0, 2 * x.s.radius + 1, CHUNK):
        index = start + tl.arange(0, CHUNK)
        bias = tl.load(address(x.bias, 0, index), mask=index <= 2 * x.s.radius, other=0.0)
        gentle &= (tl.abs(bias.to(tl.float32)) <= GENTLE).to(tl.int32)
    tl.store(address(x.gentle, 0, tl.arange(0, PLAN_SIZE)), tl.min(gentle))


@triton.jit
def _fill_words(x: Head, key: tl.tensor) -> None:
    for start in range(0, _row_length(x.s.n), CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        words = tl.philox(seed_of(key), tokens, 0 * tokens, x.h, x.b)
        for side in tl.static_range(2):
            odd = (words[side] | 1).to(tl.int32, bitcast=True)
            tl.store(address(x.words, side, tokens), odd, mask=tokens < _row_length(x.s.n))


@triton.jit
def _fill_key_mask(
    table: Strided, mask: Strided, heads: tl.tensor, program: tl.tensor, n: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(_row_length(n), MASK_COLS)
    b, h = program // tiles // heads, program // tiles % heads
    j = program % tiles * MASK_COLS + tl.arange(0, MASK_COLS)
    if C.pair_mask:
        terms = tl.where(_seen(in_head(mask, b, h), j, n, C.causal), 0.0, -INF)
    elif C.key_mask:
        terms = load_mask(in_head(mask, b, h), 0, j, j < n)
    else:
        terms = tl.where(j < n, 0.0, -INF)
    tl.store(address(in_head(table, b, h), 0, j), terms, mask=j < _row_length(n))


@triton.jit
def _seen(mask: Strided, j: tl.tensor, n: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """Whether any query sees each key. One that none sees is padding, and may hold NaN."""
    seen = tl.zeros((MASK_ROWS, MASK_COLS), tl.int32)
    for start in range(0, n, MASK_ROWS):
        i = start + tl.arange(0, MASK_ROWS)[:, None]
        wanted = (i < n) & (j[None, :] <= i if CAUSAL else j[None, :] < n)
        seen |= (load_mask(mask, i, j[None, :], wanted) != -INF).to(tl.int32)
    return tl.max(seen, 0) != 0
