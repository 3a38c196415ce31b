"""The first step backward: takes each pass through its window again, from the saved far field.

So the forward pass need not save k outputs.
"""

# Triton builds a tuple by adding to it.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.bias import FACTOR, bias_table
from bayes_kernels._ops.attention.triton.held import (
    add_products,
    after_dropout,
    factors_of,
    hold,
    plus,
    row_sums,
    rows_of,
    times,
    zeros_like,
)
from bayes_kernels._ops.attention.triton.layout import Far, Head, Strided, Upstream
from bayes_kernels._ops.attention.triton.outputs import Moments, with_output
from bayes_kernels._ops.attention.triton.slopes import (
    Stats,
    load_stats,
    store_stats,
)
from bayes_kernels._ops.attention.triton.softmax import Softmax, one_pass
from bayes_kernels._ops.attention.triton.tiles import (
    address,
    afresh,
    every,
    exp,
    finite,
    in_head,
    in_pass,
    inverse,
    is_query,
    load_rows,
    products,
    row_products,
    store_rows,
    tokens_from,
)
from bayes_kernels._ops.attention.triton.windows import (
    Extent,
    Window,
)
from bayes_kernels._runtime.triton_parts import INF


@triton.jit
def _stats(top: tl.tensor, norm: tl.tensor, pull: tl.tensor, real: tl.tensor) -> Stats:
    """`pull` is output . its gradient, without dropout's scale."""
    counts = real & (norm != 0)
    norm, delta = tl.where(counts, norm, 0.0), tl.where(counts, norm * pull, 0.0)
    return Stats(tl.where(counts, top, INF), norm, delta)


@triton.jit
def _store_far(x: Head, up: Upstream, i: tl.tensor, sums: Stats, C: tl.constexpr) -> None:
    """A far key has the same score in every pass, so the passes' statistics add up.

    Scores in base 2 are rounded anyway, so there `top` absorbs `norm`: one load less.
    """
    if C.unit != 1:
        top = tl.where(sums.norm == 0, INF, sums.top - tl.log2(sums.norm))
        sums = Stats(top, sums.norm, sums.delta * inverse(sums.norm))
    store_stats(up, x.s.passes, i, sums)


@triton.jit
def store_no_stats(x: Head, up: Upstream, i: tl.tensor) -> None:
    zeros = tl.zeros(i.shape, tl.float32)
    for m in range(x.s.passes + 1):
        store_stats(up, m, i, Stats(zeros + INF, zeros, zeros))


