"""The definitions, in plain PyTorch. No step reads a value on the host."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bayes_kernels._ops.linear.tokens import zero_padding
from bayes_kernels._ops.scores.problem import (
    DECAY,
    LOWEST_ESTIMATE,
    MEAN_TOKEN_WEIGHT,
    MOST_ROWS,
    MOST_STALE,
    RIDGE,
    SOFTNESS,
    THRESHOLD,
    TINY,
    Batch,
    Merge,
    Moments,
    batch_size,
)

GOLDEN = 40503  # 2^16 over the golden ratio


class _Stream(NamedTuple):
    rows: Tensor  # (B, d) or (B, n, d)
    real: Tensor
    estimate: Tensor | None


def distance_scores(p: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """The samples' total and distance scores, and the tokens' total."""
    state, streams, found = Moments.of(p.state, p.tokens.shape[2]), _streams(p), []
    for index, logs in enumerate(_log_distances(state, streams)):
        _, real, estimate = streams[index]
        seen, far = real & (state.counts[index] > 0), _deviations(logs, state.levels[index])
        total = distance = torch.where(seen, _score(far), 0)
        if estimate is not None:
            level = state.levels[2 + index]
            hard = _deviations(estimate.log(), level).clamp(min=LOWEST_ESTIMATE)
            both = torch.where(seen, (far + hard) / math.sqrt(2), hard)
            total = torch.where(real & (level[0] > 0), _score(both), distance)
        found.append((total, distance))
    return found[0][0].clone(), found[0][1], found[1][0]


def batch_moments(p: Batch) -> Tensor:
    """All zeros if anything in them, or in a real token, is not finite."""
    d = p.tokens.shape[2]
    state, flat = Moments.of(p.state, d), p.state.new_zeros(batch_size(d))
    if not p.tokens.numel():
        return flat
    out, streams = Moments.of(flat, d), _streams(p)
    for index, logs in enumerate(_log_distances(state, streams)):
        rows, real, estimate = streams[index]
        picks, taken = _picked(real.flatten())
        out.counts[index] = real.sum()
        out.mean[index], out.covariance[index] = _moments(rows.flatten(0, -2)[picks], taken)
        out.levels[index] = _level(logs, real & (state.counts[index] > 0))
        if estimate is not None:
            out.levels[2 + index] = _level(estimate.log(), real & (estimate > 0))
    return torch.where(flat.isfinite().all() & streams[0].rows.isfinite().all(), flat, 0)


def merged_moments(p: Merge) -> Tensor:
    flat = p.state.clone()
    state, batch, out = (Moments.of(x, p.d) for x in (p.state, p.batch, flat))
    for part, value in zip(out[1:4], _merged(state[1:4], batch[1:4]), strict=True):
        part.copy_(value)
    levels = _merged(*(level_moments(x.levels) for x in (state, batch)))
    out.levels.copy_(torch.stack([x.flatten() for x in levels], dim=1))

    variance = out.covariance.diagonal(dim1=1, dim2=2).mean(1)
    ridge = RIDGE * variance + TINY * (out.mean.square().mean(1) + TINY)
    eye = torch.eye(p.d, dtype=flat.dtype, device=flat.device)
    factor, failed = torch.linalg.cholesky_ex(out.covariance + ridge[:, None, None] * eye)
    stale = state.stale + (batch.counts / out.counts).max()
    renewed = torch.linalg.solve_triangular(factor, eye, upper=False)
    out.whitening.copy_(torch.where(stale > MOST_STALE, renewed, state.whitening))
    out.stale.copy_(torch.where(stale > MOST_STALE, 0, stale))
    usable = (batch.counts[0] > 0) & ~failed.any() & flat.isfinite().all()
    return torch.where(usable, flat, p.state)


def level_moments(levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Counts, means and covariances, as of vectors of one element."""
    return levels[:, 0], levels[:, 1:2], levels[:, 2:, None]


def _streams(p: Batch) -> tuple[_Stream, _Stream]:
    tokens = zero_padding(p.tokens.to(p.state.dtype), p.mask)
    real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if p.mask is None else p.mask
    means = tokens.sum(1) / real.sum(1, keepdim=True).clamp(min=1)
    of_samples, of_tokens = (None if x is None else x.to(tokens.dtype) for x in p[3:])
    return _Stream(means, real.any(1), of_samples), _Stream(tokens, real, of_tokens)


def _picked(real: Tensor) -> tuple[Tensor, Tensor]:
    """One real row from each of `MOST_ROWS` equal runs, and which runs have one.

    The place within a run varies, or every pick could fall on one position of the sequences.
    """
    seen, run = real.cumsum(0), torch.arange(MOST_ROWS, device=real.device)
    first, end = run * seen[-1] // MOST_ROWS, (run + 1) * seen[-1] // MOST_ROWS
    rank = first + run * GOLDEN % 2**16 * (end - first) // 2**16
    return torch.searchsorted(seen, rank + 1).clamp(max=len(real) - 1), end > first


def _moments(rows: Tensor, taken: Tensor) -> tuple[Tensor, Tensor]:
    count = taken.sum().clamp(min=1)
    mean = zero_padding(rows, taken).sum(0) / count
    centred = zero_padding(rows - mean, taken)
    return mean, centred.T @ centred / count


def _level(logs: Tensor, taken: Tensor) -> Tensor:
    mean, variance = _moments(logs.reshape(-1, 1), taken.flatten())
    return torch.stack([taken.sum().to(logs.dtype), mean[0], variance[0, 0]])


def _merged(old: tuple[Tensor, ...], new: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The counts, means and covariances of both together. Without new rows, nothing decays."""
    count = torch.where(new[0] > 0, DECAY * old[0] + new[0], old[0])
    share = torch.where(new[0] > 0, new[0] / count, 0)[:, None]
    step = new[1] - old[1]
    between = (share * step).unsqueeze(2) * ((1 - share) * step).unsqueeze(1)
    return count, old[1] + share * step, old[2].lerp(new[2], share.unsqueeze(2)) + between


def _log_distances(state: Moments, streams: tuple[_Stream, _Stream]) -> list[Tensor]:
    """A token's distance is its squared Mahalanobis distance over d."""
    of_means, of_tokens = (
        functional.linear(x.rows - state.mean[i], state.whitening[i]).square().mean(-1)
        for i, x in enumerate(streams)
    )
    real = streams[1].real
    average = torch.where(real, of_tokens, 0).sum(1) / real.sum(1).clamp(min=1)
    distances = (average + MEAN_TOKEN_WEIGHT * of_means, of_tokens)
    return [(x + TINY).clamp(max=torch.finfo(torch.float32).max).log() for x in distances]


def _deviations(logs: Tensor, level: Tensor) -> Tensor:
    """A level of few rows counts as wider than it is."""
    count, mean, variance = level.unbind()
    return (logs - mean) * (variance + 1 / (1 + count)).rsqrt()


def _score(deviations: Tensor) -> Tensor:
    return functional.softplus((deviations - THRESHOLD) / SOFTNESS) / math.log(2)
