"""The gradients of query, key and value. A program owns its rows, so nothing is atomic.

Both kernels sweep tiles of (own tokens, others), so that no weights need transposing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.bias import FACTOR, TERM, bias_table, bias_tile
from bayes_kernels._ops.attention.triton.layout import Far, Head, Inputs, Scalars, Strided, Upstream
from bayes_kernels._ops.attention.triton.slopes import (
    along,
    gathered_terms,
    load_stats,
    select_upstream,
    stats_along,
    stray_gradients,
    took_direct,
)
from bayes_kernels._ops.attention.triton.softmax import (
    BULK,
    ONE_PASS,
    REST,
    is_whole,
    masked_keys,
    sweep_stages,
    sweep_width,
)
from bayes_kernels._ops.attention.triton.statistics import (
    pass_by_pass,
    store_no_stats,
    through_held_mean,
)
from bayes_kernels._ops.attention.triton.tiles import (
    AS_KEY,
    AS_QUERY,
    ORIGIN,
    SLOT,
    add_product,
    address,
    afresh,
    awaited,
    dropped,
    entries_of,
    every,
    exp,
    in_head,
    in_pass,
    is_key,
    is_query,
    load_rows,
    own_tile,
    products,
    store_rows,
    tile_count,
    tile_terms,
    to_scores,
    tokens_from,
    words_of,
)
from bayes_kernels._ops.attention.triton.windows import (
    Extent,
    Run,
    Window,
    far_runs,
    has_keys,
    has_queries,
    held_window,
    hull,
    keys_for,
    near_run,
    neighbours,
    queries_for,
    stray_terms,
    tokens_at,
    window_of,
)

# One more kind of sweep: a window for all passes at once, when they share a gradient.
MIXED = tl.constexpr(3)


class Weighing(NamedTuple):
    """A tile's weights are e * mix, and its slopes e * (mix * gradient . value - less)."""

    e: Any
    mix: Any
    less: Any


@triton.jit
def _weighing(
    x: Head, up: Upstream, scores: tl.tensor, i: tl.tensor, j: tl.tensor, real: tl.tensor,
    m: tl.tensor, table: tl.tensor, AXIS: tl.constexpr, KIND: tl.constexpr, C: tl.constexpr,
) -> Weighing:  # fmt: skip
    """The queries run along AXIS of the scores."""
    stats = stats_along(load_stats(up, m, i, real), AXIS)
    if KIND == MIXED:
        mix = 0 * exp(scores - stats.top, C)  # A constant would not have the product's layout.
        less = mix
        for each in tl.range(x.s.passes, num_stages=1):
            of_queries, of_keys = entries_of(x, each, ORIGIN, i), entries_of(x, each, SLOT, j)
            factors = bias_tile(
                x, table, along(of_queries, AXIS), along(of_keys, 1 - AXIS), FACTOR, C
            )
            own = stats_along(load_stats(up, each, i, real), AXIS)
            mix, less = mix + factors * own.norm, less + factors * own.delta
    elif KIND == ONE_PASS:
        of_queries, of_keys = entries_of(x, m, ORIGIN, i), entries_of(x, m, SLOT, j)
        scores += bias_tile(x, table, along(of_queries, AXIS), along(of_keys, 1 - AXIS), TERM, C)
        mix, less = stats.norm, stats.delta
    else:
        mix, less = stats.norm if C.unit == 1 else 1.0, stats.delta
    return Weighing(exp(scores - stats.top, C), mix, less)


