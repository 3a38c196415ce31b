"""Adds a batch's moments to the state, and renews the whitening when it is due."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.scores import problem
from bayes_kernels._ops.scores.problem import Moments
from bayes_kernels._runtime.triton_parts import INF, any_of

ROWS, _COLS = tl.constexpr(16), tl.constexpr(256)
_DECAY, _RIDGE, _TINY = map(tl.constexpr, (problem.DECAY, problem.RIDGE, problem.TINY))
_MOST_STALE = tl.constexpr(problem.MOST_STALE)


class Stream(NamedTuple):
    """Pointers to the old and the new moments, and the new ones' share."""

    old_mean: Any
    new_mean: Any
    old_covariance: Any
    new_covariance: Any
    share: Any
    d: Any


@triton.jit
def merged_state(
    state: Moments, batch: Moments, out: Moments, scratch: tl.tensor, d: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Programs take the two streams in turn: the whitening, then the vectors, then rows."""
    index, job = tl.program_id(0) % 2, tl.program_id(0) // 2
    usable = tl.load(batch.counts) > 0
    for each in tl.static_range(2):
        usable &= _ridge(_stream(state, batch, each, True, d)) < INF
    levels = tl.load(batch.levels + tl.arange(0, 16), mask=tl.arange(0, 16) < 12, other=0.0)
    usable &= ~any_of(~(tl.abs(levels) < INF))
    shares = _stream(state, batch, 0, usable, d).share, _stream(state, batch, 1, usable, d).share
    stale = tl.load(state.stale) + tl.maximum(shares[0], shares[1])
    renews, s = usable & (stale > _MOST_STALE), _stream(state, batch, index, usable, d)
    corner = index.to(tl.int64) * d * d
    if job == 0:
        if renews:
            panel = scratch + index * tl.cdiv(d, BLOCK) * BLOCK * BLOCK
            _whiten(s, out.whitening + corner, panel, BLOCK)
    elif job == 1:
        for start in range(0, d, _COLS):
            col = start + tl.arange(0, _COLS)
            tl.store(out.mean + index * d + col, _mean(s, col), mask=col < d)
        count = _count(tl.load(state.counts + index), tl.load(batch.counts + index), usable)[0]
        tl.store(out.counts + index, count)
        _merge_levels(state, batch, out, 3 * (index + 2 * tl.arange(0, 2)), usable)
        if index == 0:
            tl.store(out.stale, tl.where(renews, 0.0, stale))
    else:
        i = (job - 2) * ROWS + tl.arange(0, ROWS)[:, None]
        for start in range(0, d, _COLS):
            j = start + tl.arange(0, _COLS)[None, :]
            at, inside = corner + i * d + j, (i < d) & (j < d)
            tl.store(out.covariance + at, _covariance(s, i, j), mask=inside)
            # The whitening program writes only the blocks on and below the diagonal.
            kept = tl.load(state.whitening + at, mask=inside, other=0.0)
            if renews:
                tl.store(out.whitening + at, 0.0, mask=inside & (j // BLOCK > i // BLOCK))
            else:
                tl.store(out.whitening + at, kept, mask=inside)


@triton.jit
def _count(old: tl.tensor, new: tl.tensor, usable: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of both together, and the new rows' share. Without new rows, nothing decays."""
    new = tl.where(usable, new, 0.0)
    count = tl.where(new > 0, _DECAY * old + new, old)
    return count, tl.where(new > 0, new / count, 0.0)


@triton.jit
def _stream(
    state: Moments, batch: Moments, index: tl.tensor, usable: tl.tensor, d: tl.tensor
) -> Stream:
    share = _count(tl.load(state.counts + index), tl.load(batch.counts + index), usable)[1]
    means, corner = index * d, tl.cast(index, tl.int64) * d * d
    squares = state.covariance + corner, batch.covariance + corner
    return Stream(state.mean + means, batch.mean + means, squares[0], squares[1], share, d)


@triton.jit
def _step(old: tl.tensor, new: tl.tensor, inside: tl.tensor, share: tl.tensor) -> tl.tensor:
    """From the old values to the new ones, which are ignored if they have no share."""
    return tl.where(share > 0, tl.load(new, inside, 0.0) - tl.load(old, inside, 0.0), 0.0)


@triton.jit
def _mean(s: Stream, i: tl.tensor) -> tl.tensor:
    step = _step(s.old_mean + i, s.new_mean + i, i < s.d, s.share)
    return tl.load(s.old_mean + i, mask=i < s.d, other=0.0) + s.share * step


@triton.jit
def _covariance(s: Stream, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Zero outside the matrix."""
    at, inside = i * s.d + j, (i < s.d) & (j < s.d)
    down = s.share * _step(s.old_mean + i, s.new_mean + i, i < s.d, s.share)
    across = (1 - s.share) * _step(s.old_mean + j, s.new_mean + j, j < s.d, s.share)
    step = _step(s.old_covariance + at, s.new_covariance + at, inside, s.share)
    return tl.load(s.old_covariance + at, inside, 0.0) + s.share * step + down * across


@triton.jit
def _ridge(s: Stream) -> tl.tensor:
    """It is finite only if the moments are."""
    total = tl.zeros((_COLS,), tl.float32)
    for start in range(0, s.d, _COLS):
        i = start + tl.arange(0, _COLS)
        total += _RIDGE * _covariance(s, i, i) + _TINY * _mean(s, i) * _mean(s, i)
    return tl.sum(total) / s.d + _TINY * _TINY


@triton.jit
def _merge_levels(
    state: Moments, batch: Moments, out: Moments, at: tl.tensor, usable: tl.tensor
) -> None:
    old, new = state.levels + at, batch.levels + at
    count, share = _count(tl.load(old), tl.load(new), usable)
    step = _step(old + 1, new + 1, at >= 0, share)
    variance = tl.load(old + 2) + share * _step(old + 2, new + 2, at >= 0, share)
    tl.store(out.levels + at, count)
    tl.store(out.levels + at + 1, tl.load(old + 1) + share * step)
    tl.store(out.levels + at + 2, variance + share * step * (1 - share) * step)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def _whiten(s: Stream, out: tl.tensor, panel: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The inverse Cholesky factor, by rows of blocks.

    Each takes off its channels' regression on the earlier ones, and whitens what is left. `panel`
    holds that row of the factor itself.
    """
    r, c = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    ridge, d, zeros = _ridge(s), s.d, tl.zeros((BLOCK, BLOCK), tl.float32)
    for row in range(0, d, BLOCK):
        left = _covariance(s, row + r, row + c) + tl.where(r == c, ridge, 0.0)
        for earlier in range(0, row, BLOCK):
            part = zeros
            for col in range(0, earlier + 1, BLOCK):
                known = tl.load(out + (earlier + r) * d + col + c)
                part = _product(_covariance(s, row + r, col + c), tl.trans(known), part)
            tl.store(panel + (earlier + r) * BLOCK + c, part)
            left = _product(-part, tl.trans(part), left)
        own = _inverse_factor(left, ridge)
        tl.store(out + (row + r) * d + row + c, own, mask=(row + r < d) & (row + c < d))
        tl.debug_barrier()
        for col in range(0, row, BLOCK):
            regression = zeros
            for earlier in range(col, row, BLOCK):
                part = tl.load(panel + (earlier + r) * BLOCK + c)
                regression = _product(part, tl.load(out + (earlier + r) * d + col + c), regression)
            found = _product(-own, regression, zeros)
            tl.store(out + (row + r) * d + col + c, found, mask=row + r < d)
        tl.debug_barrier()


@triton.jit
def _inverse_factor(a: tl.tensor, ridge: tl.tensor) -> tl.tensor:
    """Of one block, by elimination. A pivot is at least the ridge, whatever rounding says."""
    r, c = tl.arange(0, a.shape[0])[:, None], tl.arange(0, a.shape[0])[None, :]
    steps, pivots = tl.where(r == c, 1.0, 0.0), tl.zeros((a.shape[0], 1), tl.float32)
    for k in range(a.shape[0]):
        row = tl.sum(tl.where(r == k, a, 0.0), 0, keep_dims=True)
        pivot = tl.maximum(tl.sum(tl.where(c == k, row, 0.0)), ridge)
        factors = tl.sum(tl.where((c == k) & (r > k), a, 0.0), 1, keep_dims=True) / pivot
        steps -= factors * tl.sum(tl.where(r == k, steps, 0.0), 0, keep_dims=True)
        a, pivots = a - factors * row, tl.where(r == k, pivot, pivots)
    return steps * tl.rsqrt(pivots)
