"""The online softmax of one tile of queries: over the far field once, then over each pass."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Head
from bayes_kernels._ops.attention.triton.tiles import (
    INF,
    SLOT,
    add_product,
    any_of,
    bias_at,
    bias_tile,
    dropped,
    exp,
    is_query,
    kept_pairs,
    kept_tile,
    key_terms,
    load_rows,
    look_up,
    products,
    to_scores,
)
from bayes_kernels._ops.attention.triton.windows import (
    Span,
    may_have_strays,
    neighbours,
    past_gap,
    stray_scores,
    stray_terms,
    whole,
)

# The share of the far field's weight that strays must leave. Rounding errors then double at most.
MIN_REMAINING = tl.constexpr(0.5)


class Softmax(NamedTuple):
    """Sums of exp(score - top) over the keys so far. Before the first, `top` is -inf."""

    top: Any  # (rows,)
    total: Any  # (rows,)
    weighted: Any  # (rows, padded_d), of the values


@triton.jit
def _empty(C: tl.constexpr) -> Softmax:
    return Softmax(
        tl.full((C.rows,), -INF, tl.float32),
        tl.full((C.rows,), 0.0, tl.float32),
        tl.full((C.rows, C.padded_d), 0.0, tl.float32),
    )


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    return tl.where(top == -INF, 0.0, top)


@triton.jit
def _sweep(
    x: Head, sums: Softmax, q: tl.tensor, i: tl.tensor, keys: Span, m: tl.tensor,
    FAR: tl.constexpr, C: tl.constexpr,
) -> Softmax:  # fmt: skip
    """Adds a span of keys: with pass m's bias, or with none if FAR."""
    WIDTH: tl.constexpr = C.cols if FAR else C.step
    top, total, weighted = sums
    slots = look_up(x, m, SLOT, i)
    for position in range(keys.first, keys.last - keys.gap, WIDTH):
        start = past_gap(keys, position)
        j = start + tl.arange(0, WIDTH)
        terms = key_terms(x, j, C)
        dots = products(q, load_rows(x.key, j, terms != -INF, C), C)
        scores = to_scores(x, dots, i[:, None], j[None, :], terms[None, :], FAR, C)
        if not FAR:
            scores += bias_tile(x, look_up(x, m, SLOT, j)[None, :] - slots[:, None], C)
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = _finite(new_top)
        weights, decay = exp(scores - base[:, None], C), exp(top - base, C)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        weights = dropped(weights, kept_tile(x, i, start, WIDTH, C), C)
        v = load_rows(x.value, j, terms != -INF, C)
        weighted = add_product(weighted * decay[:, None], weights, v, C)
    return Softmax(top, total, weighted)


@triton.jit
def _add_strays(
    x: Head, far: Softmax, i: tl.tensor, m: tl.tensor, C: tl.constexpr
) -> tuple[Softmax, tl.tensor]:
    """Swaps each stray's unbiased weight for its biased one. Also says if any row cancels."""
    slots = look_up(x, m, SLOT, i)
    top, total, weighted = far
    for offset in range(-x.s.radius, x.s.radius + 1):
        j = neighbours(x, m, slots, offset)
        terms = stray_terms(x, i, j, C)
        scores, _q, _k = stray_scores(x, i, j, terms, C)
        biased = scores + C.unit * bias_at(x, offset)
        new_top = tl.maximum(top, biased)
        base = _finite(new_top)
        change, decay = exp(biased - base, C) - exp(scores - base, C), exp(top - base, C)
        top, total = new_top, total * decay + change
        change = dropped(change, kept_pairs(x, i, j, C), C)
        v = load_rows(x.value, j, change != 0, C).to(tl.float32)  # once q and k have made room
        weighted = weighted * decay[:, None] + change[:, None] * v
    cancels = total < MIN_REMAINING * far.total * exp(far.top - _finite(top), C)
    return Softmax(top, total, weighted), any_of(cancels)


@triton.jit
def far_field(x: Head, q: tl.tensor, i: tl.tensor, keys: Span, C: tl.constexpr) -> Softmax:
    sums = _empty(C)
    if C.shared:
        sums = _sweep(x, sums, q, i, keys, 0, True, C)
    return sums


@triton.jit
def own_keys(keys: Span, direct: tl.tensor) -> Span:
    """What a pass sweeps for itself: the window, or every key under the direct formula."""
    first = tl.where(direct, keys.first, keys.gap_start)
    return whole(first, tl.where(direct, keys.last, keys.gap_start + keys.gap))


@triton.jit
def one_pass(
    x: Head, far: Softmax, q: tl.tensor, i: tl.tensor, keys: Span, m: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The output; `top` and `norm`, which make a weight exp(score - top) * norm; and `direct`."""
    sums, direct = far, tl.cast(1, tl.int1)
    if C.shared:
        direct = may_have_strays(x, m, i)
        if C.gather:  # noqa: SIM102
            if direct:
                sums, direct = _add_strays(x, far, i, m, C)
        if direct:
            sums = _empty(C)
    top, total, weighted = _sweep(x, sums, q, i, own_keys(keys, direct), m, False, C)
    empty = total == 0
    if C.query_mask:
        empty |= ~is_query(x, i, C)
        weighted = tl.where(empty[:, None], 0.0, weighted)
    norm = tl.where(empty, 0.0, 1.0 / total)
    return weighted * (norm * x.s.keep_scale)[:, None], tl.where(empty, INF, top), norm, direct
