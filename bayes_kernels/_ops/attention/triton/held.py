"""A window that stays in registers: one product with the keys and one exponential serve all.

A pass multiplies the unbiased weights by exp(bias). Nothing is subtracted, so nothing cancels.
Triton's tiles have powers of two as sides, so a window is a tuple of tiles, of `step` keys each.
"""

# Triton builds a tuple by adding to it.
# mypy: disable-error-code="assignment, misc"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.attention.triton.bias import FACTOR, bias_tile
from bayes_kernels._ops.attention.triton.layout import Head, Strided
from bayes_kernels._ops.attention.triton.tiles import (
    AS_KEY,
    AS_QUERY,
    ORIGIN,
    SLOT,
    add_product,
    dropped,
    entries_of,
    every,
    exp,
    finite,
    inverse,
    is_key,
    load_rows,
    products,
    tile_terms,
    to_scores,
    tokens_from,
    words_of,
)


class Held(NamedTuple):
    keys: Any
    weights: Any  # exp(unbiased score - top)
    top: Any  # of the unbiased scores, the far field's included
    decay: Any  # from the far field's own top to that
    far_total: Any  # times `decay`


@triton.jit
def hold(
    x: Head, far_top: tl.tensor, far_total: tl.tensor, q: tl.tensor, i: tl.tensor, low: tl.tensor,
    C: tl.constexpr,
) -> Held:  # fmt: skip
    keys, scores, weights = (), (), ()
    for part in tl.static_range(C.held // C.step):
        j = tokens_from(low, C.step) + part * C.step
        dots = products(q, load_rows(x.key, j, is_key(x, j, C), C), C)
        keys += (j,)
        scores += (to_scores(x, dots, i[:, None], j[None, :], tile_terms(x, j)[None, :], False, C),)
    highest = scores[0]
    for part in tl.static_range(1, len(keys)):
        highest = tl.maximum(highest, scores[part])
    top = tl.maximum(far_top, tl.max(highest, 1))
    for part in tl.static_range(len(keys)):
        weights += (exp(scores[part] - finite(top)[:, None], C),)
    decay = exp(far_top - finite(top), C)
    return Held(keys, weights, top, decay, far_total * decay)


@triton.jit
def factors_of(
    x: Head, table: tl.tensor, i: tl.tensor, keys: tl.tuple, m: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    origins, factors = entries_of(x, m, ORIGIN, i)[:, None], ()
    for part in tl.static_range(len(keys)):
        slots = entries_of(x, m, SLOT, keys[part])[None, :]
        factors += (bias_tile(x, table, origins, slots, FACTOR, C),)
    return factors


@triton.jit
def times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    found = ()
    for part in tl.static_range(len(a)):
        found += (a[part] * b[part],)
    return found


@triton.jit
def scaled(tiles: tl.tuple, by_row: tl.tensor) -> tl.tuple:
    found = ()
    for part in tl.static_range(len(tiles)):
        found += (tiles[part] * by_row[:, None],)
    return found


@triton.jit
def plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    found = ()
    for part in tl.static_range(len(a)):
        found += (a[part] + b[part],)
    return found


@triton.jit
def zeros_like(tiles: tl.tuple) -> tl.tuple:
    found = ()
    for part in tl.static_range(len(tiles)):
        found += (tl.zeros_like(tiles[part]),)
    return found


@triton.jit
def row_sums(tiles: tl.tuple) -> tl.tensor:
    total = tiles[0]
    for part in tl.static_range(1, len(tiles)):
        total += tiles[part]
    return tl.sum(total, 1)


@triton.jit
def rows_of(x: Head, source: Strided, keys: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The window's keys or values."""
    found = ()
    for part in tl.static_range(len(keys)):
        found += (load_rows(source, keys[part], is_key(x, keys[part], C), C),)
    return found


@triton.jit
def after_dropout(
    x: Head, tiles: tl.tuple, i: tl.tensor, keys: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    words, found = words_of(x, AS_QUERY, i, every(i), C)[:, None], ()
    for part in tl.static_range(len(keys)):
        others = words_of(x, AS_KEY, keys[part], every(keys[part]), C)[None, :]
        found += (dropped(x, tiles[part], words, others, C),)
    return found


@triton.jit
def add_products(total: tl.tensor, weights: tl.tuple, rows: tl.tuple, C: tl.constexpr) -> tl.tensor:
    for part in tl.static_range(len(rows)):
        total = add_product(total, weights[part], rows[part], C)
    return total


@triton.jit
def mean_output(
    x: Head, held: Held, far: tl.tensor, table: tl.tensor, i: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Mixes the passes' factors, each over its own sum. The values then need one product."""
    mix, share, gain = zeros_like(held.weights), tl.zeros_like(held.top), 1.0 / x.s.passes
    for m in tl.range(x.s.passes, num_stages=1):
        factors = factors_of(x, table, i, held.keys, m, C)
        norm = gain * inverse(held.far_total + row_sums(times(held.weights, factors)))
        mix, share = plus(mix, scaled(factors, norm)), share + norm
    weights = after_dropout(x, times(held.weights, mix), i, held.keys, C)
    total = far * (held.decay * share)[:, None]
    total = add_products(total, weights, rows_of(x, x.value, held.keys, C), C)
    return total * x.s.keep_scale if C.dropout else total


@triton.jit
def pass_output(
    x: Head, held: Held, far: tl.tensor, values: tl.tuple, table: tl.tensor, i: tl.tensor,
    m: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weights = times(held.weights, factors_of(x, table, i, held.keys, m, C))
    norm = tl.where(i < x.s.n, inverse(held.far_total + row_sums(weights)), 0.0)
    weights = after_dropout(x, weights, i, held.keys, C)
    if values[0].dtype == tl.float16:  # whose range holds only normalised weights
        total = far * (held.decay * norm)[:, None]
        output = add_products(total, scaled(weights, norm), values, C) * x.s.keep_scale
    else:
        total = add_products(far * held.decay[:, None], weights, values, C)
        output = total * (norm * x.s.keep_scale)[:, None]
    return output
