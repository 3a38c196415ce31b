"""Mahalanobis distances from the state, and the scores that they give."""

import math

import torch
import triton
import triton.language as tl

from bayes_kernels._ops.scores import problem
from bayes_kernels._ops.scores.triton.means import Given, is_real
from bayes_kernels._runtime.triton_parts import any_of

SAMPLES, TOKENS, _DEPTH = tl.constexpr(4), tl.constexpr(256), tl.constexpr(32)
_TINY, _LARGEST = tl.constexpr(problem.TINY), tl.constexpr(torch.finfo(torch.float32).max)
_MEAN_WEIGHT, _LOWEST = map(tl.constexpr, (problem.MEAN_TOKEN_WEIGHT, problem.LOWEST_ESTIMATE))
_THRESHOLD, _SOFTNESS = map(tl.constexpr, (problem.THRESHOLD, problem.SOFTNESS))
_LOG_2, _ROOT_HALF = tl.constexpr(math.log(2)), tl.constexpr(math.sqrt(0.5))


@triton.jit(do_not_specialize=["batch", "n"])
def whitened_squares(
    g: Given, batch: tl.tensor, n: tl.tensor, d: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    """A program whitens a tile of mean tokens, or of tokens, into one block of channels."""
    g, blocks, of_means = Given(*g), tl.cdiv(d, COLS), tl.cdiv(batch, ROWS)
    tile, block = (tl.program_id(0) // blocks).to(tl.int64), blocks - 1 - tl.program_id(0) % blocks
    tokens = batch.to(tl.int64) * n
    out = g.squares + block * (batch + tokens)
    # The tokens' own rounding outweighs that of tf32, if they have 16 bits.
    PRECISION: tl.constexpr = "tf32x3" if g.tokens.dtype.element_ty == tl.float32 else "tf32"
    if tile < of_means:
        row = tile * ROWS + tl.arange(0, ROWS)
        found = _squares(g, g.means, 0, row, row < batch, block, d, COLS, PRECISION)
        tl.store(out + row, found, mask=row < batch)
    else:
        row = (tile - of_means) * ROWS + tl.arange(0, ROWS)
        real = is_real(g, row, row < tokens)
        if any_of(real):
            found = _squares(g, g.tokens, 1, row, real, block, d, COLS, PRECISION)
            tl.store(out + batch + row, found, mask=real)


@triton.jit
def _squares(
    g: Given, x: tl.tensor, STREAM: tl.constexpr, row: tl.tensor, real: tl.tensor, block: tl.tensor,
    d: tl.tensor, COLS: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    col, whitened = block * COLS + tl.arange(0, COLS), tl.zeros((row.shape[0], COLS), tl.float32)
    for start in range(0, tl.minimum((block + 1) * COLS, d), _DEPTH):  # the factor is triangular
        at = start + tl.arange(0, _DEPTH)[None, :]
        rows = tl.load(x + row[:, None] * d + at, mask=real[:, None] & (at < d), other=0.0)
        mean = tl.load(g.state.mean + STREAM * d + at, mask=at < d, other=0.0)
        source = g.state.whitening + (STREAM * d + col[:, None]).to(tl.int64) * d + at
        factor = tl.load(source, mask=(col[:, None] < d) & (at < d), other=0.0)
        centred = rows.to(tl.float32) - mean
        whitened = tl.dot(centred, tl.trans(factor), whitened, input_precision=PRECISION)
    return tl.sum(whitened * whitened, 1) / d


@triton.jit
def _distances(
    g: Given, index: tl.tensor, real: tl.tensor, batch: tl.tensor, n: tl.tensor, blocks: tl.tensor
) -> tl.tensor:
    total = tl.zeros(index.shape, tl.float32)
    for block in range(blocks):
        total += tl.load(g.squares + block * (batch.to(tl.int64) * (n + 1)) + index, real, 0.0)
    return total


@triton.jit
def logarithm(distance: tl.tensor) -> tl.tensor:
    return tl.log(tl.where(distance > _LARGEST, _LARGEST, distance + _TINY))


@triton.jit
def token_distances(
    g: Given, b: tl.tensor, start: tl.tensor, batch: tl.tensor, n: tl.tensor, blocks: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For (samples, 1) by TOKENS: their numbers, which exist, which are real, and the distances."""
    token = start + tl.arange(0, TOKENS)[None, :]
    index, inside = b * n + token, (b < batch) & (token < n)
    real = is_real(g, index, inside)
    return index, inside, real, _distances(g, batch + index, real, batch, n, blocks)


@triton.jit
def sample_logs(
    g: Given, b: tl.tensor, batch: tl.tensor, n: tl.tensor, blocks: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For (samples, 1): which have a real token, and the logarithms of their distances."""
    total, count = tl.zeros((SAMPLES, TOKENS), tl.float32), tl.zeros((SAMPLES, TOKENS), tl.int32)
    for start in range(0, n, TOKENS):
        _index, _inside, real, distances = token_distances(g, b, start, batch, n, blocks)
        total, count = total + distances, count + real.to(tl.int32)
    counts = tl.sum(count, 1, keep_dims=True)
    average = tl.sum(total, 1, keep_dims=True) / tl.maximum(counts, 1)
    of_mean = _distances(g, b, b < batch, batch, n, blocks)
    return counts > 0, logarithm(average + _MEAN_WEIGHT * of_mean)


@triton.jit
def _deviations(logs: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (logs - tl.load(level + 1)) * tl.rsqrt(tl.load(level + 2) + 1 / (1 + tl.load(level)))


@triton.jit
def _score(deviations: tl.tensor) -> tl.tensor:
    x = (deviations - _THRESHOLD) / _SOFTNESS
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-3, small * (1 - 0.5 * small), tl.log(1 + small))
    return (tl.where(x > 0, x, 0.0) + log1p) / _LOG_2


@triton.jit
def _scores(
    g: Given, STREAM: tl.constexpr, logs: tl.tensor, real: tl.tensor, estimates: tl.tensor,
    index: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The total, and the distance's."""
    seen = real & (tl.load(g.state.counts + STREAM + 0 * index) > 0)
    far = _deviations(logs, g.state.levels + 3 * STREAM)
    distance = tl.where(seen, _score(far), 0.0)
    total = distance
    if estimates is not None:
        level = g.state.levels + 3 * (2 + STREAM)
        hard = _deviations(tl.log(tl.load(estimates + index, real, 1.0).to(tl.float32)), level)
        hard = tl.where(hard < _LOWEST, _LOWEST, hard)
        both = tl.where(seen, (far + hard) * _ROOT_HALF, hard)
        total = tl.where(real & (tl.load(level + 0 * index) > 0), _score(both), distance)
    return total, distance


@triton.jit(do_not_specialize=["batch", "n"])
def sample_scores(
    g: Given, total: tl.tensor, distance: tl.tensor, token_total: tl.tensor,
    batch: tl.tensor, n: tl.tensor, d: tl.tensor, blocks: tl.tensor,
) -> None:  # fmt: skip
    b = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    for start in range(0, n, TOKENS):
        index, inside, real, distances = token_distances(g, b, start, batch, n, blocks)
        found = _scores(g, 1, logarithm(distances), real, g.token_estimate, index)[0]
        tl.store(token_total + index, found, mask=inside)
    has_tokens, logs = sample_logs(g, b, batch, n, blocks)
    both, alone = _scores(g, 0, logs, has_tokens, g.estimate, b)
    tl.store(total + b, both, mask=b < batch)
    tl.store(distance + b, alone, mask=b < batch)