@triton.jit
def query_gradients(
    inputs: Inputs, s: Scalars, saved: Far, grad_out: Strided, grad_var: Strided,
    upstream: Upstream, weight: tl.tensor, grad_query: Strided,
    REDUCE: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Also fills `upstream`. `weight` is that of a pass in the output, times dropout's scale."""
    saved = Far(*saved)  # see prepare_tables
    x, tile = own_tile(inputs, s)
    up, start = select_upstream(upstream, x), tile * C.rows
    grad_out, grad_var = in_head(grad_out, x.b, x.h), in_head(grad_var, x.b, x.h)
    i = tokens_from(start, C.rows)
    dq, direct = tl.full((C.rows, C.padded_d), 0, tl.float32), tl.cast(0, tl.int1)
    if has_queries(x, tile, C):
        real, keys = is_query(x, i, C), keys_for(x, tile, C)
        w, is_held = held_window(x, tile, C)
        q = load_rows(x.query, i, real, C)
        if REDUCE == "mean":
            grad = load_rows(grad_out, i, real, C)
        if is_held & (REDUCE == "mean"):
            if C.held and REDUCE == "mean":
                dq = through_held_mean(x, up, saved, q, grad, i, w.low, C)
        else:
            direct = pass_by_pass(x, up, saved, q, tile, keys, w, grad_out, grad_var, REDUCE, C)
            tl.debug_barrier()
            dq = _near_keys(x, up, q, start, keys, w, direct, REDUCE == "mean", C)
        tl.debug_barrier()
        if C.reloads or REDUCE != "mean":
            i = tokens_from(afresh(start, s.passes), C.rows)
            real = is_query(x, i, C)
            q, grad = load_rows(x.query, i, real, C), load_rows(up.far_grad, i, real, C)
        bulk, rest = far_runs(keys, w, C)  # in which a direct tile has no weights
        dq = _sweep_keys(x, up, dq, q, grad, i, rest, keys, s.passes, REST, C)
        if C.planned_mask or not C.key_mask:
            dq = _sweep_keys(x, up, dq, q, grad, i, bulk, keys, s.passes, BULK, C)
    else:
        store_no_stats(x, up, i)
    if C.gather:
        tl.store(address(up.direct, 0, tile), direct.to(tl.int32))
    i = tokens_from(afresh(start, s.passes), C.rows)
    store_rows(in_head(grad_query, x.b, x.h), i, i < s.n, dq * (weight * s.scale), C)


@triton.jit
def _near_keys(
    x: Head, up: Upstream, q: tl.tensor, start: tl.tensor, keys: Extent, w: Window,
    direct: tl.tensor, MEAN: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of a window that is not held. That of a direct tile is every key."""
    dq = tl.full((C.rows, C.padded_d), 0, tl.float32)
    if C.gather:  # noqa: SIM102
        if w.strays & ~direct:
            for m in range(x.s.passes):
                dq = _stray_keys(x, up, dq, tokens_from(afresh(start, m), C.rows), m, C)
    near = near_run(keys, tl.where(direct, 0, w.low), tl.where(direct, keys.last, w.high), C)
    mixed = w.gentle & MEAN
    for m in range(tl.where(mixed, 1, x.s.passes)):
        i = tokens_from(afresh(start, m), C.rows)
        grad = load_rows(in_pass(up.grad, m), i, is_query(x, i, C), C)
        if mixed:
            if MEAN:
                dq = _sweep_keys(x, up, dq, q, grad, i, near, keys, m, MIXED, C)
        else:
            dq = _sweep_keys(x, up, dq, q, grad, i, near, keys, m, ONE_PASS, C)
    return dq


@triton.jit
def _sweep_keys(
    x: Head, up: Upstream, dq: tl.tensor, q: tl.tensor, grad: tl.tensor, i: tl.tensor, run: Run,
    keys: Extent, m: tl.tensor, KIND: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    WIDTH: tl.constexpr = sweep_width(KIND, C.rows, C.cols, C.step, C.key_mask or C.query_mask)
    words = words_of(x, AS_QUERY, i, every(i), C)[:, None]
    table = bias_table(x, FACTOR if KIND == MIXED else TERM, C)
    for position in tl.range(run.start, run.end, WIDTH, num_stages=sweep_stages(KIND, C.key_mask)):
        j = tokens_at(run, position, WIDTH, is_whole(KIND, C.straddles))
        if KIND == BULK:
            seen, terms = every(j), None
        else:
            terms, seen = masked_keys(x, j, keys.last, KIND, C)
            terms = terms[None, :]
        k, v = load_rows(x.key, j, seen, C), load_rows(x.value, j, seen, C)
        scores = to_scores(x, products(q, k, C), i[:, None], j[None, :], terms, KIND <= REST, C)
        t = _weighing(x, up, scores, i, j, every(i), m, table, 0, KIND, C)
        others = words_of(x, AS_KEY, j, seen, C)[None, :]
        dots = dropped(x, products(grad, v, C), words, others, C)
        dq = awaited(add_product(dq, t.e * (t.mix * dots - t.less), k, C), position, C)
    return dq


@triton.jit
def _stray_keys(
    x: Head, up: Upstream, dq: tl.tensor, i: tl.tensor, m: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    slots = entries_of(x, m, SLOT, i)
    for index in tl.range(2 * x.s.radius + 1, num_stages=1):
        j = neighbours(x, m, slots, index - x.s.radius)
        dq += stray_gradients(x, up, m, index, i, j, stray_terms(x, i, j, C), C)[0]
    return dq


class Keys(NamedTuple):
    """The tile that a program owns."""

    start: Any
    k: Any
    v: Any


@triton.jit
def key_gradients(
    inputs: Inputs, s: Scalars, upstream: Upstream, weight: tl.tensor,
    grad_key: Strided, grad_value: Strided, MEAN: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    x, tile = own_tile(inputs, s)
    up, start = select_upstream(upstream, x), tile * C.rows
    j = tokens_from(start, C.rows)
    dk = tl.full((C.rows, C.padded_d), 0, tl.float32)
    dv = tl.full((C.rows, C.padded_d), 0, tl.float32)
    if has_keys(x, tile, C):
        queries, w = queries_for(x, tile, C), window_of(x, tile, C)
        first, last = tile, tile + 1
        if C.gather:  # noqa: SIM102
            if w.strays:
                for m in range(s.passes):
                    dk, dv = _stray_queries(x, up, dk, dv, afresh(start, m), m, C)
                first_direct, last_direct = hull(up.direct, tile_count(s), 0)
                first, last = tl.minimum(first, first_direct), tl.maximum(last, last_direct)
        seen = is_key(x, j, C)
        own = Keys(start, load_rows(x.key, j, seen, C), load_rows(x.value, j, seen, C))
        if C.gather:  # A direct tile of queries is in no far field: its window is every key.
            for other in range(first, last):
                if (other == tile) | took_direct(up, other):
                    shift = (other - tile) * C.rows
                    near = near_run(queries, w.low + shift, w.high + shift, C)
                    dk, dv = _near_queries(x, up, dk, dv, own, near, queries, w.gentle, MEAN, C)
        else:
            near = near_run(queries, w.low, w.high, C)
            dk, dv = _near_queries(x, up, dk, dv, own, near, queries, w.gentle, MEAN, C)
        bulk, rest = far_runs(queries, w, C)
        dk, dv = _sweep_queries(x, up, dk, dv, own, rest, queries, s.passes, REST, C)
        if not C.pair_mask:
            dk, dv = _sweep_queries(x, up, dk, dv, own, bulk, queries, s.passes, BULK, C)
    j = tokens_from(afresh(start, s.passes), C.rows)
    if C.key_mask:
        counts = is_key(x, j, C)[:, None]
        dk, dv = tl.where(counts, dk, 0.0), tl.where(counts, dv, 0.0)
    store_rows(in_head(grad_key, x.b, x.h), j, j < s.n, dk * (weight * s.scale), C)
    store_rows(in_head(grad_value, x.b, x.h), j, j < s.n, dv * weight, C)


@triton.jit
def _near_queries(
    x: Head, up: Upstream, dk: tl.tensor, dv: tl.tensor, own: Keys, run: Run, queries: Extent,
    gentle: tl.tensor, MEAN: tl.constexpr, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if gentle & MEAN:
        if MEAN:
            dk, dv = _sweep_queries(x, up, dk, dv, own, run, queries, 0, MIXED, C)
    else:
        for m in range(x.s.passes):
            again = Keys(afresh(own.start, m), own.k, own.v)
            dk, dv = _sweep_queries(x, up, dk, dv, again, run, queries, m, ONE_PASS, C)
    return dk, dv


@triton.jit
def _sweep_queries(
    x: Head, up: Upstream, dk: tl.tensor, dv: tl.tensor, own: Keys, run: Run, queries: Extent,
    m: tl.tensor, KIND: tl.constexpr, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    WIDTH: tl.constexpr = sweep_width(KIND, C.rows, C.cols, C.step, C.key_mask or C.query_mask)
    j = tokens_from(own.start, C.rows)
    # A key that is merely hidden spoils only its own row, which is zeroed at the end.
    terms = tile_terms(x, j)[:, None] if C.pair_mask or (C.key_mask and C.unit == 1) else None
    words = words_of(x, AS_KEY, j, every(j), C)[:, None]
    table = bias_table(x, FACTOR if KIND == MIXED else TERM, C)
    grads = in_pass(up.grad, m) if KIND == ONE_PASS else up.far_grad
    for position in tl.range(run.start, run.end, WIDTH, num_stages=sweep_stages(KIND, C.key_mask)):
        i = tokens_at(run, position, WIDTH, is_whole(KIND, C.straddles))
        real = every(i) if KIND == BULK else is_query(x, i, C)
        q, grad = load_rows(x.query, i, real, C), load_rows(grads, i, real, C)
        scores = to_scores(x, products(own.k, q, C), i[None, :], j[:, None], terms, KIND <= REST, C)
        stored = i < queries.last if KIND == REST else every(i)
        t = _weighing(x, up, scores, i, j, stored, m, table, 1, KIND, C)
        others = words_of(x, AS_QUERY, i, stored, C)[None, :]
        weights = dropped(x, t.e * t.mix, words, others, C)
        dv = add_product(dv, weights, grad, C)
        dots = products(own.v, grad, C)
        slopes = weights * dots - t.e * t.less if C.dropout else t.e * (t.mix * dots - t.less)
        dk = awaited(add_product(dk, slopes, q, C), position, C)
    return dk, dv


@triton.jit
def _stray_queries(
    x: Head, up: Upstream, dk: tl.tensor, dv: tl.tensor, start: tl.tensor, m: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    j = tokens_from(start, C.rows)
    slots = entries_of(x, m, SLOT, j)
    for index in tl.range(2 * x.s.radius + 1, num_stages=1):
        i = neighbours(x, m, slots, x.s.radius - index)
        terms = gathered_terms(x, up, i, j, C)
        _dq, more_dk, more_dv = stray_gradients(x, up, m, index, i, j, terms, C)
        dk, dv = dk + more_dk, dv + more_dv
    return dk, dv
