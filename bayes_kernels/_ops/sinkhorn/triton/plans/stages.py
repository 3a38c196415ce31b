"""The half steps of a streamed matrix. Each reduces the lines of one side.

A line of the longer side belongs to one program, which concludes it at once. One of the shorter
side crosses every chunk: each leaves its part, and the next launch collects them in a fixed order.
"""

import triton
import triton.language as tl

from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.plans import potentials, scratch
from bayes_kernels._ops.sinkhorn.triton.plans.potentials import COLUMNS, ROWS, Lines, Scale
from bayes_kernels._ops.sinkhorn.triton.plans.scratch import ADJOINT, Work
from bayes_kernels._ops.sinkhorn.triton.tiles import Pair
from bayes_kernels._runtime.triton_parts import INF

# The first two reduce to a maximum, as a `Pair`. The others add, as a `Scale`.
PEAKS, OFFSETS, SCALE, DIRECT, UNDO, IDLE = map(tl.constexpr, range(6))


@triton.jit
def sweep(
    w: Work, t: tl.tensor, taken: tl.tensor, STAGE: tl.constexpr, SIDE: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """One half step on the chunk, tile by tile."""
    SIZE: tl.constexpr = C.elements // C.block if C.long == SIDE else C.block
    ACROSS: tl.constexpr = C.elements // SIZE
    first, end = _extent(w, SIDE, C)
    first_across, end_across = _extent(w, 3 - SIDE, C)
    errors = _no_errors(SIDE, SIZE)
    for start in range(first, end, SIZE):
        own = scratch.span(start, SIDE, SIZE)
        total = _nothing(own, STAGE)
        for across in range(first_across, end_across, ACROSS):
            top, left = (start, across) if SIDE == ROWS else (across, start)
            other = scratch.span(across, 3 - SIDE, ACROSS)
            total = _merged(total, _part(w, t, own, other, top, left, STAGE, SIDE, C), STAGE)
        if C.alone or C.long == SIDE:
            errors = tl.maximum(errors, _conclude(w, t, taken, own, total, STAGE, SIDE, C))
        else:
            _leave_part(w, own, total, SIDE)
    if C.alone or C.long == SIDE:
        _note_errors(w, t, errors, STAGE, SIDE, C)


@triton.jit
def sweep_both(
    w: Work, t_long: tl.tensor, taken: tl.tensor, STAGE: tl.constexpr, C: tl.constexpr
) -> None:
    """The longer side's half step and then the other's, in one reading: for SCALE and UNDO.

    The second may be one past the last, and then nothing reads its results.
    """
    LONG: tl.constexpr = C.long
    SHORT: tl.constexpr = 3 - C.long
    SIZE: tl.constexpr = C.panel_elements // C.panel
    short, t_seen = scratch.span(0, SHORT, C.panel), _seen(t_long, STAGE, LONG)
    t_short = t_seen + (1 if STAGE == SCALE else -1)
    seen = scratch.lines_of(w, t_seen, short, SHORT)
    if STAGE == UNDO:
        seen_adjoints = scratch.adjoints_of(w, t_seen, short, SHORT)
        earlier = scratch.lines_of(w, t_short, short, SHORT)
    total, errors = _nothing(short, STAGE), _no_errors(LONG, SIZE)
    first, end = _extent(w, LONG, C)
    for start in range(first, end, SIZE):
        own = scratch.span(start, LONG, SIZE)
        row, col = (own, short) if LONG == ROWS else (short, own)
        d = scratch.load_matrix(w, row, col, C)
        e = scratch.exponents(w, d, row, t_long if LONG == ROWS else t_seen)
        e_next = e if LONG == ROWS else scratch.exponents(w, d, row, t_short)
        if STAGE == SCALE:
            found = potentials.line_totals(e, seen, LONG)
            errors = tl.maximum(errors, _conclude(w, t_long, taken, own, found, STAGE, LONG, C))
            lines = Lines(scratch.sums_of(w, own, LONG), potentials.inverse(found))
            total = potentials.added(total, potentials.line_totals(e_next, lines, SHORT))
        else:
            lines = scratch.lines_of(w, t_long, own, LONG)
            adjoints = potentials.step_adjoints(e, lines, seen, seen_adjoints, LONG)
            adjoints = _keep_adjoints(w, t_long, taken, own, adjoints, LONG)
            part = potentials.step_adjoints(e_next, earlier, lines, adjoints, SHORT)
            total = _plain(total.mantissa + part)
    _note_errors(w, t_long, errors, STAGE, LONG, C)
    if C.alone:
        errors = _conclude(w, t_short, taken, short, total, STAGE, SHORT, C)
        _note_errors(w, t_short, errors, STAGE, SHORT, C)
    else:
        _leave_part(w, short, total, SHORT)


@triton.jit
def collect(
    w: Work, t: tl.tensor, taken: tl.tensor, STAGE: tl.constexpr, SIDE: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """Concludes the shorter side. The programs take turns with its tiles."""
    PARTS: tl.constexpr = C.elements // C.collected
    errors, end = _no_errors(SIDE, C.collected), scratch.reach(w, SIDE)
    for start in range(w.number * C.collected, end, w.chunks * C.collected):
        own = scratch.span(start, SIDE, C.collected)
        total = _nothing(own, STAGE)
        for first in range(0, w.chunks, PARTS):
            number = scratch.span(first, 3 - SIDE, PARTS)
            there = (number < w.chunks) & (own < end)
            x = tl.load(_part_at(w, number, 0) + own, mask=there, other=-INF)
            y = tl.load(_part_at(w, number, 1) + own, mask=there, other=0.0)
            if STAGE <= OFFSETS:
                total = tiles.higher(total, tiles.highest(Pair(x, y), 3 - SIDE))
            else:
                total = potentials.added(total, potentials.summed(Scale(x, y), 3 - SIDE))
        errors = tl.maximum(errors, _conclude(w, t, taken, own, total, STAGE, SIDE, C))
    _note_errors(w, t, errors, STAGE, SIDE, C)


@triton.jit
def error_after(w: Work, t: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Of iteration t, once the next row step is concluded."""
    SIZE: tl.constexpr = 1 if C.alone else 256
    errors = tl.zeros((SIZE,), tl.int32)
    for first in range(0, w.chunks, SIZE):
        number = first + tl.arange(0, SIZE)
        notes = w.scratch.notes + t % 2 * w.chunks + number
        errors = tl.maximum(errors, tl.load(notes, mask=number < w.chunks, other=0))
    return tl.max(errors).to(tl.float32, bitcast=True)


@triton.jit
def _part(
    w: Work, t: tl.tensor, own: tl.tensor, other: tl.tensor, top: tl.tensor, left: tl.tensor,
    STAGE: tl.constexpr, SIDE: tl.constexpr, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """What one tile adds to the lines `own`."""
    row, col = (own, other) if SIDE == ROWS else (other, own)
    if STAGE == PEAKS and SIDE == ROWS:
        x = tiles.read(w.scores, w.item, row, col, -INF)
        x = tiles.add_noise(x, w.item, top, w.key, w.noise_scale, left)
        scratch.store_matrix(w, row, col, x, C)
        part = Pair(tl.max(x, 2, keep_dims=True), tl.zeros(row.shape, tl.float32))
    elif STAGE <= OFFSETS:
        x = scratch.load_matrix(w, row, col, C)
        below = tiles.below(x, scratch.load(w, w.scratch.peaks, 0, row, ROWS))
        if STAGE == PEAKS:
            part = potentials.column_peaks(below, scratch.sums_of(w, row, ROWS))
        else:
            d = tiles.centred(below, scratch.peaks_of(w, col, COLUMNS))
            scratch.store_matrix(w, row, col, d, C)
            offsets = potentials.row_offsets(d, scratch.sums_of(w, col, COLUMNS))
            part = Pair(offsets, tl.zeros_like(offsets))
    else:
        t_seen = _seen(t, STAGE, SIDE)
        d = scratch.load_matrix(w, row, col, C)
        e = scratch.exponents(w, d, row, t if SIDE == ROWS else t_seen)
        seen = scratch.lines_of(w, t_seen, other, 3 - SIDE)
        if STAGE == SCALE:
            part = potentials.line_totals(e, seen, SIDE)
        elif STAGE == DIRECT:
            lines = scratch.lines_of(w, t, own, SIDE)
            upstream = tiles.read(w.upstream, w.item, row, col, 0.0)
            part = _plain(potentials.direct_adjoints(upstream, d, e, lines, seen, SIDE, C.log))
        else:
            lines = scratch.lines_of(w, t, own, SIDE)
            adjoints = scratch.adjoints_of(w, t_seen, other, 3 - SIDE)
            part = _plain(potentials.step_adjoints(e, lines, seen, adjoints, SIDE))
    return part


@triton.jit
def _seen(t: tl.tensor, STAGE: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """The iteration of the other side's vectors that a half step reads."""
    if STAGE == SCALE and SIDE == ROWS:
        t -= 1
    if STAGE == UNDO and SIDE == COLUMNS:
        t += 1
    return t


@triton.jit
def _conclude(
    w: Work, t: tl.tensor, taken: tl.tensor, own: tl.tensor, total: tl.tuple,
    STAGE: tl.constexpr, SIDE: tl.constexpr, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keeps what the lines' totals give. Returns their errors, which only a row step has."""
    errors = tl.zeros(own.shape, tl.int32)
    if STAGE == PEAKS:
        scratch.store(w, w.scratch.peaks, 0, own, total.high, SIDE)
        if SIDE == COLUMNS:
            scratch.store(w, w.scratch.peaks, 1, own, total.low, SIDE)
            scratch.keep(w, 0, own, potentials.first_potential(total, w.rate), SIDE)
    elif STAGE == OFFSETS:
        scratch.store(w, w.scratch.peaks, 1, own, total.high, SIDE)
    elif STAGE == SCALE:
        scratch.keep(w, t, own, potentials.inverse(total), SIDE)
        if C.measures and SIDE == ROWS:  # The first finds nonsense, which nothing reads.
            offset = None if w.row_sums is None else scratch.peaks_of(w, own, ROWS).low
            rows = scratch.lines_of(w, t - 1, own, ROWS)
            errors = potentials.row_errors(rows, total, offset, t - 1, w.rate)
    elif STAGE == DIRECT:
        scratch.store(w, scratch.slot(w, 0 if SIDE == ROWS else t), ADJOINT, own, total[1], SIDE)
    else:
        _keep_adjoints(w, t, taken, own, total.mantissa, SIDE)
    return errors


@triton.jit
def _keep_adjoints(
    w: Work, t: tl.tensor, taken: tl.tensor, own: tl.tensor, adjoints: tl.tensor, SIDE: tl.constexpr
) -> tl.tensor:
    if SIDE == ROWS:
        adjoints += tl.where(t == taken, scratch.adjoints_of(w, 0, own, ROWS), 0.0)
    scratch.store(w, scratch.slot(w, t), ADJOINT, own, adjoints, SIDE)
    return adjoints


@triton.jit
def _no_errors(SIDE: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return tl.zeros_like(scratch.span(0, SIDE, SIZE))


@triton.jit
def _note_errors(
    w: Work, t: tl.tensor, errors: tl.tensor, STAGE: tl.constexpr, SIDE: tl.constexpr,
    C: tl.constexpr,
) -> None:  # fmt: skip
    if C.measures and STAGE == SCALE and SIDE == ROWS:
        tl.store(w.scratch.notes + (t - 1) % 2 * w.chunks + w.number, tl.max(errors))


@triton.jit
def _extent(w: Work, SIDE: tl.constexpr, C: tl.constexpr) -> tuple:
    end = scratch.reach(w, SIDE)
    return (w.top, tl.minimum(w.bottom, end)) if C.long == SIDE else (0, end)


@triton.jit
def _leave_part(w: Work, own: tl.tensor, total: tl.tuple, SIDE: tl.constexpr) -> None:
    for half in tl.static_range(2):
        tl.store(_part_at(w, w.number, half) + own, total[half], mask=own < scratch.reach(w, SIDE))


@triton.jit
def _part_at(w: Work, number: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return w.scratch.parts + (2 * number + HALF).to(tl.int64) * tl.minimum(w.padded.r, w.padded.c)


@triton.jit
def _nothing(own: tl.tensor, STAGE: tl.constexpr) -> tl.tuple:
    x, y = tl.full(own.shape, -INF, tl.float32), tl.zeros(own.shape, tl.float32)
    return Pair(x, y) if STAGE <= OFFSETS else Scale(x, y)


@triton.jit
def _merged(x: tl.tuple, y: tl.tuple, STAGE: tl.constexpr) -> tl.tuple:
    return tiles.higher(x, y) if STAGE <= OFFSETS else potentials.added(x, y)


@triton.jit
def _plain(x: tl.tensor) -> Scale:
    return Scale(tl.zeros_like(x), x)
