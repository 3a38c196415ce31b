"""Matrices that fit in registers: each program takes ITEMS of them from scores to result."""

import triton
import triton.language as tl

from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.tiles import V_BEFORE, VECTORS, A, B, Strided, U, V


@triton.jit(do_not_specialize=["items", "count", "n_iters"])
def sinkhorn_on_chip(
    scores: Strided, sizes: tl.tensor, key: tl.tensor, result: Strided, upstream: Strided,
    items: tl.tensor, count: tl.tensor, n: tl.tensor, n_iters: tl.tensor,
    noise_scale: tl.tensor, inverse_tau: tl.float64, tau: tl.tensor,
    history: tl.tensor, ITEMS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the matrices, or given `upstream` each sample's gradient.

    For that, `history` is scratch of shape (programs * ITEMS, n_iters, VECTORS, COLS).
    """
    if tau is not None:
        inverse_tau = tiles.inverse_of(tau)
    index = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)[:, None, None]
    item = tiles.locate(index, items, count, n, sizes)
    row, col = tiles.indices(0, COLS, COLS)
    x = tiles.add_noise(tiles.read(scores, item, row, col, -tiles.INF), item, 0, key, noise_scale)
    below = tiles.below_row_peak(x)
    c = tiles.highest(below, 1)
    e = tiles.exponents(below, c, inverse_tau)

    a = tl.zeros((ITEMS, COLS, 1), tl.float32)
    b = tl.zeros((ITEMS, 1, COLS), tl.float32)
    v_before = tiles.first_scaling(c, inverse_tau)
    if upstream is not None:
        history += index * n_iters * (VECTORS * COLS)
    for _ in range(n_iters - 1):
        k = tiles.gibbs(e, a, b)
        u = tiles.row_scaling(k, v_before)
        v = tiles.reciprocal(tl.sum(k * u, 1, keep_dims=True))
        if upstream is not None:
            tl.store(history + A * COLS + row, a)
            tl.store(history + U * COLS + row, u)
            tl.store(history + B * COLS + col, b)
            tl.store(history + V_BEFORE * COLS + col, v_before)
            tl.store(history + V * COLS + col, v)
            history += VECTORS * COLS
        a = tiles.absorb(a, u)[0]
        b, v_before = tiles.absorb(b, v)

    k = tiles.gibbs(e, a, b)
    ku = k * tiles.row_scaling(k, v_before)
    v = tiles.reciprocal(tl.sum(ku, 1, keep_dims=True))
    if upstream is None:
        tiles.write(result, item, row, col, ku * v)
    else:
        grad = ku * v * tiles.read(upstream, item, row, col, 0.0)
        grad = tiles.undo_iteration(grad, tl.sum(grad, 1, keep_dims=True), ku, v_before, v)
        tl.debug_barrier()  # a thread reads history that others wrote
        for _ in range(n_iters - 1):
            history -= VECTORS * COLS
            grad = _undo(grad, e, history, row, col, COLS)
        tiles.write(result, item, row, col, tiles.over_tau(grad, inverse_tau))


@triton.jit
def _undo(
    grad: tl.tensor,
    e: tl.tensor,
    kept: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    COLS: tl.constexpr,
) -> tl.tensor:
    k = tiles.gibbs(e, tl.load(kept + A * COLS + row), tl.load(kept + B * COLS + col))
    return tiles.undo_iteration(
        grad,
        tl.sum(grad, 1, keep_dims=True),
        k * tl.load(kept + U * COLS + row),
        tl.load(kept + V_BEFORE * COLS + col),
        tl.load(kept + V * COLS + col),
    )
