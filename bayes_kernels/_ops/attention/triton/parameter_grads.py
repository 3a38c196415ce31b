"""Partial sums of the gradients of `bias` and `relaxed`.

Both sum over many samples and tokens. Each program takes every `parts`-th item and writes a row
of its own, and `sum_parts` adds the rows in a fixed order: the result is the same in every run.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.problem import RELAXED_LOG_CAP
from bayes_kernels._ops.attention.triton.layout import Head, Inputs, Scalars, Strided, Upstream
from bayes_kernels._ops.attention.triton.slopes import (
    Stats,
    as_column,
    load_stats,
    pulls_of,
    select_upstream,
    weights_of,
)
from bayes_kernels._ops.attention.triton.tiles import (
    INF,
    SLOT,
    TOKEN,
    address,
    any_of,
    bias_at,
    in_head,
    in_pass,
    is_query,
    kept_pairs,
    key_terms,
    load_rows,
    look_up,
    products,
    select_head,
    to_scores,
)

LOG_CAP, CAP = tl.constexpr(RELAXED_LOG_CAP), tl.constexpr(math.exp(RELAXED_LOG_CAP))
SUM_TILE = tl.constexpr(32)


class Parts(NamedTuple):
    """A launch takes these fields one by one, so that the counts can be left unspecialised."""

    ptr: Any  # (parts, size), contiguous
    parts: Any
    size: Any
    programs: Any  # that fill it


@triton.jit
def _gathered_tile(
    x: Head, upstream: Upstream, m: tl.tensor, i: tl.tensor, j: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, Stats]:
    """Unbiased scores, pulls and statistics of any queries against any keys; -1 is no token."""
    up = select_upstream(upstream, x)
    terms, real = key_terms(x, j, C), is_query(x, i, C)
    stats = as_column(load_stats(up, m, i, real, C))
    dots = products(load_rows(x.query, i, real, C), load_rows(x.key, j, terms != -INF, C), C)
    scores = to_scores(x, dots, i[:, None], j[None, :], terms[None, :], False, C)
    grad = load_rows(in_pass(up.grad, m), i, real, C)
    dots = products(grad, load_rows(x.value, j, terms != -INF, C), C)
    return scores, pulls_of(x, dots, kept_pairs(x, i[:, None], j[None, :], C), stats, C), stats


@triton.jit
def bias_part(
    inputs: Inputs, s: Scalars, up: Upstream, out: Parts,
    batch: tl.tensor, program: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """One head and C.step offsets. In the order of slots, each offset is a diagonal of a tile."""
    width = 2 * s.radius + 1
    part, h = program % out.parts, program // out.parts % s.heads
    first = program // out.parts // s.heads * C.step  # in the bias
    rows, cols = tl.arange(0, C.step), tl.arange(0, 2 * C.step)
    offsets = first - s.radius + cols[None, :] - rows[:, None]
    bias = C.unit * bias_at(select_head(inputs, s, h, C), offsets)
    tiles = tl.cdiv(s.n, C.step)
    slopes = tl.full((C.step, 2 * C.step), 0.0, tl.float32)
    for item in tl.range(part, batch * s.passes * tiles, out.parts, num_stages=1):
        m, start = item // tiles % s.passes, item % tiles * C.step
        x = select_head(inputs, s, item // tiles // s.passes * s.heads + h, C)
        i = look_up(x, m, TOKEN, start + rows)
        j = look_up(x, m, TOKEN, start + first - s.radius + cols)
        scores, pulls, stats = _gathered_tile(x, up, m, i, j, C)
        slopes += weights_of(scores + bias, stats, C) * pulls
    diagonals = tl.gather(slopes, rows[:, None] + rows[None, :], 1)
    row = out.ptr + part.to(tl.int64) * out.size + h.to(tl.int64) * width
    tl.store(row + first + rows, tl.sum(diagonals, 0), mask=first + rows < width)


@triton.jit
def _expm1(b: tl.tensor) -> tl.tensor:
    series = b * (1 + b * (1 / 2 + b * (1 / 6 + b * (1 / 24 + b * (1 / 120)))))
    return tl.where(tl.abs(b) < 0.1, series, tl.exp(b) - 1)


@triton.jit
def _ranked(
    x: Head, by_rank: Strided, block: tl.tensor, size: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """The tokens at these places of a block of ranks."""
    rank = block * size + index
    pointers = address(in_head(by_rank, x.b, 0), 0, rank)
    return tl.load(pointers, mask=(index < size) & (rank < x.s.n), other=-1)


@triton.jit
def relaxed_part(
    inputs: Inputs, s: Scalars, up: Upstream, by_rank: Strided, size: tl.tensor, out: Parts,
    batch: tl.tensor, program: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one pass: the slope for putting each `mover` in the slot of each `holder`.

    There the mover would get the holder's band towards all `others` of their block. Even parts
    count that with the mover as the query, and odd parts with it as the key.
    """
    tiles, blocks = tl.cdiv(size, C.step), tl.cdiv(s.n, size)
    part, tile = program % out.parts, program // out.parts
    as_key, m = part % 2 == 1, tile // tiles // tiles
    rows = tile // tiles % tiles * C.step + tl.arange(0, C.step)
    cols = tile % tiles * C.step + tl.arange(0, C.step)
    total = tl.full((C.step, C.step), 0.0, tl.float32)
    for item in range(part // 2, batch * s.heads * blocks, out.parts // 2):
        x, block = select_head(inputs, s, item // blocks, C), item % blocks
        movers = _ranked(x, by_rank, block, size, rows)
        holders = _ranked(x, by_rank, block, size, cols)
        for start in range(0, tl.minimum(size, s.n), C.step):
            others = _ranked(x, by_rank, block, size, start + tl.arange(0, C.step))
            offsets = look_up(x, m, SLOT, others)[:, None] - look_up(x, m, SLOT, holders)[None, :]
            band = _expm1(tl.minimum(bias_at(x, tl.where(as_key, -offsets, offsets)), LOG_CAP))
            band = tl.where((others[:, None] >= 0) & (holders[None, :] >= 0), band, 0.0)
            if any_of(band != 0):
                i, j = tl.where(as_key, others, movers), tl.where(as_key, movers, others)
                scores, pulls, stats = _gathered_tile(x, up, m, i, j, C)
                slopes = tl.minimum(weights_of(scores, stats, C), CAP) * pulls
                slopes = tl.where(as_key, tl.trans(slopes), slopes)
                total = tl.dot(slopes, band, total, input_precision=C.precision)
    index = (m.to(tl.int64) * size + rows[:, None]) * size + cols[None, :]
    inside = (rows[:, None] < size) & (cols[None, :] < size)
    tl.store(out.ptr + part.to(tl.int64) * out.size + index, total, mask=inside)


@triton.jit
def _sum_columns(source: Parts, target: tl.tensor, weight: tl.tensor, tile: tl.tensor) -> None:
    cols = tile.to(tl.int64) * SUM_TILE + tl.arange(0, SUM_TILE)
    total = tl.zeros((SUM_TILE, SUM_TILE), tl.float32)
    for start in range(0, source.parts, SUM_TILE):
        rows = (start + tl.arange(0, SUM_TILE)).to(tl.int64)[:, None]
        inside = (rows < source.parts) & (cols[None, :] < source.size)
        total += tl.load(source.ptr + rows * source.size + cols[None, :], mask=inside, other=0.0)
    tl.store(target + cols, weight * tl.sum(total, 0), mask=cols < source.size)


@triton.jit(do_not_specialize=["bias_parts", "relaxed_parts"])
def sum_parts(
    bias_ptr: tl.tensor, bias_parts: tl.tensor, bias_size: tl.tensor, grad_bias: tl.tensor,
    relaxed_ptr: tl.tensor, relaxed_parts: tl.tensor, relaxed_size: tl.tensor,
    grad_relaxed: tl.tensor, weight: tl.tensor,
) -> None:  # fmt: skip
    bias = Parts(bias_ptr, bias_parts, bias_size, 0)
    relaxed = Parts(relaxed_ptr, relaxed_parts, relaxed_size, 0)
    bias_tiles = tl.cdiv(bias.size, SUM_TILE)
    if tl.program_id(0) < bias_tiles:
        _sum_columns(bias, grad_bias, weight, tl.program_id(0))
    else:
        _sum_columns(relaxed, grad_relaxed, weight, tl.program_id(0) - bias_tiles)
