"""Larger matrices: D lives in scratch memory, and each sweep streams it once.

The work is a list of rounds, each a half step of the rows and then one of the columns. Round 0
finds the peaks, round 1 the offsets, and rounds 2 to T + 1 iterate. Round T + 2 measures the error.
For a gradient, round T + 3 finds the direct adjoints, and the next T undo the iterations.

Sweep s is a half step of the longer side and then the other side's next: the rows' is that of round
s. With several chunks it takes one launch, and collecting their parts another. With one chunk, a
barrier will do.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.plans import potentials, scratch, stages
from bayes_kernels._ops.sinkhorn.triton.plans.potentials import COLUMNS, ROWS
from bayes_kernels._ops.sinkhorn.triton.plans.scratch import Config, Scratch, Work
from bayes_kernels._ops.sinkhorn.triton.plans.stages import (
    DIRECT,
    IDLE,
    OFFSETS,
    PEAKS,
    SCALE,
    UNDO,
)
from bayes_kernels._ops.sinkhorn.triton.tiles import LOG2_E, Strided
from bayes_kernels._runtime.triton_parts import INF

# What a launch does. Each kind is compiled apart, and so has only the registers that it needs.
EVERYTHING, SWEEP, SWEEP_BOTH, COLLECT, WRITE = map(tl.constexpr, range(5))


def launches(config: Config, n_iters: int, gradient: bool) -> Iterator[tuple[tl.constexpr, int]]:
    """Each one's kind and sweep, or else the number of sweeps."""
    sweeps = 2 * n_iters + 4 if gradient else n_iters + 3
    for sweep in range(0 if config.alone else sweeps):
        turn = sweep - (config.long - ROWS.value)
        both = config.panel and turn > 1 and not (gradient and turn - n_iters in (2, 3))
        yield SWEEP_BOTH if both else SWEEP, sweep
        yield COLLECT, sweep
    yield EVERYTHING if config.alone else WRITE, sweeps


