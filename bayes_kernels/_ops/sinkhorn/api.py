"""The public functions."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn import checks, sums
from bayes_kernels._ops.sinkhorn.op import SINKHORN
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime import sizes as ragged
from bayes_kernels._runtime.checks import check_dense
from bayes_kernels._runtime.philox import draw_key
from bayes_kernels._runtime.sizes import Sizes

N_ITERS = 20


@overload
def sinkhorn(
    scores: Tensor, *, tau: float | Tensor = ..., n_iters: int = ..., sizes: Sizes = ...,
    row_sums: Tensor | None = ..., col_sums: Tensor | None = ..., log: bool = ...,
    tol: float | None = ..., return_error: Literal[False] = ..., backend: str | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def sinkhorn(
    scores: Tensor, *, tau: float | Tensor = ..., n_iters: int = ..., sizes: Sizes = ...,
    row_sums: Tensor | None = ..., col_sums: Tensor | None = ..., log: bool = ...,
    tol: float | None = ..., return_error: Literal[True], backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def sinkhorn(
    scores: Tensor,
    *,
    tau: float | Tensor = 1.0,
    n_iters: int = N_ITERS,
    sizes: Sizes = None,
    row_sums: Tensor | None = None,
    col_sums: Tensor | None = None,
    log: bool = False,
    tol: float | None = None,
    return_error: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Starts from `exp(scores / tau)`, and scales rows, then columns, to their sums.

    The columns' sums are therefore exact, and the rows' only as nearly as the iterations have
    converged. The gradient is that of the unrolled iterations.

    Args:
        scores: (..., r, c), of a floating dtype, which the result keeps. `-inf` forbids a pair,
            and gives exactly 0. NaN or `inf` makes its own matrix NaN.
        tau: the temperature, above 0. A 0-d tensor on the device of `scores` can change without
            a wait for the GPU or a new compilation. Only the reference differentiates it.
        n_iters: at least 1.
        sizes: (...) integers, or a pair of them, (rows, columns). Limits each matrix to its
            top-left block. Scores and sums outside it are ignored, and the plan there is 0.
        row_sums, col_sums: broadcast to (..., r) and (..., c), with equal totals. They may hold
            zeros, and are differentiable. Given one, the other shares its total equally. Given
            neither, columns sum to 1 and rows to c / r.
        log: give the plan's logarithm, which is finite where the plan only underflows.
        tol: stop each matrix once its error is at most this, or else after `n_iters`.
        return_error: also give each matrix's error, (...) in at least fp32: the largest absolute
            difference between a row's sum and its target. It has no gradient.
        backend: None for the fastest that fits, or the name of one, which never falls back.
    """
    check_dense({"scores": scores}, {"row_sums": row_sums, "col_sums": col_sums})
    p = _problem(scores, sizes, 1, tau, n_iters, 0.0, False)
    if log or return_error or tol is not None:
        checks.check_tol(tol)
        tol = None if tol is None else float(tol)
        p = p._replace(log=bool(log), tol=tol, return_error=bool(return_error))
    if row_sums is not None or col_sums is not None:
        a, b = sums.completed(row_sums, col_sums, scores, checks.inside(checks.checked(p)))
        p = p._replace(row_sums=a, col_sums=b)
    plan, error = SINKHORN(p, backend)
    plan = plan.view(scores.shape)
    return (plan, error.detach().view(scores.shape[:-2])) if return_error else plan


def gumbel_sinkhorn(
    scores: Tensor,
    *,
    n_samples: int = 1,
    tau: float | Tensor = 1.0,
    n_iters: int = N_ITERS,
    noise_scale: float = 1.0,
    hard: bool = False,
    sizes: Sizes = None,
    generator: torch.Generator | None = None,
    backend: str | None = None,
) -> Tensor:
    """Samples of `sinkhorn(scores + noise_scale * Gumbel)` (Mena et al., 2018).

    Args:
        scores, tau, n_iters, sizes, backend: as in `sinkhorn`.
        n_samples: how many to draw for each matrix.
        noise_scale: 0 or more. With 0, nothing is drawn.
        hard: give the exact maximum-weight matching of the noisy scores, as a 0/1 matrix with
            min(r, c) ones, and the soft sample's gradient. A matrix that has none gives NaN.
        generator: the source of the noise's key, on the device of `scores`.

    Returns:
        (n_samples, ..., r, c), in the dtype of `scores`.
    """
    check_dense({"scores": scores}, {})
    problem = _problem(scores, sizes, n_samples, tau, n_iters, noise_scale, hard)
    checks.check_generator(generator, scores)
    key = draw_key(scores.device, generator) if noise_scale > 0 else None
    return SINKHORN(problem._replace(key=key), backend)[0].view(n_samples, *scores.shape)


def keyed_gumbel_sinkhorn(
    scores: Tensor, key: Tensor, n_samples: int, tau: Tensor, hard: bool, backend: str | None = None
) -> Tensor:
    """`gumbel_sinkhorn` of (M, n, n) scores, with a key from `draw_key`."""
    problem = _problem(scores, None, n_samples, tau, N_ITERS, 1.0, hard)
    return SINKHORN(problem._replace(key=key), backend)[0]


def _problem(
    scores: Tensor,
    sizes: Sizes,
    n_samples: int,
    tau: Any,
    n_iters: int,
    noise_scale: float,
    hard: bool,
) -> Problem:
    """Checks what the conversion to a problem would otherwise hide."""
    tau_tensor, tau = (tau, 1.0) if isinstance(tau, Tensor) else (None, tau)
    checks.check_scores(scores)
    checks.check_options(n_samples, tau, n_iters, noise_scale)
    shape = scores.shape
    matrices = scores if len(shape) == 3 else scores.reshape(math.prod(shape[:-2]), *shape[-2:])
    rows, columns = ragged.split(sizes, scores)
    options = float(tau), int(n_iters), float(noise_scale), bool(hard)
    return Problem(matrices, None, None, rows, columns, None, tau_tensor, n_samples, *options)
