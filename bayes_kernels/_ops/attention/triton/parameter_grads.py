"""Partial sums of the gradients of `bias` and `relaxed`.

Both sum over many samples and tokens. Each program takes every `parts`-th item and writes a row
of its own, and `sum_parts` adds the rows. Neither kernel needs the windows.
"""

import math

import triton
import triton.language as tl

from bayes_kernels._ops.attention.problem import RELAXED_LOG_CAP
from bayes_kernels._ops.attention.triton.bias import EXCESS, TERM, bias_at, bias_table, bias_tile
from bayes_kernels._ops.attention.triton.layout import Head, Inputs, Scalars, Strided, Upstream
from bayes_kernels._ops.attention.triton.prepare import LAST_SLOT
from bayes_kernels._ops.attention.triton.slopes import (
    Stats,
    load_stats,
    select_upstream,
    stats_along,
)
from bayes_kernels._ops.attention.triton.tiles import (
    AS_KEY,
    AS_QUERY,
    ORIGIN,
    SLOT,
    TOKEN,
    address,
    dropped,
    every,
    exp,
    in_head,
    in_pass,
    inverse,
    is_query,
    key_terms,
    load_rows,
    look_up,
    products,
    select_head,
    to_scores,
    words_of,
)
from bayes_kernels._ops.attention.triton.windows import planned
from bayes_kernels._runtime.triton_parts import INF, any_of

CAP = tl.constexpr(math.exp(RELAXED_LOG_CAP))
RUN = tl.constexpr(64)  # slots in an item of the bias's gradient


@triton.jit
def _gathered_tile(
    x: Head, up: Upstream, m: tl.tensor, i: tl.tensor, j: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, Stats]:
    """Unbiased scores, gradient . value and statistics of any queries and keys; -1 is no token."""
    terms, real = key_terms(x, j, C), is_query(x, i, C)
    stats, seen = stats_along(load_stats(up, m, i, real), 0), terms != -INF
    if not (C.key_mask or C.query_mask):  # Any row will do for no token, and then needs no mask.
        i, j = tl.maximum(i, 0), tl.maximum(j, 0)
        real, seen = every(i), every(j)
    dots = products(load_rows(x.query, i, real, C), load_rows(x.key, j, seen, C), C)
    scores = to_scores(x, dots, i[:, None], j[None, :], terms[None, :], False, C)
    dots = products(load_rows(in_pass(up.grad, m), i, real, C), load_rows(x.value, j, seen, C), C)
    words, others = words_of(x, AS_QUERY, i, real, C), words_of(x, AS_KEY, j, seen, C)
    return scores, dropped(x, dots, words[:, None], others[None, :], C), stats


