"""The gradients of query, key and value. A program owns its rows, so nothing is atomic."""

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Head, Upstream
from bayes_kernels._ops.attention.triton.slopes import (
    as_column,
    as_row,
    gathered_terms,
    load_stats,
    pulls_of,
    stray_gradients,
    took_direct,
    weights_of,
)
from bayes_kernels._ops.attention.triton.softmax import own_keys
from bayes_kernels._ops.attention.triton.tiles import (
    INF,
    SLOT,
    add_product,
    afresh,
    any_of,
    bias_tile,
    dropped,
    in_pass,
    is_query,
    kept_tile,
    key_terms,
    load_rows,
    look_up,
    products,
    to_scores,
)
from bayes_kernels._ops.attention.triton.windows import (
    Span,
    hull,
    keys_for,
    may_have_strays,
    neighbours,
    past_gap,
    stray_terms,
    tile_count,
    tile_of,
    tiles_around,
    whole,
    without,
)


@triton.jit
def query_gradient(x: Head, up: Upstream, start: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For C.cols queries, not yet times the scale."""
    i = start + tl.arange(0, C.cols)
    q = load_rows(x.query, i, is_query(x, i, C), C)
    keys = keys_for(x, start, C.cols, C)
    dq = tl.full((C.cols, C.padded_d), 0.0, tl.float32)
    if C.gather:
        for m in range(x.s.passes):
            if may_have_strays(x, m, i) & ~took_direct(up, m, tile_of(start, C)):
                dq = _stray_keys(x, up, dq, afresh(start, m) + tl.arange(0, C.cols), m, C)
    if C.shared:
        dq = _sweep_keys(x, up, dq, q, i, keys, x.s.passes, True, C)
    for m in range(x.s.passes):
        direct = took_direct(up, m, tile_of(start, C)) if C.shared else True
        rows = afresh(start, m) + tl.arange(0, C.cols)
        dq = _sweep_keys(x, up, dq, q, rows, own_keys(keys, direct), m, False, C)
    return dq


@triton.jit
def _sweep_keys(
    x: Head, up: Upstream, dq: tl.tensor, q: tl.tensor, i: tl.tensor, keys: Span, m: tl.tensor,
    FAR: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    WIDTH: tl.constexpr = C.cols if FAR else C.step
    real = is_query(x, i, C)
    grad = load_rows(up.far_grad if FAR else in_pass(up.grad, m), i, real, C)
    stats = as_column(load_stats(up, m, i, real, C))
    slots = i if FAR else look_up(x, m, SLOT, i)
    for position in range(keys.first, keys.last - keys.gap, WIDTH):
        start = past_gap(keys, position)
        j = start + tl.arange(0, WIDTH)
        terms = key_terms(x, j, C)
        k, v = load_rows(x.key, j, terms != -INF, C), load_rows(x.value, j, terms != -INF, C)
        scores = to_scores(x, products(q, k, C), i[:, None], j[None, :], terms[None, :], FAR, C)
        if not FAR:
            scores += bias_tile(x, look_up(x, m, SLOT, j)[None, :] - slots[:, None], C)
        pulls = pulls_of(x, products(grad, v, C), kept_tile(x, i, start, WIDTH, C), stats, C)
        dq = add_product(dq, weights_of(scores, stats, C) * pulls, k, C)
    return dq


@triton.jit
def _stray_keys(
    x: Head, up: Upstream, dq: tl.tensor, i: tl.tensor, m: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    slots = look_up(x, m, SLOT, i)
    for offset in range(-x.s.radius, x.s.radius + 1):
        j = neighbours(x, m, slots, offset)
        dq += stray_gradients(x, up, m, offset, i, j, stray_terms(x, i, j, C), C)[0]
    return dq


@triton.jit
def key_gradients(
    x: Head, up: Upstream, start: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For C.cols keys and values, not yet times the scale and dropout's scale."""
    j = start + tl.arange(0, C.cols)
    seen = key_terms(x, j, C) != -INF
    dk = tl.full((C.cols, C.padded_d), 0.0, tl.float32)
    dv = tl.full((C.cols, C.padded_d), 0.0, tl.float32)
    if any_of(seen):
        if C.gather:
            for m in range(x.s.passes):
                if may_have_strays(x, m, j):
                    dk, dv = _stray_queries(x, up, dk, dv, afresh(start, m), m, C)
        k, v = load_rows(x.key, j, seen, C), load_rows(x.value, j, seen, C)
        first = (start if C.causal else 0) - C.shift
        if C.shared:
            dk, dv = _sweep_by_tile(x, up, dk, dv, k, v, start, first, C)
        else:
            for m in range(x.s.passes):
                dk, dv = _sweep_queries(
                    x, up, dk, dv, k, v, start, whole(first, x.s.n), m, False, C
                )
    return dk, dv


@triton.jit
def _sweep_by_tile(
    x: Head, up: Upstream, dk: tl.tensor, dv: tl.tensor, k: tl.tensor, v: tl.tensor,
    start: tl.tensor, first: tl.tensor, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Treats each tile of queries from `first` on as its softmax treated these keys."""
    low, high = tiles_around(x, start, C)
    last = tl.cdiv(x.s.n + C.shift, C.cols) * C.cols - C.shift
    far = without(first, last, low * C.rows - C.shift, high * C.rows - C.shift)
    dk, dv = _sweep_queries(x, up, dk, dv, k, v, start, far, x.s.passes, True, C)
    for m in range(x.s.passes):
        first_direct, last_direct = hull(in_pass(up.direct, m), tile_count(x.s), 0)
        for tile in range(tl.minimum(low, first_direct), tl.maximum(high, last_direct)):
            if ((tile >= low) & (tile < high)) | took_direct(up, m, tile):
                begin = tile * C.rows - C.shift
                own = whole(tl.maximum(begin, first), tl.minimum(begin + C.rows, x.s.n))
                dk, dv = _sweep_queries(x, up, dk, dv, k, v, afresh(start, m), own, m, False, C)
    return dk, dv


@triton.jit
def _sweep_queries(
    x: Head, up: Upstream, dk: tl.tensor, dv: tl.tensor, k: tl.tensor, v: tl.tensor,
    start: tl.tensor, queries: Span, m: tl.tensor, FAR: tl.constexpr, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Its tiles are (keys, queries), so that no weights need transposing."""
    j = start + tl.arange(0, C.cols)
    terms = key_terms(x, j, C)
    grads = up.far_grad if FAR else in_pass(up.grad, m)
    slots = j if FAR else look_up(x, m, SLOT, j)
    for position in range(queries.first, queries.last - queries.gap, C.step):
        i = past_gap(queries, position) + tl.arange(0, C.step)
        real = is_query(x, i, C)
        q, grad = load_rows(x.query, i, real, C), load_rows(grads, i, real, C)
        stats = as_row(load_stats(up, m, i, real, C))
        scores = to_scores(x, products(k, q, C), i[None, :], j[:, None], terms[:, None], FAR, C)
        if not FAR:
            scores += bias_tile(x, slots[:, None] - look_up(x, m, SLOT, i)[None, :], C)
        weights = weights_of(scores, stats, C)
        kept = tl.trans(kept_tile(x, i, start, C.cols, C))
        dv = add_product(dv, dropped(weights, kept, C), grad, C)
        dk = add_product(dk, weights * pulls_of(x, products(v, grad, C), kept, stats, C), q, C)
    return dk, dv


@triton.jit
def _stray_queries(
    x: Head, up: Upstream, dk: tl.tensor, dv: tl.tensor, start: tl.tensor, m: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    j = start + tl.arange(0, C.cols)
    slots = look_up(x, m, SLOT, j)
    for offset in range(-x.s.radius, x.s.radius + 1):
        i = neighbours(x, m, slots, -offset)
        terms = gathered_terms(x, up, m, i, j, C)
        _dq, more_dk, more_dv = stray_gradients(x, up, m, offset, i, j, terms, C)
        dk, dv = dk + more_dk, dv + more_dv
    return dk, dv
