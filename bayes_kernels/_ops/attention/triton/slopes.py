"""From the statistics of a pass back to its weights, and to the loss's slope in each score."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Head, Upstream
from bayes_kernels._ops.attention.triton.tiles import (
    INF,
    address,
    bias_at,
    dropped,
    exp,
    in_head,
    in_pass,
    kept_pairs,
    load_rows,
    row_products,
    within,
)
from bayes_kernels._ops.attention.triton.windows import stray_scores, stray_terms, tile_of


class Stats(NamedTuple):
    """For each query. A weight is exp(score - top) * norm; `top` is +inf where there are none."""

    top: Any
    norm: Any
    delta: Any  # output . its gradient


@triton.jit
def select_upstream(up: Upstream, x: Head) -> Upstream:
    return Upstream(
        in_head(up.stats, x.b, x.h),
        in_head(up.grad, x.b, x.h),
        in_head(up.far_grad, x.b, x.h),
        in_head(up.direct, x.b, x.h),
    )


@triton.jit
def store_stats(
    up: Upstream, m: tl.tensor, i: tl.tensor, real: tl.tensor, stats: Stats, C: tl.constexpr
) -> None:
    """Scores in base 2 are rounded anyway, so there `top` absorbs `norm`: one load less."""
    table, top = in_pass(up.stats, m), stats.top
    if C.unit == 1:
        tl.store(address(table, 1, i), stats.norm, mask=real)
    else:
        top -= tl.log2(stats.norm)
    tl.store(address(table, 0, i), top, mask=real)
    tl.store(address(table, 2, i), stats.delta, mask=real)


@triton.jit
def load_stats(up: Upstream, m: tl.tensor, i: tl.tensor, real: tl.tensor, C: tl.constexpr) -> Stats:
    table, norm = in_pass(up.stats, m), tl.full(i.shape, 1.0, tl.float32)
    if C.unit == 1:
        norm = tl.load(address(table, 1, i), mask=real, other=0.0)
    top = tl.load(address(table, 0, i), mask=real, other=INF)
    return Stats(top, norm, tl.load(address(table, 2, i), mask=real, other=0.0))


@triton.jit
def as_column(stats: Stats) -> Stats:
    return Stats(stats.top[:, None], stats.norm[:, None], stats.delta[:, None])


@triton.jit
def as_row(stats: Stats) -> Stats:
    return Stats(stats.top[None, :], stats.norm[None, :], stats.delta[None, :])


@triton.jit
def weights_of(scores: tl.tensor, stats: Stats, C: tl.constexpr) -> tl.tensor:
    return exp(scores - stats.top, C) * stats.norm


@triton.jit
def pulls_of(x: Head, dots: tl.tensor, kept: tl.tensor, stats: Stats, C: tl.constexpr) -> tl.tensor:
    """From gradient . value, the slope in a score for each unit of its weight."""
    if C.dropout:
        dots = dropped(dots * x.s.keep_scale, kept, C)
    return dots - stats.delta


@triton.jit
def took_direct(up: Upstream, m: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return tl.load(address(in_pass(up.direct, m), 0, tile)) != 0


@triton.jit
def gathered_terms(
    x: Head, up: Upstream, m: tl.tensor, i: tl.tensor, j: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """`stray_terms`, less the queries that took the direct formula."""
    real = within(i, x.s.n)
    direct = took_direct(up, m, tile_of(tl.where(real, i, 0), C))
    return stray_terms(x, tl.where(direct, -1, i), j, C)


@triton.jit
def stray_gradients(
    x: Head, up: Upstream, m: tl.tensor, offset: tl.tensor,
    i: tl.tensor, j: tl.tensor, terms: tl.tensor, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """What the bias of pairs (i, j) adds to the gradients of their query, key and value."""
    stray = terms != -INF
    scores, q, k = stray_scores(x, i, j, terms, C)
    grad, v = load_rows(in_pass(up.grad, m), i, stray, C), load_rows(x.value, j, stray, C)
    stats, kept = load_stats(up, m, i, stray, C), kept_pairs(x, i, j, C)
    biased = scores + C.unit * bias_at(x, offset)
    change = weights_of(biased, stats, C) - weights_of(scores, stats, C)
    slopes = (change * pulls_of(x, row_products(grad, v), kept, stats, C))[:, None]
    return slopes * k, slopes * q, dropped(change, kept, C)[:, None] * grad
