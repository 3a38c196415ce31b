"""The public functions."""

import math
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn import checks
from bayes_kernels._ops.sinkhorn.op import SINKHORN
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime.checks import bad_shape, check_dense
from bayes_kernels._runtime.philox import draw_key

N_ITERS = 20


def sinkhorn(
    scores: Tensor,
    *,
    tau: float | Tensor = 1.0,
    n_iters: int = N_ITERS,
    sizes: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Starts from `exp(scores / tau)`, and normalises rows, then columns, `n_iters` times.

    Columns therefore sum to 1, and rows only as nearly as the iterations have converged. The
    gradient is that of the unrolled iterations.

    Args:
        scores: (..., n, n), of a floating dtype, which the result keeps. `-inf` forbids a pair,
            and gives exactly 0. NaN or `inf` makes its own matrix NaN.
        tau: the temperature, above 0. A 0-d tensor on the device of `scores` can change without
            a wait for the GPU or a new compilation. Only the reference differentiates it.
        n_iters: at least 1.
        sizes: (...) integers. Limits each matrix to its top-left block, with zeros outside.
        backend: None for the fastest that fits, or the name of one, which never falls back.
    """
    check_dense({"scores": scores}, {"sizes": sizes})
    problem = _problem(scores, 1, tau, n_iters, 0.0, False)
    if sizes is not None and sizes.shape != scores.shape[:-2]:
        raise bad_shape("sizes", sizes, f"{tuple(scores.shape[:-2])}, one for each matrix")
    return SINKHORN(problem._replace(sizes=sizes), backend)[0].view(scores.shape)


def gumbel_sinkhorn(
    scores: Tensor,
    *,
    n_samples: int = 1,
    tau: float | Tensor = 1.0,
    n_iters: int = N_ITERS,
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
    check_dense({"scores": scores}, {})
    problem = _problem(scores, n_samples, tau, n_iters, noise_scale, hard)
    checks.check_generator(generator, scores)
    key = draw_key(scores.device, generator) if noise_scale > 0 else None
    return SINKHORN(problem._replace(key=key), backend)[0].view(n_samples, *scores.shape)


def keyed_gumbel_sinkhorn(
    scores: Tensor, key: Tensor, n_samples: int, tau: Tensor, hard: bool, backend: str | None = None
) -> Tensor:
    """`gumbel_sinkhorn` of (M, n, n) scores, with a key from `draw_key`."""
    problem = _problem(scores, n_samples, tau, N_ITERS, 1.0, hard)
    return SINKHORN(problem._replace(key=key), backend)[0]


def _problem(
    scores: Tensor, n_samples: int, tau: Any, n_iters: int, noise_scale: float, hard: bool
) -> Problem:
    """Checks what the conversion to a problem would otherwise hide."""
    tau_tensor, tau = (tau, 1.0) if isinstance(tau, Tensor) else (None, tau)
    checks.check_scores(scores)
    checks.check_options(n_samples, tau, n_iters, noise_scale)
    matrices = scores.reshape(math.prod(scores.shape[:-2]), *scores.shape[-2:])
    options = float(tau), int(n_iters), float(noise_scale), bool(hard)
    return Problem(matrices, None, None, tau_tensor, n_samples, *options)
