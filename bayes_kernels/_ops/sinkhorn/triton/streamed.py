"""Larger matrices: E lives in scratch memory, and each step streams it in panels of whole rows.

A matrix's rows are shared among `chunks` programs. Only columns join them: each program leaves
its part of the column sums, and in the next step each adds up all the parts, in a fixed order.
So with several chunks every step needs its own launch, and with one a barrier will do.

Step 0 draws the noise, steps 1 to T iterate, and step T + 1 writes the result. For a gradient that
step starts it instead, and steps T + 2 to 2T + 1 undo the iterations.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.tiles import V_BEFORE, VECTORS, A, B, Item, Strided, U, V


class Scratch(NamedTuple):
    """Each has the items as its first axis. `width` is n, rounded up to whole panels."""

    e: Any  # (width, width); after step 0 it holds the noisy scores
    grad: Any  # (width, width)
    peaks: Any  # (chunks, 2, COLS): parts of the column maxima, as pairs
    sums: Any  # (2, chunks, COLS): a step reads one half and writes the other
    history: Any  # (slots, VECTORS, COLS), where iteration t uses slot t % slots


class Chunk(NamedTuple):
    """One program's share, and its item's scratch."""

    scratch: Scratch
    number: Any
    chunks: Any
    top: Any
    bottom: Any
    width: Any
    slots: Any


@triton.jit(do_not_specialize=["items", "count", "n_iters", "first", "last", "chunks", "slots"])
def sinkhorn_streamed(
    scores: Strided, sizes: tl.tensor, key: tl.tensor, result: Strided, upstream: Strided,
    items: tl.tensor, count: tl.tensor, n: tl.tensor, n_iters: tl.tensor,
    noise_scale: tl.tensor, inverse_tau: tl.float64, tau: tl.tensor,
    scratch: Scratch, first: tl.tensor, last: tl.tensor, chunks: tl.tensor, slots: tl.tensor,
    height: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Runs steps `first` to `last`, on `height` rows of one item."""
    if tau is not None:
        inverse_tau = tiles.inverse_of(tau)
    index, number = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    item = tiles.locate(index, items, count, n, sizes)
    own = Scratch(
        scratch.e + index * width * width,
        scratch.grad + index * width * width,
        scratch.peaks + index * chunks * 2 * COLS,
        scratch.sums + index * 2 * chunks * COLS,
        scratch.history + index * slots * VECTORS * COLS,
    )
    top = number * height
    chunk = Chunk(own, number, chunks, top, tl.minimum(top + height, width), width, slots)
    for step in range(first, last + 1):
        if step == 0:
            _draw(chunk, item, scores, key, noise_scale, ROWS, COLS)
        elif step == 1:
            _iterate_first(chunk, inverse_tau, ROWS, COLS)
        elif step <= n_iters:
            _iterate(chunk, step, ROWS, COLS)
        elif step == n_iters + 1:
            _finish(chunk, step, item, result, upstream, ROWS, COLS)
        elif upstream is not None:
            _undo(chunk, step, 2 * n_iters + 1 - step, item, result, inverse_tau, ROWS, COLS)
        tl.debug_barrier()


