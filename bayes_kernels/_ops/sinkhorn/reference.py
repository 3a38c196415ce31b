"""The definition in plain PyTorch, on any device. Autograd keeps every iteration's matrix."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.api import linear_assignment
from bayes_kernels._ops.sinkhorn.checks import is_valid_tau
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime.philox import philox


def run(p: Problem, solver: str | None) -> Tensor:
    scores = noisy_scores(p)
    out = _soft(scores, p)
    if p.hard:
        out = matching(scores, solver) + (out - out.detach())
    return out.to(p.scores.dtype)


def noisy_scores(p: Problem) -> Tensor:
    """(n_samples, M, n, n), in at least fp32.

    Element (s, m, i, j) takes word i % 4 of the Philox counter (j, i // 4, m, s).
    """
    scores = p.scores.to(torch.promote_types(p.scores.dtype, torch.float32))
    if p.key is None:
        return scores.expand(p.n_samples, -1, -1, -1)
    count, n, _ = scores.shape
    s, m, group, j = (
        torch.arange(size, device=scores.device) for size in (p.n_samples, count, (n + 3) // 4, n)
    )
    words = philox(p.key, j, group[:, None], m[:, None, None], s[:, None, None, None])
    noise = gumbel(words.mT.flatten(-3, -2)[..., :n, :])
    return scores + p.noise_scale * noise.to(scores.dtype)


def gumbel(words: Tensor) -> Tensor:
    """fp32 noise from a word's top 23 bits. The uniform is exact, from 2^-24 to 1 - 2^-24."""
    uniform = ((words >> 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()


def matching(scores: Tensor, solver: str | None) -> Tensor:
    """The maximum-weight matchings as 0/1 matrices, and NaN for a matrix that has none."""
    columns = linear_assignment(scores, maximize=True, check=False, backend=solver).unsqueeze(-1)
    matrices = columns == torch.arange(scores.shape[-1], device=scores.device)
    return matrices.to(scores.dtype).masked_fill(columns < 0, math.nan)


def _soft(scores: Tensor, p: Problem) -> Tensor:
    tau: float | Tensor = p.tau
    if p.tau_tensor is not None:
        tau = p.tau_tensor.where(is_valid_tau(p.tau_tensor.detach()), math.nan)
    if p.sizes is None:
        return _iterate(scores, tau, p.n_iters)
    beyond = torch.arange(scores.shape[-1], device=scores.device) >= p.sizes.unsqueeze(1)
    outside = beyond.unsqueeze(1) | beyond.unsqueeze(2)
    out = _iterate(scores.masked_fill(outside, -math.inf), tau, p.n_iters)
    return out.masked_fill(outside, 0)


def _iterate(scores: Tensor, tau: float | Tensor, n_iters: int) -> Tensor:
    forbidden = scores == -math.inf
    empty_rows, empty_columns = forbidden.all(-1, keepdim=True), forbidden.all(-2, keepdim=True)
    # scores / tau may be too large for fp32. After one iteration, all that matters is near 0.
    logs = scores if scores.device.type == "mps" else scores.double()
    logs = (logs.masked_fill(forbidden, 0) / tau).masked_fill(forbidden, -math.inf)
    for _ in range(n_iters):
        for axis, empty in ((-1, empty_rows), (-2, empty_columns)):
            logs = logs.masked_fill(empty, 0).log_softmax(axis).masked_fill(empty, -math.inf)
        logs = logs.to(scores.dtype)
    return logs.exp()