@triton.jit(do_not_specialize=["parts", "batch"])
def bias_parts(
    inputs: Inputs, s: Scalars, upstream: Upstream, out: tl.tensor, parts: tl.tensor,
    batch: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """One head and C.cols + 1 offsets. In the order of slots, an offset is a tile's diagonal."""
    inputs, upstream = Inputs(*inputs), Upstream(*upstream)  # see prepare_tables
    TILES: tl.constexpr = RUN // C.cols
    width, runs = 2 * s.radius + 1, tl.cdiv(s.n, RUN)
    part, h = tl.program_id(0) % parts, tl.program_id(0) // parts % s.heads
    first = tl.program_id(0) // parts // s.heads * (C.cols + 1)  # in the bias
    rows, cols = tl.arange(0, C.cols), tl.arange(0, 2 * C.cols)
    bias = bias_at(select_head(inputs, s, h), first + cols[None, :] - rows[:, None], TERM, C)
    slopes = tl.full((C.cols, 2 * C.cols), 0, tl.float32)
    for item in range(part, batch * runs, parts):
        x, begin = select_head(inputs, s, item // runs * s.heads + h), item % runs * RUN
        up = select_upstream(upstream, x)
        for step in range(tl.where(begin < planned(x, 0, LAST_SLOT), TILES * s.passes, 0)):
            m, start = step // TILES, begin + tl.cast(step, tl.int32) % TILES * C.cols
            i = look_up(x, m, TOKEN, start + rows)
            j = look_up(x, m, TOKEN, start + first - s.radius + cols)
            scores, dots, stats = _gathered_tile(x, up, m, i, j, C)
            slopes += exp(scores + bias - stats.top, C) * (stats.norm * dots - stats.delta)
    diagonals = tl.gather(slopes, tl.minimum(rows[:, None] + cols[None, :], 2 * C.cols - 1), 1)
    row = out + (part.to(tl.int64) * s.heads + h) * width + first
    tl.store(row + cols, tl.sum(diagonals, 0), mask=(cols <= C.cols) & (first + cols < width))


@triton.jit
def _ranked(
    x: Head, by_rank: Strided, block: tl.tensor, size: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """The tokens at these places of a block of ranks."""
    rank = block * size + index
    pointers = address(in_head(by_rank, x.b, 0), 0, rank)
    return tl.load(pointers, mask=(index < size) & (rank < x.s.n), other=-1)


@triton.jit
def _factor_slopes(
    x: Head, up: Upstream, m: tl.tensor, i: tl.tensor, j: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The slope in the factor by which a pass multiplies each unbiased weight."""
    scores, dots, stats = _gathered_tile(x, up, m, i, j, C)
    weights = tl.minimum(exp(scores - stats.top, C) * stats.norm, CAP)
    return weights * (dots - stats.delta * inverse(stats.norm))


@triton.jit
def _excess(x: Head, m: tl.tensor, i: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """That factor less 1. Where there is no token, the index is far outside the band."""
    origins = tl.where(i >= 0, look_up(x, m, ORIGIN, i), -(2**30))
    slots = tl.where(j >= 0, look_up(x, m, SLOT, j), -(2**30))
    return bias_tile(x, bias_table(x, EXCESS, C), origins[:, None], slots[None, :], EXCESS, C)


@triton.jit
def _narrowed(x: Head, tile: tl.tensor) -> tl.tensor:
    """fp16 lacks the range, so its tiles stay in fp32."""
    return tile.to(tl.bfloat16) if x.query.ptr.dtype.element_ty == tl.bfloat16 else tile


@triton.jit(do_not_specialize=["parts", "batch"])
def relaxed_parts(
    inputs: Inputs, s: Scalars, upstream: Upstream, by_rank: Strided, size: tl.tensor,
    out: tl.tensor, parts: tl.tensor, batch: tl.tensor, WHOLE: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one pass: the slope for putting each `mover` in the slot of each `holder`.

    There the mover would get the holder's band towards all `others` of their block: as a query,
    and as a key. If one tile is the WHOLE block, the three are the same tokens.
    """
    inputs, upstream = Inputs(*inputs), Upstream(*upstream)
    tiles, blocks = tl.cdiv(size, C.cols), tl.cdiv(s.n, size)
    # Passes are neighbours, so that they find an item's rows in the cache.
    m, part = tl.program_id(0) % s.passes, tl.program_id(0) // s.passes % parts
    tile, span = tl.program_id(0) // s.passes // parts, tl.arange(0, C.cols)
    rows, cols = tile // tiles * C.cols + span, tile % tiles * C.cols + span
    total = tl.full((C.cols, C.cols), 0, tl.float32)
    for item in range(part, batch * s.heads * blocks, parts):
        x, block = select_head(inputs, s, item // blocks), item % blocks
        up, movers = select_upstream(upstream, x), _ranked(x, by_rank, block, size, rows)
        if any_of(movers >= 0) if C.key_mask else True:
            if WHOLE:
                slopes = _narrowed(x, _factor_slopes(x, up, m, movers, movers, C))
                band = _narrowed(x, _excess(x, m, movers, movers, C))
                total = tl.dot(slopes, tl.trans(band), total, input_precision=C.precision)
                total = tl.dot(tl.trans(slopes), band, total, input_precision=C.precision)
            else:
                holders = _ranked(x, by_rank, block, size, cols)
                for start in tl.range(0, tl.minimum(size, s.n), C.cols, num_stages=1):
                    others = _ranked(x, by_rank, block, size, start + span)
                    total = _add_moves(x, up, total, m, movers, holders, others, C)
    index = ((part.to(tl.int64) * s.passes + m) * size + rows[:, None]) * size + cols[None, :]
    tl.store(out + index, total, mask=(rows[:, None] < size) & (cols[None, :] < size))


@triton.jit
def _add_moves(
    x: Head, up: Upstream, total: tl.tensor, m: tl.tensor,
    movers: tl.tensor, holders: tl.tensor, others: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    band = _excess(x, m, holders, others, C)
    if any_of(band != 0):
        slopes = _narrowed(x, _factor_slopes(x, up, m, movers, others, C))
        total = tl.dot(slopes, tl.trans(_narrowed(x, band)), total, input_precision=C.precision)
    band = _excess(x, m, others, holders, C)
    if any_of(band != 0):
        slopes = _narrowed(x, _factor_slopes(x, up, m, others, movers, C))
        total = tl.dot(tl.trans(slopes), _narrowed(x, band), total, input_precision=C.precision)
    return total