@triton.jit(do_not_specialize=["items", "count", "n_iters", "sweep", "chunks", "slots"])
def plans_streamed(
    scores: Strided, row_sums: tl.tensor, col_sums: tl.tensor, sizes: tl.tensor,
    column_sizes: tl.tensor, key: tl.tensor, result: Strided, error: tl.tensor, counts: tl.tensor,
    upstream: Strided, grad_row_sums: tl.tensor, grad_col_sums: tl.tensor,
    items: tl.tensor, count: tl.tensor, r: tl.tensor, c: tl.tensor, n_iters: tl.tensor,
    noise_scale: tl.tensor, inverse_tau: tl.float64, tau: tl.tensor, tol: tl.tensor,
    memory: Scratch, chunks: tl.tensor, slots: tl.tensor, height: tl.tensor, sweep: tl.tensor,
    KIND: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Takes `height` lines of one item. The other arguments are as in `plans_on_chip`."""
    if tau is not None:
        inverse_tau = tiles.inverse_of(tau)
    index, number = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    item = tiles.locate_rectangle(index, items, count, r, c, sizes, column_sizes)
    padded = scratch.rounded_up(item)
    w = Work(
        item, scores, key, noise_scale, row_sums, col_sums, upstream,
        tiles.factors(inverse_tau * (2 * LOG2_E)),
        scratch.own_scratch(memory, index, padded, slots, chunks),
        padded, slots, chunks, number, number * height, (number + 1) * height,
    )  # fmt: skip
    taken, noted = n_iters, w.scratch.notes + 2 * chunks + number
    if tol is not None:
        taken = tl.load(noted, mask=(sweep > 0) & (KIND != EVERYTHING), other=n_iters)
    elif counts is not None:
        taken = potentials.counted(counts + index, n_iters)

    if KIND == EVERYTHING:
        for each in range(sweep):
            taken = _stopped(w, each, taken, tol, C)
            _sweep(w, each, n_iters, taken, error is not None, KIND, C)
            tl.debug_barrier()
    elif KIND == COLLECT:
        stage, t = _schedule(sweep, n_iters, taken, 3 - C.long, error is not None)
        _half_step(w, stage, t, taken, 3 - C.long, KIND, C)
    elif KIND != WRITE:
        taken = _stopped(w, sweep, taken, tol, C)
        _sweep(w, sweep, n_iters, taken, error is not None, KIND, C)
        if tol is not None:
            tl.debug_barrier()  # every thread has read it
            tl.store(noted, taken)

    if KIND == EVERYTHING or KIND == WRITE:  # noqa: SIM109, since Triton has no `in`
        _write(w, taken, result, inverse_tau, C)
        if grad_row_sums is not None:
            _write_gradient_of_sums(w, taken, grad_row_sums + index * r, r, ROWS, C)
            _write_gradient_of_sums(w, taken, grad_col_sums + index * c, c, COLUMNS, C)
        if error is not None:
            tl.store(error + index, stages.error_after(w, taken, C), mask=number == 0)
        if tol is not None:
            tl.store(counts + index, taken, mask=number == 0)


@triton.jit
def _stopped(
    w: Work, sweep: tl.tensor, taken: tl.tensor, tol: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Every chunk decides alike, before a sweep would overwrite the iteration that was measured."""
    if tol is not None:
        t = sweep - 3
        if (t >= 1) & (t < taken):
            taken = tl.where(stages.error_after(w, t, C) <= tol, t, taken)
    return taken


@triton.jit
def _sweep(
    w: Work, sweep: tl.tensor, n_iters: tl.tensor, taken: tl.tensor, ERROR: tl.constexpr,
    KIND: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    long, t_long = _schedule(sweep - (C.long - ROWS), n_iters, taken, C.long, ERROR)
    short, t_short = _schedule(sweep, n_iters, taken, 3 - C.long, ERROR)
    if C.panel > 0 and KIND != SWEEP:
        for STAGE in tl.static_range(SCALE, DIRECT if w.upstream is None else IDLE, UNDO - SCALE):
            if long == STAGE:
                stages.sweep_both(w, t_long, taken, STAGE, C)
                short = IDLE
    if KIND != SWEEP_BOTH:
        _half_step(w, long, t_long, taken, C.long, KIND, C)
        tl.debug_barrier()
        _half_step(w, short, t_short, taken, 3 - C.long, KIND, C)


@triton.jit
def _schedule(
    turn: tl.tensor, n_iters: tl.tensor, taken: tl.tensor, SIDE: tl.constexpr, ERROR: tl.constexpr
) -> tuple:
    """A side's stage in a round, and its iteration. A matrix that has stopped idles."""
    back = turn - (n_iters + 3)
    stage = tl.where(back == 0, DIRECT, UNDO)
    t = tl.minimum(taken - back + (1 if SIDE == ROWS else 0), taken)
    scales = turn - 1 <= taken + (1 if ERROR and SIDE == ROWS else 0)
    stage = tl.where(scales, SCALE, tl.where(back < 0, IDLE, stage))
    t = tl.where(scales, turn - 1, t)
    stage = tl.where(turn == 0, PEAKS, tl.where(turn == 1, OFFSETS, tl.where(t < 1, IDLE, stage)))
    return stage, t


@triton.jit
def _half_step(
    w: Work, stage: tl.tensor, t: tl.tensor, taken: tl.tensor, SIDE: tl.constexpr,
    KIND: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    for STAGE in tl.static_range(DIRECT if w.upstream is None else IDLE):
        if _occurs(STAGE, SIDE, C.long, C.panel > 0 and KIND != COLLECT):  # noqa: SIM102
            if stage == STAGE:
                if KIND == COLLECT:
                    stages.collect(w, t, taken, STAGE, SIDE, C)
                else:
                    stages.sweep(w, t, taken, STAGE, SIDE, C)


@triton.constexpr_function
def _occurs(stage: int, side: int, long: int, fused: bool) -> bool:
    """Beside `sweep_both`, only a wide matrix's first row step each way is left to do alone."""
    if fused and stage in (SCALE, UNDO):
        return side == ROWS and long == COLUMNS
    return side == ROWS or stage != OFFSETS


@triton.jit
def _write(
    w: Work, taken: tl.tensor, result: Strided, inverse_tau: tl.tensor, C: tl.constexpr
) -> None:
    SIZE: tl.constexpr = C.elements // C.block
    length, width = (w.item.r, w.item.c) if C.long == ROWS else (w.item.c, w.item.r)
    for start in range(w.top, tl.minimum(w.bottom, length), SIZE):
        for across in range(0, width, C.block):
            long = scratch.span(start, C.long, SIZE)
            short = scratch.span(across, 3 - C.long, C.block)
            row, col = (long, short) if C.long == ROWS else (short, long)
            d = scratch.load_matrix(w, row, col, C)
            e = scratch.exponents(w, d, row, taken)
            rows = scratch.lines_of(w, taken, row, ROWS)
            columns = scratch.lines_of(w, taken, col, COLUMNS)
            if w.upstream is None:
                out = potentials.plan(e, rows, columns, C.log)
                tiles.write(result, w.item, row, col, out, -INF if C.log else 0.0)
            else:
                upstream = tiles.read(w.upstream, w.item, row, col, 0.0)
                grad = potentials.direct_gradient(upstream, d, e, rows, columns, C.log)
                for turn in range(taken):
                    grad += _iteration_gradient(w, taken - turn, d, row, col)
                tiles.write(result, w.item, row, col, tiles.over_tau(grad, inverse_tau))


@triton.jit
def _iteration_gradient(
    w: Work, t: tl.tensor, d: tl.tensor, row: tl.tensor, col: tl.tensor
) -> tl.tensor:
    return potentials.iteration_gradient(
        scratch.exponents(w, d, row, t),
        scratch.lines_of(w, t - 1, col, COLUMNS),
        scratch.lines_of(w, t, row, ROWS),
        scratch.lines_of(w, t, col, COLUMNS),
        scratch.adjoints_of(w, t, row, ROWS),
        scratch.adjoints_of(w, t, col, COLUMNS),
    )


@triton.jit
def _write_gradient_of_sums(
    w: Work, taken: tl.tensor, out: tl.tensor, n: tl.tensor, SIDE: tl.constexpr, C: tl.constexpr
) -> None:
    SIZE: tl.constexpr = 256
    for start in range(w.number * SIZE, n, w.chunks * SIZE):
        line = scratch.span(start, SIDE, SIZE)
        total = tl.zeros(line.shape, tl.float32)
        for turn in range(taken):
            total += scratch.adjoints_of(w, taken - turn, line, SIDE)
        grad = potentials.gradient_of_sums(scratch.sums_of(w, line, SIDE), total)
        tl.store(out + line, grad, mask=line < n)
