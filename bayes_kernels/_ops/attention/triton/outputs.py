"""The forward kernel. A program owns one tile of queries of one head."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.problem import POOLED_TOKENS
from bayes_kernels._ops.attention.triton.bias import FACTOR, bias_table
from bayes_kernels._ops.attention.triton.held import hold, mean_output, pass_output, rows_of
from bayes_kernels._ops.attention.triton.layout import Far, Head, Inputs, Scalars, Strided
from bayes_kernels._ops.attention.triton.softmax import Softmax, far_field, one_pass
from bayes_kernels._ops.attention.triton.tiles import (
    address,
    afresh,
    in_head,
    in_pass,
    inverse,
    is_query,
    load_rows,
    own_tile,
    store_rows,
    tokens_from,
)
from bayes_kernels._ops.attention.triton.windows import has_queries, held_window, keys_for

POOLED = tl.constexpr(POOLED_TOKENS)


class Results(NamedTuple):
    """Those that the reduction does not give are never touched."""

    out: Strided
    var: Strided
    mean_sums: Strided  # see `split_sums`
    var_sums: Strided
    by_token: Strided  # one row: the variance's sum over the head's channels


class Moments(NamedTuple):
    mean: Any
    squares: Any  # the sum of squared deviations


@triton.jit
def attention_forward(
    inputs: Inputs, s: Scalars, results: Results, saved: Far,
    REDUCE: tl.constexpr, SAVES: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    results, saved = Results(*results), Far(*saved)  # see prepare_tables
    x, tile = own_tile(inputs, s)
    start = tile * C.rows
    i = tokens_from(start, C.rows)
    zeros = tl.full((C.rows, C.padded_d), 0, tl.float32)
    moments = Moments(zeros, zeros)
    if has_queries(x, tile, C):
        q = load_rows(x.query, i, is_query(x, i, C), C)
        keys = keys_for(x, tile, C)
        w, is_held = held_window(x, tile, C)
        far = far_field(x, q, i, keys, w, C)
        if SAVES:
            _save(x, saved, i, far, C)
        if is_held:
            if C.held:
                held = hold(x, far.top, far.total, q, i, w.low, C)
                table = bias_table(x, FACTOR, C)
                if REDUCE == "mean":
                    moments = Moments(mean_output(x, held, far.weighted, table, i, C), zeros)
                else:
                    values = rows_of(x, x.value, held.keys, C)
                    for m in tl.range(s.passes, num_stages=1):
                        output = pass_output(x, held, far.weighted, values, table, i, m, C)
                        moments = _with_pass(x, results, moments, output, i, m, REDUCE, C)
        else:
            for m in range(s.passes):
                rows = tokens_from(afresh(start, m), C.rows)
                output = one_pass(x, far, q, rows, keys, w, m, C)[0]
                moments = _with_pass(x, results, moments, output, rows, m, REDUCE, C)
    else:
        if SAVES:
            nothing = tl.full((C.rows,), 0, tl.float32)
            _save(x, saved, i, Softmax(nothing, nothing, zeros), C)
        if REDUCE == "none":
            for m in range(s.passes):
                _with_pass(x, results, moments, zeros, i, m, REDUCE, C)
    if REDUCE != "none":
        _finish(x, results, moments, afresh(start, s.passes), REDUCE, C)


@triton.jit
def _save(x: Head, saved: Far, i: tl.tensor, far: Softmax, C: tl.constexpr) -> None:
    output, stats = in_head(saved.output, x.b, x.h), in_head(saved.stats, x.b, x.h)
    at = address(output, i[:, None], tl.arange(0, C.padded_d)[None, :])
    tl.store(at, (far.weighted * inverse(far.total)[:, None]).to(output.ptr.dtype.element_ty))
    tl.store(address(stats, 0, i), far.top)
    tl.store(address(stats, 1, i), far.total)


@triton.jit
def with_output(moments: Moments, output: tl.tensor, m: tl.tensor) -> Moments:
    """Welford's update, which gives exactly zero where the passes agree."""
    deviation, share = output - moments.mean, 1.0 / (m + 1)
    squares = moments.squares + deviation * (deviation * (1 - share))
    return Moments(moments.mean + deviation * share, squares)


@triton.jit
def _with_pass(
    x: Head, results: Results, moments: Moments, output: tl.tensor, i: tl.tensor, m: tl.tensor,
    REDUCE: tl.constexpr, C: tl.constexpr,
) -> Moments:  # fmt: skip
    if REDUCE == "none":
        out = in_pass(in_head(results.out, x.b, x.h), m)
        store_rows(out, i, i < x.s.n, _of_queries(x, output, i, C), C)
    else:
        moments = with_output(moments, output, m)
    return moments


@triton.jit
def _of_queries(x: Head, tile: tl.tensor, i: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.where(is_query(x, i, C)[:, None], tile, 0.0) if C.query_mask else tile


@triton.jit
def _finish(
    x: Head, results: Results, moments: Moments, start: tl.tensor,
    REDUCE: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    i = tokens_from(start, C.rows)
    mean = _of_queries(x, moments.mean, i, C)
    store_rows(in_head(results.out, x.b, x.h), i, i < x.s.n, mean, C)
    if REDUCE != "mean":
        var = _of_queries(x, moments.squares * (1.0 / x.s.passes), i, C)
        if REDUCE == "mean_var":
            store_rows(in_head(results.var, x.b, x.h), i, i < x.s.n, var, C)
        else:
            _store_sums(x, results.mean_sums, start, mean, C)
            _store_sums(x, results.var_sums, start, var, C)
            at = address(in_head(results.by_token, x.b, x.h), 0, i)
            tl.store(at, tl.sum(var, 1), mask=i < x.s.n)


@triton.jit
def _store_sums(x: Head, sums: Strided, start: tl.tensor, tile: tl.tensor, C: tl.constexpr) -> None:
    runs = start // POOLED + tl.arange(0, C.rows // POOLED)
    found = tl.sum(tl.reshape(tile, (C.rows // POOLED, POOLED, C.padded_d)), 1)
    store_rows(in_head(sums, x.b, x.h), runs, runs * POOLED < x.s.n, found, C)
