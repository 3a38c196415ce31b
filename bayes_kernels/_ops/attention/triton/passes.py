"""The two kernels that run the passes. A program owns one tile of queries of one head."""

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.layout import Head, Inputs, Scalars, Strided, Upstream
from bayes_kernels._ops.attention.triton.slopes import (
    Stats,
    load_stats,
    select_upstream,
    store_stats,
    took_direct,
    weights_of,
)
from bayes_kernels._ops.attention.triton.softmax import far_field, one_pass
from bayes_kernels._ops.attention.triton.tiles import (
    INF,
    address,
    afresh,
    in_head,
    in_pass,
    is_query,
    load_rows,
    row_products,
    select_head,
    store_rows,
    within,
)
from bayes_kernels._ops.attention.triton.windows import keys_for, tile_count

# Below this the far field's share of a row is nothing, and its reciprocal could overflow.
NEGLIGIBLE = tl.constexpr(1e-30)


@triton.jit
def _own_tile(s: Scalars, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The head and the tile. The last tiles start first: under a causal mask they take longest."""
    tiles = tile_count(s)
    return tl.program_id(0) // tiles, tiles - 1 - tl.program_id(0) % tiles


@triton.jit
def attention_forward(
    inputs: Inputs, s: Scalars, out: Strided, var: Strided, saved_mean: Strided, flags: Strided,
    REDUCE: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    head, tile = _own_tile(s, C)
    x = select_head(inputs, s, head, C)
    start = tile * C.rows - C.shift
    i = start + tl.arange(0, C.rows)
    q = load_rows(x.query, i, is_query(x, i, C), C)
    keys = keys_for(x, start, C.rows, C)
    far = far_field(x, q, i, keys, C)

    mean, squares = tl.zeros_like(far.weighted), tl.zeros_like(far.weighted)
    for m in range(s.passes):
        i = afresh(start, m) + tl.arange(0, C.rows)
        output, _top, _norm, direct = one_pass(x, far, q, i, keys, m, C)
        if C.shared:
            tl.store(address(in_pass(in_head(flags, x.b, x.h), m), 0, tile), direct.to(tl.int32))
        if REDUCE == "none":
            store_rows(in_pass(in_head(out, x.b, x.h), m), i, within(i, s.n), output, C)
        else:  # Welford's update, which gives exactly zero where the passes agree
            deviation = output - mean
            mean += deviation * (1.0 / (m + 1))
            squares += deviation * deviation * (m / (m + 1))
    i = afresh(start, s.passes) + tl.arange(0, C.rows)
    real = within(i, s.n)
    if REDUCE != "none":
        store_rows(in_head(out, x.b, x.h), i, real, mean, C)
    if REDUCE == "mean_var":
        store_rows(in_head(var, x.b, x.h), i, real, squares * (1.0 / s.passes), C)
        store_rows(in_head(saved_mean, x.b, x.h), i, real, mean, C)


@triton.jit
def attention_statistics(
    inputs: Inputs, s: Scalars, grad_out: Strided, grad_var: Strided, saved_mean: Strided,
    upstream: Upstream, REDUCE: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Runs the passes again to fill `upstream`, so that forward need not save k outputs."""
    head, tile = _own_tile(s, C)
    x = select_head(inputs, s, head, C)
    up = select_upstream(upstream, x)
    start = tile * C.rows - C.shift
    i = start + tl.arange(0, C.rows)
    q = load_rows(x.query, i, is_query(x, i, C), C)
    keys = keys_for(x, start, C.rows, C)
    far = far_field(x, q, i, keys, C)

    for m in range(s.passes):
        i = afresh(start, m) + tl.arange(0, C.rows)
        real = is_query(x, i, C)
        output, top, norm, direct = one_pass(x, far, q, i, keys, m, C)
        grad = load_rows(in_pass(in_head(grad_out, x.b, x.h), m), i, real, C)
        if REDUCE == "mean_var":
            deviation = output - load_rows(in_head(saved_mean, x.b, x.h), i, real, C)
            extra = 2 * deviation * load_rows(in_head(grad_var, x.b, x.h), i, real, C)
            grad = (grad.to(tl.float32) + extra).to(grad.dtype)
            store_rows(in_pass(up.grad, m), i, real, grad, C)
        store_stats(up, m, i, real, Stats(top, norm, row_products(grad, output)), C)
        if C.shared:
            tl.store(address(in_pass(up.direct, m), 0, tile), direct.to(tl.int32))
    if C.shared:
        tl.debug_barrier()
        _merge_far_fields(x, up, tile, start + tl.arange(0, C.rows), far.top, REDUCE, C)


@triton.jit
def _merge_far_fields(
    x: Head, up: Upstream, tile: tl.tensor, i: tl.tensor, top: tl.tensor,
    REDUCE: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the passes' far fields as one more pass.

    A far key has the same weight in each, up to a factor for the row. So the sum of the factors
    is the new norm, and the passes' gradients are averaged by them.
    """
    real = is_query(x, i, C)
    norm, delta = tl.zeros_like(top), tl.zeros_like(top)
    grad = tl.full((C.rows, C.padded_d), 0.0, tl.float32)
    for m in range(x.s.passes):
        shares = is_query(x, tl.where(took_direct(up, m, tile), -1, i), C)
        stats = load_stats(up, m, i, shares, C)
        factor = weights_of(top, stats, C)
        norm += factor
        delta += factor * stats.delta
        if REDUCE != "mean":
            grad += factor[:, None] * load_rows(in_pass(up.grad, m), i, real, C)
    counts = norm > NEGLIGIBLE
    average = tl.where(counts, 1.0 / norm, 0.0)
    merged = Stats(tl.where(counts, top, INF), norm, delta * average)
    store_stats(up, x.s.passes, i, real, merged, C)
    if REDUCE != "mean":
        store_rows(up.far_grad, i, real, grad * average[:, None], C)
