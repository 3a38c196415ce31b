"""The small launch that fills the saved tables.

Positions and ranks arrive unchecked. Whatever they hold, the tables hold only -1 and 0...n-1.
Rows are filled to their aligned ends, so that the op returns no uninitialised memory.
"""

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Strided, aligned
from bayes_kernels._ops.attention.triton.tiles import (
    INF,
    REACH,
    SLOT,
    TOKEN,
    address,
    in_head,
    in_pass,
    load_mask,
    within,
)

ALIGNMENT, CHUNK = tl.constexpr(aligned(1)), tl.constexpr(2048)
MASK_ROWS, MASK_COLS = tl.constexpr(32), tl.constexpr(128)


@triton.jit(do_not_specialize=["order_programs", "rank_programs"])
def prepare_tables(
    positions: Strided, order: Strided, ranks: Strided, by_rank: Strided,
    mask: Strided, key_mask: Strided,
    n: tl.tensor, radius: tl.tensor, passes: tl.tensor, mask_heads: tl.tensor,
    order_programs: tl.tensor, rank_programs: tl.tensor,
    RANKS: tl.constexpr, KEY_MASK: tl.constexpr, PAIR_MASK: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if program < order_programs:
        m, b = program % passes, program // passes
        _fill_order(
            in_pass(in_head(positions, b, 0), m), in_pass(in_head(order, b, 0), m), n, radius
        )
    elif program < order_programs + rank_programs:
        if RANKS:
            b = program - order_programs
            _invert(in_head(ranks, b, 0), in_head(by_rank, b, 0), 0, n)
    elif KEY_MASK:
        program -= order_programs + rank_programs
        tiles = tl.cdiv(n, MASK_COLS)
        b, h = program // tiles // mask_heads, program // tiles % mask_heads
        j = program % tiles * MASK_COLS + tl.arange(0, MASK_COLS)
        if PAIR_MASK:
            terms = tl.where(_seen(in_head(mask, b, h), j, n, CAUSAL), 0.0, -INF)
        else:
            terms = load_mask(in_head(mask, b, h), 0, j, j < n)
        tl.store(address(in_head(key_mask, b, h), 0, j), terms, mask=_in_row(j, n))


@triton.jit
def _in_row(index: tl.tensor, n: tl.tensor) -> tl.tensor:
    return index < tl.cdiv(n, ALIGNMENT) * ALIGNMENT


@triton.jit
def _load_places(places: Strided, tokens: tl.tensor, n: tl.tensor) -> tl.tensor:
    loaded = tl.load(address(places, 0, tokens), mask=tokens < n, other=-1)
    return tl.where(within(loaded, n), loaded, -1).to(tl.int32)


@triton.jit
def _invert(places: Strided, table: Strided, ROW: tl.constexpr, n: tl.tensor) -> None:
    """Sets table[ROW, places[token]] = token, and the other entries to -1."""
    for start in range(0, n, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        tl.store(address(table, ROW, tokens), -1, mask=_in_row(tokens, n))
    tl.debug_barrier()
    for start in range(0, n, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        place = _load_places(places, tokens, n)
        tl.store(address(table, ROW, place), tokens, mask=place >= 0)
    tl.debug_barrier()


@triton.jit
def _fill_order(positions: Strided, order: Strided, n: tl.tensor, radius: tl.tensor) -> None:
    """A token's reach is its distance, in the original order, from its farthest neighbour."""
    _invert(positions, order, TOKEN, n)
    for start in range(0, n, CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        slots = _load_places(positions, tokens, n)
        reach = tl.zeros((CHUNK,), tl.int32)
        for offset in range(-radius, radius + 1):
            near = within(slots + offset, n) & (tokens < n)
            others = tl.load(address(order, TOKEN, slots + offset), mask=near, other=-1)
            reach = tl.maximum(reach, tl.where(others >= 0, tl.abs(others - tokens), 0))
        tl.store(address(order, SLOT, tokens), slots, mask=_in_row(tokens, n))
        tl.store(address(order, REACH, tokens), reach, mask=_in_row(tokens, n))


@triton.jit
def _seen(mask: Strided, j: tl.tensor, n: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """Whether any query sees each key. One that none sees is padding, and may hold NaN."""
    seen = tl.zeros((MASK_ROWS, MASK_COLS), tl.int32)
    for start in range(0, n, MASK_ROWS):
        i = start + tl.arange(0, MASK_ROWS)[:, None]
        wanted = (i < n) & (j[None, :] <= i if CAUSAL else j[None, :] < n)
        seen |= (load_mask(mask, i, j[None, :], wanted) != -INF).to(tl.int32)
    return tl.max(seen, 0) != 0
