"""The online softmax of one tile of queries: over the far field, and over one pass's window.

A pass that sweeps its window by itself takes any window and any bias. held.py is the usual way.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.bias import TERM, bias_at, bias_table, bias_tile
from bayes_kernels._ops.attention.triton.layout import Head
from bayes_kernels._ops.attention.triton.tiles import (
    AS_KEY,
    AS_QUERY,
    ORIGIN,
    SLOT,
    add_product,
    awaited,
    dropped,
    entries_of,
    every,
    exp,
    finite,
    inverse,
    is_key,
    key_terms,
    load_rows,
    products,
    tile_terms,
    to_scores,
    words_of,
)
from bayes_kernels._ops.attention.triton.windows import (
    Extent,
    Run,
    Window,
    far_runs,
    near_run,
    neighbours,
    stray_scores,
    stray_terms,
    tokens_at,
)
from bayes_kernels._runtime.triton_parts import INF, any_of

# The kinds of sweep: far tiles that need no mask, the other far tiles, and one pass's window.
BULK, REST, ONE_PASS = map(tl.constexpr, range(3))
# The share of the far field's weight that strays must leave. Rounding errors then double at most.
MIN_REMAINING = tl.constexpr(0.5)


class Softmax(NamedTuple):
    """Sums of exp(score - top) over the keys so far. Before the first, `top` is -inf."""

    top: Any  # (rows,)
    total: Any  # (rows,)
    weighted: Any  # (rows, padded_d), of the values


# These take fields, since Triton 3.6 would hand them `C` as a tuple without its names.
@triton.constexpr_function
def sweep_width(KIND: int, rows: int, cols: int, step: int, masked: bool) -> int:
    """Without a mask, the rest is only the far field's two ends."""
    return cols if KIND == BULK else min(cols, rows) if KIND == REST and masked else step


@triton.constexpr_function
def is_whole(KIND: int, straddles: bool) -> bool:
    return KIND != REST and not (KIND == BULK and straddles)


@triton.constexpr_function
def sweep_stages(KIND: int, key_mask: bool) -> int | None:
    """A loop of a few steps does not repay a pipeline. None takes the kernel's."""
    return None if KIND in (BULK, ONE_PASS) or (KIND == REST and key_mask) else 1


@triton.jit
def _empty(C: tl.constexpr) -> Softmax:
    return Softmax(
        tl.full((C.rows,), -INF, tl.float32),
        tl.full((C.rows,), 0.0, tl.float32),
        tl.full((C.rows, C.padded_d), 0.0, tl.float32),
    )


