"""The first launch on a batch: each sample's mean token, and the rows that enter the moments."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.scores import problem, reference
from bayes_kernels._runtime.triton_parts import INF, any_of

COLS, ROWS, _SCAN = tl.constexpr(64), tl.constexpr(32), tl.constexpr(512)
MOST_ROWS, _GOLDEN = tl.constexpr(problem.MOST_ROWS), tl.constexpr(reference.GOLDEN)
_LARGEST = tl.constexpr(1e17)  # whose squares can still be summed


class Given(NamedTuple):
    """A contiguous batch, and what the first two launches find out about it."""

    state: problem.Moments
    tokens: Any
    mask: Any
    estimate: Any
    token_estimate: Any
    means: Any  # (B, d)
    safe: Any  # (B, chunks of channels): 0 where a value would spoil the moments
    squares: Any  # (blocks of channels, B + B * n): parts of the squared distances


@triton.jit
def is_real(g: Given, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Of tokens, numbered through the batch."""
    if g.mask is not None:
        inside = tl.load(g.mask + index, mask=inside, other=0) != 0
    return inside


@triton.jit(do_not_specialize=["batch", "n"])
def sample_means(g: Given, picks: tl.tensor, batch: tl.tensor, n: tl.tensor, d: tl.tensor) -> None:
    """With `picks`, the first two programs fill it in, one for each stream."""
    g, program = Given(*g), tl.program_id(0) - (0 if picks is None else 2)
    if program >= 0:
        chunks = tl.cdiv(d, COLS)
        b, col = (program // chunks).to(tl.int64), program % chunks * COLS + tl.arange(0, COLS)
        total, count = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, 1), tl.int32)
        unsafe = tl.zeros((ROWS, COLS), tl.int1)
        for start in range(0, n, ROWS):
            token = start + tl.arange(0, ROWS)[:, None]
            real = is_real(g, b * n + token, token < n)
            at = g.tokens + (b * n + token) * d + col[None, :]
            x = tl.load(at, mask=real & (col[None, :] < d), other=0.0).to(tl.float32)
            total, count = total + x, count + real.to(tl.int32)
            unsafe |= ~(tl.abs(x) < _LARGEST)
            if g.token_estimate is not None:
                unsafe |= tl.load(g.token_estimate + b * n + token, mask=real, other=0.0) == INF
            if g.estimate is not None:
                unsafe |= tl.load(g.estimate + b + 0 * token, mask=real, other=0.0) == INF
        mean = tl.sum(total, 0) / tl.maximum(tl.sum(count), 1)
        tl.store(g.means + b * d + col, mean, mask=col < d)
        tl.store(g.safe + program, (~any_of(unsafe)).to(tl.int32))
    elif picks is not None:
        _pick(g, picks + tl.program_id(0) * (MOST_ROWS + 1), tl.program_id(0), batch, n)


@triton.jit
def _real_rows(
    g: Given, stream: tl.tensor, row: tl.tensor, rows: tl.tensor, n: tl.tensor
) -> tl.tensor:
    real = row < rows
    if g.mask is not None:
        each = tl.where(stream == 0, n, 1)
        found = tl.zeros(row.shape, tl.int1)
        for start in range(0, each, 16):
            token = start + tl.arange(0, 16)[None, :]
            seen = is_real(g, row[:, None] * each + token, real[:, None] & (token < each))
            found |= tl.max(seen.to(tl.int32), 1) != 0
        real = found
    return real


@triton.jit
def _pick(g: Given, picks: tl.tensor, stream: tl.tensor, batch: tl.tensor, n: tl.tensor) -> None:
    """Each run's row as in the reference, or -1; and then the number of real rows."""
    rows = batch.to(tl.int64) * tl.where(stream == 0, 1, n)
    count, run = rows, tl.arange(0, MOST_ROWS)
    if g.mask is not None:
        count = 0 * rows
        for start in range(0, rows, _SCAN):
            count += tl.sum(_real_rows(g, stream, start + _span(), rows, n).to(tl.int32))
    rank, taken = _rank_in(run, count)
    tl.store(picks + run, tl.where(taken, rank, -1))
    tl.store(picks + MOST_ROWS, count)
    if g.mask is not None:  # from ranks to rows
        tl.debug_barrier()
        before = 0 * rows
        for start in range(0, rows, _SCAN):
            real = _real_rows(g, stream, start + _span(), rows, n)
            own = before + tl.cumsum(real.to(tl.int32), 0) - 1
            runs = tl.maximum((own + 1) * MOST_ROWS - 1, 0) // tl.maximum(count, 1)
            tl.store(picks + runs, start + _span(), mask=real & (_rank_in(runs, count)[0] == own))
            before += tl.sum(real.to(tl.int32))


@triton.jit
def _span() -> tl.tensor:
    return tl.arange(0, _SCAN).to(tl.int64)


@triton.jit
def _rank_in(run: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, end = run * count // MOST_ROWS, (run + 1) * count // MOST_ROWS
    return first + run * _GOLDEN % 2**16 * (end - first) // 2**16, end > first
