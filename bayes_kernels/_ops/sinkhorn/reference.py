"""The definition in plain PyTorch, on any device. Autograd keeps every iteration's matrix."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.api import linear_assignment
from bayes_kernels._ops.sinkhorn import checks
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime.library import is_watched
from bayes_kernels._runtime.philox import philox

# The derivative for a sum of 0 grows as exp(1 / tau). This bound on its exponent keeps it finite.
STEEPEST = 60.0


def run(p: Problem, solver: str | None) -> tuple[Tensor, Tensor]:
    scores, inside = noisy_scores(p), checks.inside(p)
    if not scores.numel():
        return _empty(scores, p)
    outside = None
    if inside is not None:
        inside = inside[0].reshape(-1, scores.shape[-2]), inside[1].reshape(-1, scores.shape[-1])
        outside = ~(inside[0].unsqueeze(2) & inside[1].unsqueeze(1))
    soft = scores if outside is None else scores.masked_fill(outside, -math.inf)
    out, error = _soft(soft, p, inside)
    if p.hard:
        out = matching(scores, solver, inside) + (out - out.detach())
    if outside is not None:
        out = out.masked_fill(outside, -math.inf if p.log else 0)
    # A copy, so that the caller may edit it: autograd keeps the result of `exp`.
    return out.to(p.scores.dtype, copy=out.requires_grad), error.to(scores.dtype)


def _empty(scores: Tensor, p: Problem) -> tuple[Tensor, Tensor]:
    error = scores.new_zeros(len(p.scores) if p.return_error else 0)
    if p.row_sums is not None and p.col_sums is not None:  # which then get their gradient, 0
        scores = scores + p.row_sums.unsqueeze(2) + p.col_sums.unsqueeze(1)
    return scores.to(p.scores.dtype, copy=True), error


def noisy_scores(p: Problem) -> Tensor:
    """(n_samples, M, r, c), in at least fp32.

    Element (s, m, i, j) takes word i % 4 of the Philox counter (j, i // 4, m, s).
    """
    scores = p.scores.to(torch.promote_types(p.scores.dtype, torch.float32))
    if p.key is None:
        return scores.expand(p.n_samples, -1, -1, -1)
    count, r, c = scores.shape
    s, m, group, j = (
        torch.arange(size, device=scores.device) for size in (p.n_samples, count, (r + 3) // 4, c)
    )
    words = philox(p.key, j, group[:, None], m[:, None, None], s[:, None, None, None])
    noise = gumbel(words.mT.flatten(-3, -2)[..., :r, :])
    return scores + p.noise_scale * noise.to(scores.dtype)


def gumbel(words: Tensor) -> Tensor:
    """fp32 noise from a word's top 23 bits. The uniform is exact, from 2^-24 to 1 - 2^-24."""
    uniform = ((words >> 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()


def matching(
    scores: Tensor, solver: str | None, inside: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """The maximum-weight matchings as 0/1 matrices, and NaN for a matrix that has none."""
    sizes, batch = None, scores.shape[:-2]
    if inside is not None:
        sizes = inside[0].sum(-1).expand(batch), inside[1].sum(-1).expand(batch)
    columns = linear_assignment(scores, maximize=True, check=False, sizes=sizes, backend=solver)
    matrices = columns.unsqueeze(-1) == torch.arange(scores.shape[-1], device=scores.device)
    return matrices.to(scores.dtype).masked_fill((columns < 0).all(-1)[..., None, None], math.nan)


def _soft(
    scores: Tensor, p: Problem, inside: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    tau: float | Tensor = p.tau
    if p.tau_tensor is not None:
        tau = p.tau_tensor.where(checks.is_valid_tau(p.tau_tensor.detach()), math.nan)
    forbidden = scores == -math.inf
    # scores / tau may be too large for fp32. After one iteration, all that matters is near 0.
    logs = scores if scores.device.type == "mps" else scores.double()
    logs = (logs.masked_fill(forbidden, 0) / tau).masked_fill(forbidden, -math.inf)
    sums: EqualSums | GivenSums
    if p.row_sums is None or p.col_sums is None:
        sums = EqualSums(forbidden, inside, scores.dtype)
    else:
        sums = GivenSums(p.row_sums.to(logs.dtype), p.col_sums.to(logs.dtype), inside)

    def error() -> Tensor:
        return (sums.plan(logs).sum(-1) - sums.of_rows).detach().abs().amax(-1)

    logs = sums.iterate(logs, first=True)
    for _ in range(p.n_iters - 1):
        done = None if p.tol is None else error() <= p.tol
        if done is not None and not is_watched() and not done.is_meta and done.all():
            break
        after = sums.iterate(logs, first=False)
        logs = after if done is None else logs.where(done[..., None, None], after)
    out = sums.log_plan(logs).masked_fill(forbidden, -math.inf) if p.log else sums.plan(logs)
    return out, error().flatten() if p.return_error else scores.new_empty(0)


class EqualSums:
    """The iterations hold the plan's logarithm. The rows' common factor cancels in the columns."""

    def __init__(self, forbidden: Tensor, inside: tuple[Tensor, Tensor] | None, dtype: torch.dtype):
        self.empty = [forbidden.all(axis, keepdim=True) for axis in (-1, -2)]
        self.dtype = dtype
        self.of_rows: float | Tensor = forbidden.shape[-1] / forbidden.shape[-2]
        if inside is not None:
            r, c = (side.sum(-1, keepdim=True).to(dtype) for side in inside)
            self.of_rows = (c / r).where(inside[0], 0)

    def iterate(self, logs: Tensor, first: bool) -> Tensor:
        for axis, empty in zip((-1, -2), self.empty, strict=True):
            logs = logs.masked_fill(empty, 0).log_softmax(axis).masked_fill(empty, -math.inf)
        return logs.to(self.dtype)

    def plan(self, logs: Tensor) -> Tensor:
        return logs.exp()

    def log_plan(self, logs: Tensor) -> Tensor:
        return logs


class GivenSums:
    """The iterations hold log(plan_ij / (a_i b_j)), which a sum of 0 leaves finite."""

    def __init__(self, a: Tensor, b: Tensor, inside: tuple[Tensor, Tensor] | None):
        if inside is not None:
            a, b = a.where(inside[0], 0), b.where(inside[1], 0)
        self.of_rows, self.a, self.b = a, a.unsqueeze(2), b.unsqueeze(1)

    def iterate(self, logs: Tensor, first: bool) -> Tensor:
        logs = _normalised(logs, torch.ones_like(self.b) if first else self.b, -1)
        return _normalised(logs, self.a, -2)

    def plan(self, logs: Tensor) -> Tensor:
        return _weighted_exp(logs, self.a, self.b)

    def log_plan(self, logs: Tensor) -> Tensor:
        zero = (self.a == 0) | (self.b == 0)
        return (logs + _log(self.a) + _log(self.b)).masked_fill(zero, -math.inf)


def _normalised(logs: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Makes the weighted sum of the exponentials 1, in each line that has any."""
    peak = (logs + weights.log()).detach().amax(axis, keepdim=True)
    empty = peak == -math.inf
    logs = (logs - peak.masked_fill(empty, 0)).masked_fill(empty, -math.inf)
    return logs - _weighted_exp(logs, weights).sum(axis, keepdim=True).masked_fill(empty, 1).log()


def _weighted_exp(logs: Tensor, *weights: Tensor) -> Tensor:
    """A weight joins the exponent, but one of 0 stays a factor, and so keeps its derivative."""
    factor = torch.ones_like(weights[0])
    for weight in weights:
        logs, factor = logs + _log(weight), factor * weight.where(weight == 0, 1)
    return factor * logs.masked_fill((factor == 0) & (logs > STEEPEST), STEEPEST).exp()


def _log(weights: Tensor) -> Tensor:
    return weights.masked_fill(weights == 0, 1).log()