@triton.jit
def through_held_mean(
    x: Head, up: Upstream, saved: Far, q: tl.tensor, grad: tl.tensor, i: tl.tensor, low: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Also gives the window's part of the queries' gradient, while it has the weights.

    Every pass has the same gradient, so one product with the values serves them all.
    """
    real, far = is_query(x, i, C), _load_far(x, saved, i, C)
    held, table = hold(x, far.top, far.total, q, i, low, C), bias_table(x, FACTOR, C)
    far_pull = row_products(grad, far.weighted) * held.far_total
    values, dots = rows_of(x, x.value, held.keys, C), ()
    for part in tl.static_range(len(values)):
        dots += (products(grad, values[part], C),)
    dots, slopes = after_dropout(x, dots, i, held.keys, C), zeros_like(dots)
    norms, deltas = tl.zeros_like(far_pull), tl.zeros_like(far_pull)
    top = tl.where(real & (held.top != -INF), held.top, INF)
    for m in tl.range(x.s.passes, num_stages=1):
        weights = times(held.weights, factors_of(x, table, i, held.keys, m, C))
        norm = inverse(held.far_total + row_sums(weights))
        stats = _stats(top, norm, (far_pull + row_sums(times(weights, dots))) * norm, top != INF)
        store_stats(up, m, afresh(i, m), Stats(top, stats.norm, stats.delta))
        norms, deltas, pulls = norms + stats.norm, deltas + stats.delta, ()
        for part in tl.static_range(len(dots)):
            pulls += (dots[part] * stats.norm[:, None] - stats.delta[:, None],)
        slopes = plus(slopes, times(weights, pulls))
    _store_far(x, up, i, Stats(top, norms, deltas), C)
    dq = tl.full((C.rows, C.padded_d), 0, tl.float32)
    return add_products(dq, slopes, rows_of(x, x.key, held.keys, C), C)


@triton.jit
def _load_far(x: Head, saved: Far, i: tl.tensor, C: tl.constexpr) -> Softmax:
    """With the output in place of the weighted sum."""
    stats = in_head(saved.stats, x.b, x.h)
    output = load_rows(in_head(saved.output, x.b, x.h), i, every(i), C)
    return Softmax(tl.load(address(stats, 0, i)), tl.load(address(stats, 1, i)), output)


@triton.jit
def pass_by_pass(
    x: Head, up: Upstream, saved: Far, q: tl.tensor, tile: tl.tensor, keys: Extent, w: Window,
    grad_out: Strided, grad_var: Strided, REDUCE: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns whether any pass was direct."""
    start = tile * C.rows
    far = _load_far(x, saved, tokens_from(start, C.rows), C)
    far = Softmax(far.top, far.total, far.weighted.to(tl.float32) * far.total[:, None])
    lowest, direct = tl.full((C.rows,), INF, tl.float32), tl.cast(0, tl.int1)
    mean = tl.zeros_like(far.weighted)
    # The variance's gradient first needs the mean of these very outputs, rounding and all.
    for turn in range(-x.s.passes if REDUCE == "mean_var" else 0, x.s.passes):
        m = tl.where(turn < 0, turn + x.s.passes, turn)
        i = tokens_from(afresh(start, m), C.rows)
        output, top, norm, took_all = one_pass(x, far, q, i, keys, w, m, C)
        if REDUCE == "mean_var" and turn < 0:
            mean = with_output(Moments(mean, mean), output, m).mean
        else:
            real = is_query(x, i, C)
            grad = load_rows(in_pass(grad_out, m), i, real, C)
            if REDUCE == "mean_var":
                extra = 2 * (output - mean) * load_rows(grad_var, i, real, C)
                grad = (grad.to(tl.float32) + extra).to(grad.dtype)
                store_rows(in_pass(up.grad, m), i, real, grad, C)
            stats = _stats(top, norm, row_products(grad, output) * inverse(x.s.keep_scale), real)
            store_stats(up, m, i, stats)
            lowest, direct = tl.minimum(lowest, stats.top), direct | took_all
    tl.debug_barrier()
    _merge(x, up, tokens_from(start, C.rows), lowest, w.gentle, direct, REDUCE, C)
    return direct


@triton.jit
def _merge(
    x: Head, up: Upstream, i: tl.tensor, top: tl.tensor, gentle: tl.tensor, direct: tl.tensor,
    REDUCE: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Brings the passes to their lowest top, which no far score exceeds, and adds them up."""
    real = is_query(x, i, C)
    norms, deltas = tl.zeros_like(top), tl.zeros_like(top)
    grad = tl.full((C.rows, C.padded_d), 0, tl.float32)
    for m in tl.range(x.s.passes, num_stages=1):
        own = load_stats(up, m, i, every(i))
        factor = exp(finite(top) - own.top, C)
        stats = Stats(top, own.norm * factor, own.delta * factor)
        norms, deltas = norms + stats.norm, deltas + stats.delta
        if REDUCE != "mean":
            grad += stats.norm[:, None] * load_rows(in_pass(up.grad, m), i, real, C)
        tl.debug_barrier()
        if gentle:
            store_stats(up, m, i, stats)
    _store_far(x, up, i, Stats(tl.where(direct, INF, top), norms, deltas), C)
    if REDUCE != "mean":
        store_rows(up.far_grad, i, real, grad * inverse(norms)[:, None], C)
