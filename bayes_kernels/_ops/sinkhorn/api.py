"""The public functions."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn import checks, fused, reference
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime import backends
from bayes_kernels._runtime.philox import draw_key


def sinkhorn(
    scores: Tensor,
    *,
    tau: float = 1.0,
    n_iters: int = 20,
    sizes: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Starts from `exp(scores / tau)`, and normalises rows, then columns, `n_iters` times.

    Columns therefore sum to 1, and rows only as nearly as the iterations have converged. The
    gradient is that of the unrolled iterations.

    Args:
        scores: (..., n, n), of a floating dtype, which the result keeps. `-inf` forbids a pair,
            and gives exactly 0. NaN or `inf` makes its own matrix NaN.
        tau: the temperature, above 0.
        n_iters: at least 1.
        sizes: (...) integers. Limits each matrix to its top-left block, with zeros outside.
        backend: None for the fastest that fits, or the name of one, which never falls back.
    """
    matrices = _checked_matrices(scores, tau, n_iters)
    if sizes is not None:
        checks.check_sizes(sizes, scores)
        sizes = checks.checked_sizes(sizes.long(), scores.shape[-1]).reshape(-1)
    problem = Problem(matrices, sizes, None, 1, float(tau), int(n_iters), 0.0, False)
    return _run("sinkhorn", problem, backend).view(scores.shape)


def gumbel_sinkhorn(
    scores: Tensor,
    *,
    n_samples: int = 1,
    tau: float = 1.0,
    n_iters: int = 20,
    noise_scale: float = 1.0,
    hard: bool = False,
    generator: torch.Generator | None = None,
    backend: str | None = None,
) -> Tensor:
    """Samples of `sinkhorn(scores + noise_scale * Gumbel)` (Mena et al., 2018).

    Args:
        scores, tau, n_iters, backend: as in `sinkhorn`.
        n_samples: how many to draw for each matrix.
        noise_scale: 0 or more. With 0, nothing is drawn.
        hard: give the exact maximum-weight matching of the noisy scores, as a 0/1 matrix, with
            the soft sample's gradient. A matrix that has no matching gives NaN.
        generator: the source of the noise's key, on the device of `scores`.

    Returns:
        (n_samples, ..., n, n), in the dtype of `scores`.
    """
    matrices = _checked_matrices(scores, tau, n_iters)
    checks.check_count("n_samples", n_samples, lowest=0)
    checks.check_noise(noise_scale, generator, scores)
    key = draw_key(scores.device, generator) if noise_scale > 0 else None
    problem = Problem(
        matrices, None, key, n_samples, float(tau), int(n_iters), float(noise_scale), bool(hard)
    )
    return _run("gumbel_sinkhorn", problem, backend).view(n_samples, *scores.shape)


def _checked_matrices(scores: Tensor, tau: float, n_iters: int) -> Tensor:
    checks.check_scores(scores)
    checks.check_tau(tau)
    checks.check_count("n_iters", n_iters, lowest=1)
    return scores.reshape(math.prod(scores.shape[:-2]), *scores.shape[-2:])


def _run(op: str, problem: Problem, backend: str | None) -> Tensor:
    chosen = backends.choose(op, backend, problem.scores)
    if chosen == "reference":
        # Unless the reference was asked for, as with float64, hard samples get the fastest solver.
        return reference.run(problem, solver=backend)
    return fused.run(*problem, chosen)[0]