@triton.jit
def masked_keys(
    x: Head, j: tl.tensor, last: tl.tensor, KIND: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The terms of a tile of keys, and which of them may be read."""
    if KIND == REST:  # It may end far past the table, or past what a causal mask shows.
        terms = tl.where(j < last, key_terms(x, j, C), -INF)
        seen = terms != -INF
    else:
        terms, seen = tile_terms(x, j), is_key(x, j, C)
    return terms, seen


@triton.jit
def _sweep(
    x: Head, sums: Softmax, q: tl.tensor, i: tl.tensor, run: Run, last: tl.tensor, m: tl.tensor,
    KIND: tl.constexpr, C: tl.constexpr,
) -> Softmax:  # fmt: skip
    WIDTH: tl.constexpr = sweep_width(KIND, C.rows, C.cols, C.step, C.key_mask or C.query_mask)
    top, total, weighted = sums
    words = words_of(x, AS_QUERY, i, every(i), C)[:, None]
    if KIND == ONE_PASS:
        table, origins = bias_table(x, TERM, C), entries_of(x, m, ORIGIN, i)[:, None]
    for position in tl.range(run.start, run.end, WIDTH, num_stages=sweep_stages(KIND, C.key_mask)):
        j = tokens_at(run, position, WIDTH, is_whole(KIND, C.straddles))
        if KIND == BULK:
            seen = every(j)
            dots = products(q, load_rows(x.key, j, seen, C), C)
            scores = dots * (x.s.scale * C.unit)
            if C.late_scale:
                new_top = tl.maximum(top, tl.max(dots, 1) * (x.s.scale * C.unit))
            else:
                new_top = tl.maximum(top, tl.max(scores, 1))
            base = new_top
        else:
            terms, seen = masked_keys(x, j, last, KIND, C)
            dots = products(q, load_rows(x.key, j, seen, C), C)
            scores = to_scores(x, dots, i[:, None], j[None, :], terms[None, :], KIND == REST, C)
            if KIND == ONE_PASS:
                scores += bias_tile(x, table, origins, entries_of(x, m, SLOT, j)[None, :], TERM, C)
            new_top = tl.maximum(top, tl.max(scores, 1))
            base = finite(new_top)
        weights, decay = exp(scores - base[:, None], C), exp(top - base, C)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        weights = dropped(x, weights, words, words_of(x, AS_KEY, j, seen, C)[None, :], C)
        weighted = add_product(
            weighted * decay[:, None], weights, load_rows(x.value, j, seen, C), C
        )
        weighted = awaited(weighted, position, C)
    return Softmax(top, total, weighted)


@triton.jit
def far_field(
    x: Head, q: tl.tensor, i: tl.tensor, keys: Extent, w: Window, C: tl.constexpr
) -> Softmax:
    bulk, rest = far_runs(keys, w, C)
    sums = _sweep(x, _empty(C), q, i, rest, keys.last, 0, REST, C)
    if C.planned_mask or not C.key_mask:
        sums = _sweep(x, sums, q, i, bulk, keys.last, 0, BULK, C)
    return sums


@triton.jit
def _add_strays(
    x: Head, far: Softmax, i: tl.tensor, m: tl.tensor, C: tl.constexpr
) -> tuple[Softmax, tl.tensor]:
    """Swaps each stray's unbiased weight for its biased one. Also says if any row cancels."""
    slots, words = entries_of(x, m, SLOT, i), words_of(x, AS_QUERY, i, every(i), C)
    top, total, weighted = far
    for index in tl.range(2 * x.s.radius + 1, num_stages=1):
        j = neighbours(x, m, slots, index - x.s.radius)
        terms = stray_terms(x, i, j, C)
        scores, _q, _k = stray_scores(x, i, j, terms, C)
        biased = scores + bias_at(x, index, TERM, C)
        new_top = tl.maximum(top, biased)
        base = finite(new_top)
        change, decay = exp(biased - base, C) - exp(scores - base, C), exp(top - base, C)
        top, total = new_top, total * decay + change
        change = dropped(x, change, words, words_of(x, AS_KEY, j, j >= 0, C), C)
        v = load_rows(x.value, j, change != 0, C).to(tl.float32)  # once q and k have made room
        weighted = weighted * decay[:, None] + change[:, None] * v
    cancels = total < MIN_REMAINING * far.total * exp(far.top - finite(top), C)
    return Softmax(top, total, weighted), any_of(cancels)


@triton.jit
def one_pass(
    x: Head, far: Softmax, q: tl.tensor, i: tl.tensor, keys: Extent, w: Window, m: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The output; `top` and `norm`, which make a weight exp(score - top) * norm; and `direct`.

    A pass is direct if its strays would cancel. It then sweeps every key.
    """
    sums, direct, low, high = far, tl.cast(0, tl.int1), w.low, w.high
    if C.gather:
        if w.strays:
            sums, direct = _add_strays(x, far, i, m, C)
        if direct:
            sums, low, high = _empty(C), 0, keys.last
    run = near_run(keys, low, high, C)
    top, total, weighted = _sweep(x, sums, q, i, run, keys.last, m, ONE_PASS, C)
    norm = tl.where(i < x.s.n, inverse(total), 0.0)
    return weighted * (norm * x.s.keep_scale)[:, None], top, norm, direct
