"""Matrices that fit in registers: each program takes ITEMS of them from scores to result."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.plans import potentials
from bayes_kernels._ops.sinkhorn.triton.plans.potentials import COLUMNS, ROWS, Lines, Scale
from bayes_kernels._ops.sinkhorn.triton.tiles import LOG2_E, Strided
from bayes_kernels._runtime.triton_parts import INF, any_of


class History(NamedTuple):
    """Where iteration 0's shifts would be. Each iteration has a line of them, then of mantissas."""

    rows: Any
    columns: Any
    length: Any


@triton.jit(do_not_specialize=["items", "count", "n_iters"])
def plans_on_chip(
    scores: Strided, row_sums: tl.tensor, col_sums: tl.tensor, sizes: tl.tensor,
    column_sizes: tl.tensor, key: tl.tensor, result: Strided, error: tl.tensor, counts: tl.tensor,
    upstream: Strided, grad_row_sums: tl.tensor, grad_col_sums: tl.tensor,
    items: tl.tensor, count: tl.tensor, r: tl.tensor, c: tl.tensor, n_iters: tl.tensor,
    noise_scale: tl.tensor, inverse_tau: tl.float64, tau: tl.tensor, tol: tl.tensor,
    history: tl.tensor, LOG: tl.constexpr, ITEMS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the plans, or given `upstream` each sample's gradient.

    For that, `history` is scratch of shape (programs * ITEMS, n_iters + 1, 2, HEIGHT + WIDTH).
    `counts` receives the iterations that each matrix took under `tol`, and else dictates them.
    """
    if tau is not None:
        inverse_tau = tiles.inverse_of(tau)
    rate = tiles.factors(inverse_tau * (2 * LOG2_E))
    index = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[:, None, None]
    item = tiles.locate_rectangle(index, items, count, r, c, sizes, column_sizes)
    row, col = tiles.indices(0, HEIGHT, WIDTH)
    a = potentials.target_sums(row_sums, item, row, ROWS)
    b = potentials.target_sums(col_sums, item, col, COLUMNS)
    x = tiles.add_noise(tiles.read(scores, item, row, col, -INF), item, 0, key, noise_scale)
    below = tiles.below_row_peak(x)
    peaks = potentials.column_peaks(below, a)
    d = tiles.centred(below, peaks)
    offset = None if row_sums is None else potentials.row_offsets(d, b)

    e = potentials.exponents(d, offset, 1, rate)
    start = Lines(tl.full(b.shape, 1.0, tl.float32), potentials.first_potential(peaks, rate))
    f = potentials.inverse(potentials.line_totals(e, start, ROWS))
    g = potentials.inverse(potentials.line_totals(e, Lines(a, f), COLUMNS))
    if upstream is not None:
        own = history + index * (n_iters + 1) * (2 * (HEIGHT + WIDTH))
        kept = History(own + row, own + HEIGHT + col, HEIGHT + WIDTH)
        _keep(kept.columns, kept.length, 0, start.potential)
        _keep(kept.rows, kept.length, 1, f)
        _keep(kept.columns, kept.length, 1, g)

    taken = tl.full((ITEMS, 1, 1), n_iters, tl.int32)
    if counts is not None and tol is None:
        taken = potentials.counted(counts + item.matrix, n_iters)
    e = potentials.exponents(d, offset, 2, rate)
    t = 1
    while t < n_iters if counts is None else any_of(t < taken):
        total = potentials.line_totals(e, Lines(b, g), ROWS)
        if tol is not None:
            errors = potentials.row_errors(Lines(a, f), total, offset, t, rate)
            taken = tl.where(potentials.largest_error(errors) <= tol, tl.minimum(t, taken), taken)
        t += 1
        f = _until(taken, t, potentials.inverse(total), f, counts)
        total = potentials.line_totals(e, Lines(a, f), COLUMNS)
        g = _until(taken, t, potentials.inverse(total), g, counts)
        if upstream is not None:
            _keep(kept.rows, kept.length, t, f)
            _keep(kept.columns, kept.length, t, g)

    rows, columns = Lines(a, f), Lines(b, g)
    if tol is not None:
        tl.store(counts + index, taken, mask=index < items)
    if error is not None:
        total = potentials.line_totals(e, columns, ROWS)
        errors = potentials.row_errors(rows, total, offset, taken, rate)
        tl.store(error + index, potentials.largest_error(errors), mask=index < items)
    e = potentials.exponents(d, offset, taken, rate)
    if upstream is None:
        out = potentials.plan(e, rows, columns, LOG)
        tiles.write(result, item, row, col, out, -INF if LOG else 0.0)
    else:
        tl.debug_barrier()  # a thread reads history that others wrote
        given = tiles.read(upstream, item, row, col, 0.0)
        grad, of_a, of_b = _undo(given, d, offset, rate, rows, columns, kept, t, taken, LOG)
        tiles.write(result, item, row, col, tiles.over_tau(grad, inverse_tau))
        if grad_row_sums is not None:
            tl.store(grad_row_sums + index * r + row, of_a, mask=row < item.r)
            tl.store(grad_col_sums + index * c + col, of_b, mask=col < item.c)


@triton.jit
def _undo(
    upstream: tl.tensor, d: tl.tensor, offset: tl.tensor, rate: tl.tuple, rows: Lines,
    columns: Lines, kept: History, turns: tl.tensor, taken: tl.tensor, LOG: tl.constexpr,
) -> tuple:  # fmt: skip
    """The gradients of scores / tau and of the sums. A matrix joins at its own last iteration."""
    a, b = rows.sums, columns.sums
    e = potentials.exponents(d, offset, taken, rate)
    grad = potentials.direct_gradient(upstream, d, e, rows, columns, LOG)
    row_direct = potentials.direct_adjoints(upstream, d, e, rows, columns, ROWS, LOG)
    column_direct = potentials.direct_adjoints(upstream, d, e, columns, rows, COLUMNS, LOG)
    of_a, of_b, beta = tl.zeros_like(a), tl.zeros_like(b), tl.zeros_like(b)
    for turn in range(turns):
        t = turns - turn
        e = potentials.exponents(d, offset, t, rate)
        now = Lines(a, _kept(kept.rows, kept.length, t))
        after = Lines(b, _kept(kept.columns, kept.length, t))
        before = Lines(tl.where(t == 1, 1.0, b), _kept(kept.columns, kept.length, t - 1))
        beta = tl.where(t == taken, column_direct, beta)
        alpha = potentials.step_adjoints(e, now, after, beta, ROWS)
        alpha += tl.where(t == taken, row_direct, 0.0)
        grad += potentials.iteration_gradient(e, before, now, after, alpha, beta)
        of_a, of_b = of_a + alpha, of_b + beta
        beta = potentials.step_adjoints(e, before, now, alpha, COLUMNS)
    return grad, potentials.gradient_of_sums(a, of_a), potentials.gradient_of_sums(b, of_b)


@triton.jit
def _until(taken: tl.tensor, t: tl.tensor, new: Scale, old: Scale, counts: tl.tensor) -> Scale:
    """A matrix that has stopped keeps its potentials, while others in the tile go on."""
    if counts is not None:
        on = t <= taken
        new = Scale(tl.where(on, new.shift, old.shift), tl.where(on, new.mantissa, old.mantissa))
    return new


@triton.jit
def _keep(lines: tl.tensor, length: tl.tensor, t: tl.tensor, potential: Scale) -> None:
    at = lines + tl.cast(t, tl.int64) * 2 * length
    tl.store(at, potential.shift)
    tl.store(at + length, potential.mantissa)


@triton.jit
def _kept(lines: tl.tensor, length: tl.tensor, t: tl.tensor) -> Scale:
    at = lines + tl.cast(t, tl.int64) * 2 * length
    return Scale(tl.load(at), tl.load(at + length))