@triton.jit
def _draw(
    chunk: Chunk, item: Item, scores: Strided, key: tl.tensor, noise_scale: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    peaks = _no_peaks(COLS)
    for top in range(chunk.top, chunk.bottom, ROWS):
        row, col = tiles.indices(top, ROWS, COLS)
        x = tiles.read(scores, item, row, col, -tiles.INF)
        x = tiles.add_noise(x, item, top, key, noise_scale)
        _store_panel(chunk, chunk.scratch.e, row, col, x)
        peaks = tiles.higher(peaks, tiles.highest(tiles.below_row_peak(x), 1))
    own = chunk.scratch.peaks + chunk.number * 2 * COLS + _columns(COLS)
    tl.store(own, peaks.high)
    tl.store(own + COLS, peaks.low)


@triton.jit
def _no_peaks(COLS: tl.constexpr) -> tiles.Pair:
    return tiles.Pair(
        tl.full((1, 1, COLS), -tiles.INF, tl.float32), tl.zeros((1, 1, COLS), tl.float32)
    )


@triton.jit
def _iterate_first(
    chunk: Chunk, inverse_tau: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    c = _no_peaks(COLS)
    for number in range(chunk.chunks):
        part = chunk.scratch.peaks + number * 2 * COLS + _columns(COLS)
        c = tiles.higher(c, tiles.Pair(tl.load(part), tl.load(part + COLS)))
    now, v_before = chunk.scratch.history, tiles.first_scaling(c, inverse_tau)
    _keep_columns(chunk, now + B * COLS, tl.zeros_like(v_before))
    _keep_columns(chunk, now + V_BEFORE * COLS, v_before)
    total = tl.zeros((1, ROWS, COLS), tl.float32)
    for top in range(chunk.top, chunk.bottom, ROWS):
        row, col = tiles.indices(top, ROWS, COLS)
        x = _load_panel(chunk, chunk.scratch.e, row, col, -tiles.INF)
        e = tiles.exponents(tiles.below_row_peak(x), c, inverse_tau)
        _store_panel(chunk, chunk.scratch.e, row, col, e)
        total += _scale_rows(now, row, e, tl.zeros((1, ROWS, 1), tl.float32), 0.0, v_before)
    _leave_sums(chunk, 1, total)


@triton.jit
def _iterate(chunk: Chunk, step: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> None:
    before, now = _slot(chunk, step - 2, COLS), _slot(chunk, step - 1, COLS)
    v = _scale_columns(chunk, step, before, ROWS, COLS)
    b, v_before = tiles.absorb(tl.load(before + B * COLS + _columns(COLS)), v)
    _keep_columns(chunk, now + B * COLS, b)
    _keep_columns(chunk, now + V_BEFORE * COLS, v_before)
    total = tl.zeros((1, ROWS, COLS), tl.float32)
    for top in range(chunk.top, chunk.bottom, ROWS):
        row, col = tiles.indices(top, ROWS, COLS)
        e = _load_panel(chunk, chunk.scratch.e, row, col, -tiles.INF)
        a = tiles.absorb(tl.load(before + A * COLS + row), tl.load(before + U * COLS + row))[0]
        total += _scale_rows(now, row, e, a, b, v_before)
    _leave_sums(chunk, step, total)


@triton.jit
def _finish(
    chunk: Chunk, step: tl.tensor, item: Item, result: Strided, upstream: Strided,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    kept = _slot(chunk, step - 2, COLS)
    v = _scale_columns(chunk, step, kept, ROWS, COLS)
    total = tl.zeros((1, ROWS, COLS), tl.float32)
    for top in range(chunk.top, chunk.bottom, ROWS):
        row, col = tiles.indices(top, ROWS, COLS)
        matrix = _rows_scaled(chunk, kept, row, col) * v
        if upstream is None:
            tiles.write(result, item, row, col, matrix)
        else:
            grad = matrix * tiles.read(upstream, item, row, col, 0.0)
            _store_panel(chunk, chunk.scratch.grad, row, col, grad)
            total += grad
    if upstream is not None:
        _leave_sums(chunk, step, total)


@triton.jit
def _undo(
    chunk: Chunk, step: tl.tensor, iteration: tl.tensor, item: Item, result: Strided,
    inverse_tau: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    kept, sums = _slot(chunk, iteration, COLS), _collect_sums(chunk, step, ROWS, COLS)
    v_before = tl.load(kept + V_BEFORE * COLS + _columns(COLS))
    v = tl.load(kept + V * COLS + _columns(COLS))
    total = tl.zeros((1, ROWS, COLS), tl.float32)
    for top in range(chunk.top, chunk.bottom, ROWS):
        row, col = tiles.indices(top, ROWS, COLS)
        grad = _load_panel(chunk, chunk.scratch.grad, row, col, 0.0)
        grad = tiles.undo_iteration(grad, sums, _rows_scaled(chunk, kept, row, col), v_before, v)
        if iteration == 0:
            tiles.write(result, item, row, col, tiles.over_tau(grad, inverse_tau))
        else:
            _store_panel(chunk, chunk.scratch.grad, row, col, grad)
        total += grad
    _leave_sums(chunk, step, total)


@triton.jit
def _scale_rows(
    now: tl.tensor, row: tl.tensor, e: tl.tensor, a: tl.tensor, b: tl.tensor, v_before: tl.tensor
) -> tl.tensor:
    """The row step: keeps a and u, and returns u K."""
    k = tiles.gibbs(e, a, b)
    u = tiles.row_scaling(k, v_before)
    tl.store(now + A * e.shape[2] + row, a)
    tl.store(now + U * e.shape[2] + row, u)
    return k * u


@triton.jit
def _rows_scaled(chunk: Chunk, kept: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """u K again, for an iteration that was kept."""
    COLS: tl.constexpr = col.shape[2]
    e = _load_panel(chunk, chunk.scratch.e, row, col, -tiles.INF)
    k = tiles.gibbs(e, tl.load(kept + A * COLS + row), tl.load(kept + B * COLS + col))
    return k * tl.load(kept + U * COLS + row)


@triton.jit
def _scale_columns(
    chunk: Chunk, step: tl.tensor, kept: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    """The column step that ends the previous step's iteration: keeps v, and returns it."""
    v = tiles.reciprocal(_collect_sums(chunk, step, ROWS, COLS))
    _keep_columns(chunk, kept + V * COLS, v)
    return v


@triton.jit
def _leave_sums(chunk: Chunk, step: tl.tensor, total: tl.tensor) -> None:
    COLS: tl.constexpr = total.shape[2]
    part = chunk.scratch.sums + (step % 2 * chunk.chunks + chunk.number) * COLS
    tl.store(part + _columns(COLS), tl.sum(total, 1, keep_dims=True))


@triton.jit
def _collect_sums(
    chunk: Chunk, step: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    parts = chunk.scratch.sums + (step - 1) % 2 * chunk.chunks * COLS
    total = tl.zeros((1, ROWS, COLS), tl.float32)
    for top in range(0, chunk.chunks, ROWS):
        number, col = tiles.indices(top, ROWS, COLS)
        total += tl.load(parts + number * COLS + col, mask=number < chunk.chunks, other=0.0)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _keep_columns(chunk: Chunk, target: tl.tensor, vector: tl.tensor) -> None:
    """Every chunk has the same vector, so the first stores it."""
    if chunk.number == 0:
        tl.store(target + _columns(vector.shape[2]), vector)


@triton.jit
def _slot(chunk: Chunk, iteration: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    return chunk.scratch.history + (iteration % chunk.slots).to(tl.int64) * (VECTORS * COLS)


@triton.jit
def _columns(COLS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, COLS)[None, None, :]


@triton.jit
def _load_panel(
    chunk: Chunk, matrix: tl.tensor, row: tl.tensor, col: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    address = matrix + row.to(tl.int64) * chunk.width + col
    return tl.load(address, mask=col < chunk.width, other=other)


@triton.jit
def _store_panel(
    chunk: Chunk, matrix: tl.tensor, row: tl.tensor, col: tl.tensor, panel: tl.tensor
) -> None:
    tl.store(matrix + row.to(tl.int64) * chunk.width + col, panel, mask=col < chunk.width)
