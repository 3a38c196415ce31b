"""From the statistics of a pass back to its weights, and to the loss's slope in each score."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.bias import TERM, bias_at
from bayes_kernels._ops.attention.triton.layout import Head, Upstream
from bayes_kernels._ops.attention.triton.tiles import (
    AS_KEY,
    AS_QUERY,
    address,
    dropped,
    exp,
    in_head,
    in_pass,
    load_rows,
    row_products,
    within,
    words_of,
)
from bayes_kernels._ops.attention.triton.windows import stray_scores, stray_terms
from bayes_kernels._runtime.triton_parts import INF

TOP, NORM, DELTA = map(tl.constexpr, range(3))


class Stats(NamedTuple):
    """For each query. With e = exp(score - top), a weight is e * norm, and the slope in its score
    is e * (norm * gradient . value - delta).

    `top` is +inf where there are no weights. Under a gentle bias, all the passes have the same.
    Dropout's scale is left out of `delta` and of the slopes, and applied to their sums.
    """

    top: Any
    norm: Any
    delta: Any  # norm * (output . its gradient)


@triton.jit
def select_upstream(up: Upstream, x: Head) -> Upstream:
    return Upstream(
        in_head(up.stats, x.b, x.h),
        in_head(up.grad, x.b, x.h),
        in_head(up.far_grad, x.b, x.h),
        in_head(up.direct, x.b, x.h),
    )


@triton.jit
def store_stats(up: Upstream, m: tl.tensor, i: tl.tensor, stats: Stats) -> None:
    table = in_pass(up.stats, m)
    tl.store(address(table, TOP, i), stats.top)
    tl.store(address(table, NORM, i), stats.norm)
    tl.store(address(table, DELTA, i), stats.delta)


@triton.jit
def load_stats(up: Upstream, m: tl.tensor, i: tl.tensor, real: tl.tensor) -> Stats:
    table = in_pass(up.stats, m)
    return Stats(
        tl.load(address(table, TOP, i), mask=real, other=INF),
        tl.load(address(table, NORM, i), mask=real, other=0.0),
        tl.load(address(table, DELTA, i), mask=real, other=0.0),
    )


@triton.jit
def along(vector: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A vector that runs along this axis of a tile."""
    return vector[:, None] if AXIS == 0 else vector[None, :]


@triton.jit
def stats_along(stats: Stats, AXIS: tl.constexpr) -> Stats:
    return Stats(along(stats.top, AXIS), along(stats.norm, AXIS), along(stats.delta, AXIS))


@triton.jit
def took_direct(up: Upstream, tile: tl.tensor) -> tl.tensor:
    return tl.load(address(up.direct, 0, tile)) != 0


@triton.jit
def gathered_terms(x: Head, up: Upstream, i: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`stray_terms`, less the queries that sweep every key."""
    direct = took_direct(up, tl.where(within(i, x.s.n), i, 0) // C.rows)
    return stray_terms(x, tl.where(direct, -1, i), j, C)


@triton.jit
def stray_gradients(
    x: Head, up: Upstream, m: tl.tensor, index: tl.tensor,
    i: tl.tensor, j: tl.tensor, terms: tl.tensor, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """What the bias of pairs (i, j) adds to the gradients of their query, key and value."""
    stray = terms != -INF
    scores, q, k = stray_scores(x, i, j, terms, C)
    grad, v = load_rows(in_pass(up.grad, m), i, stray, C), load_rows(x.value, j, stray, C)
    stats = load_stats(up, m, i, stray)
    change = exp(scores + bias_at(x, index, TERM, C) - stats.top, C) - exp(scores - stats.top, C)
    words, others = words_of(x, AS_QUERY, i, stray, C), words_of(x, AS_KEY, j, stray, C)
    kept = dropped(x, change * stats.norm, words, others, C)
    slopes = (kept * row_products(grad, v) - change * stats.delta)[:, None]
    return slopes * k, slopes * q, kept[:, None] * grad
