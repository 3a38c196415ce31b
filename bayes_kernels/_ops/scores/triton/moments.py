"""A batch's moments. They are all zero if a value in it would spoil them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.scores.problem import Moments
from bayes_kernels._ops.scores.triton.distances import (
    SAMPLES,
    TOKENS,
    logarithm,
    sample_logs,
    token_distances,
)
from bayes_kernels._ops.scores.triton.means import COLS, MOST_ROWS, ROWS, Given

_SCAN = tl.constexpr(1024)


class Level(NamedTuple):
    """Welford's running moments, for each element of a tile."""

    count: Any
    mean: Any
    squares: Any


@triton.jit(do_not_specialize=["batch", "n"])
def batch_statistics(
    g: Given, picks: tl.tensor, out: Moments,
    batch: tl.tensor, n: tl.tensor, d: tl.tensor, blocks: tl.tensor,
) -> None:  # fmt: skip
    """Even programs take the mean tokens, and odd ones the tokens. The first two do the levels."""
    g, chunks, stream = Given(*g), tl.cdiv(d, COLS), tl.program_id(0) % 2
    safe = tl.full((_SCAN,), 1, tl.int32)
    for start in range(0, batch * chunks, _SCAN):
        at = start + tl.arange(0, _SCAN)
        safe &= tl.load(g.safe + at, mask=at < batch * chunks, other=1)
    usable, tile = tl.min(safe) != 0, tl.program_id(0) // 2 - 1
    picks += stream * (MOST_ROWS + 1)
    if tile < 0:
        count = tl.load(picks + MOST_ROWS).to(tl.float32)
        tl.store(out.counts + stream, tl.where(usable, count, 0.0))
        if stream == 0:
            _sample_levels(g, out, usable, batch, n, blocks)
        else:
            _token_levels(g, out, usable, batch, n, blocks)
    elif stream == 0:
        _covariance(g.means, picks, out, 0, tile // chunks, tile % chunks, usable, d)
    else:
        _covariance(g.tokens, picks, out, 1, tile // chunks, tile % chunks, usable, d)


@triton.jit
def _no_level(WIDTH: tl.constexpr) -> Level:
    zeros = tl.zeros((SAMPLES, WIDTH), tl.float32)
    return Level(zeros, zeros, zeros)


@triton.jit
def _with_logs(level: Level, logs: tl.tensor, taken: tl.tensor) -> Level:
    count, step = level.count + taken.to(tl.float32), tl.where(taken, logs - level.mean, 0.0)
    share = 1 / tl.maximum(count, 1.0)
    return Level(count, level.mean + share * step, level.squares + (1 - share) * step * step)


@triton.jit
def _with_estimates(level: Level, estimates: tl.tensor, index: tl.tensor, real: tl.tensor) -> Level:
    if estimates is not None:
        found = tl.load(estimates + index, mask=real, other=0.0).to(tl.float32)
        level = _with_logs(level, tl.log(found), found > 0)
    return level


@triton.jit
def _store_level(out: tl.tensor, level: Level, counts: tl.tensor) -> None:
    count = tl.sum(level.count)
    mean = tl.sum(level.count * level.mean) / tl.maximum(count, 1.0)
    apart = level.mean - mean
    variance = tl.sum(level.squares + level.count * apart * apart) / tl.maximum(count, 1.0)
    tl.store(out, tl.where(counts, count, 0.0))
    tl.store(out + 1, tl.where(counts, mean, 0.0))
    tl.store(out + 2, tl.where(counts, variance, 0.0))


@triton.jit
def _sample_levels(
    g: Given, out: Moments, usable: tl.tensor, batch: tl.tensor, n: tl.tensor, blocks: tl.tensor
) -> None:
    far, hard = _no_level(1), _no_level(1)
    for first in range(0, batch, SAMPLES):
        b = first + tl.arange(0, SAMPLES)[:, None].to(tl.int64)
        real, logs = sample_logs(g, b, batch, n, blocks)
        far, hard = _with_logs(far, logs, real), _with_estimates(hard, g.estimate, b, real)
    _store_level(out.levels, far, usable & (tl.load(g.state.counts) > 0))
    _store_level(out.levels + 6, hard, usable)


@triton.jit
def _token_levels(
    g: Given, out: Moments, usable: tl.tensor, batch: tl.tensor, n: tl.tensor, blocks: tl.tensor
) -> None:
    far, hard = _no_level(TOKENS), _no_level(TOKENS)
    for first in range(0, batch, SAMPLES):
        b = first + tl.arange(0, SAMPLES)[:, None].to(tl.int64)
        for start in range(0, n, TOKENS):
            index, _inside, real, distances = token_distances(g, b, start, batch, n, blocks)
            far = _with_logs(far, logarithm(distances), real)
            hard = _with_estimates(hard, g.token_estimate, index, real)
    _store_level(out.levels + 3, far, usable & (tl.load(g.state.counts + 1) > 0))
    _store_level(out.levels + 9, hard, usable)


@triton.jit
def _picked(x: tl.tensor, row: tl.tensor, col: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.load(x + row * d + col, mask=(row >= 0) & (col < d), other=0.0).to(tl.float32)


@triton.jit
def _covariance(
    x: tl.tensor, picks: tl.tensor, out: Moments, STREAM: tl.constexpr,
    down: tl.tensor, across: tl.tensor, usable: tl.tensor, d: tl.tensor,
) -> None:  # fmt: skip
    """One tile of it. The first row of tiles also gives the mean."""
    i, j = down * COLS + tl.arange(0, COLS), across * COLS + tl.arange(0, COLS)
    count = tl.maximum(tl.minimum(tl.load(picks + MOST_ROWS), MOST_ROWS), 1).to(tl.float32)
    of_i, of_j = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, MOST_ROWS, ROWS):
        row = tl.load(picks + start + tl.arange(0, ROWS))[:, None]
        of_i, of_j = of_i + _picked(x, row, i[None, :], d), of_j + _picked(x, row, j[None, :], d)
    mean_i, mean_j = tl.sum(of_i, 0) / count, tl.sum(of_j, 0) / count
    total = tl.zeros((COLS, COLS), tl.float32)
    for start in range(0, MOST_ROWS, ROWS):
        row = tl.load(picks + start + tl.arange(0, ROWS))[:, None]
        left = tl.where(row >= 0, _picked(x, row, i[None, :], d) - mean_i[None, :], 0.0)
        right = _picked(x, row, j[None, :], d) - mean_j[None, :]
        total = tl.dot(tl.trans(left), right, total, input_precision="tf32x3")
    at = out.covariance + (STREAM * d + i[:, None]).to(tl.int64) * d + j[None, :]
    tl.store(at, tl.where(usable, total / count, 0.0), mask=(i[:, None] < d) & (j[None, :] < d))
    if down == 0:
        tl.store(out.mean + STREAM * d + j, tl.where(usable, mean_j, 0.0), mask=j < d)
