"""Refuses bad arguments before any backend sees them."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime import limits
from bayes_kernels._runtime.checks import (
    FLOATS,
    INTEGERS,
    REAL,
    bad_shape,
    check_count,
    check_devices,
    check_dtype,
    check_key,
)
from bayes_kernels._runtime.library import define_op


def checked(p: Problem) -> Problem:
    """`sizes` keeps its shape, by which `check_values` names a bad one."""
    check_devices(p)
    check_scores(p.scores)
    if p.scores.dim() != 3:
        raise bad_shape("scores", p.scores, "(M, n, n)")
    check_options(p.n_samples, p.tau, p.n_iters, p.noise_scale)
    if p.n_samples > 1:
        limits.check(
            "n_samples * scores.numel()", p.n_samples * p.scores.numel(), limits.RESULT_ELEMENTS
        )
    check_key("key", p.key, p.noise_scale > 0)
    if p.tau_tensor is not None:
        check_dtype("tau", p.tau_tensor, FLOATS)
        if p.tau_tensor.dim():
            raise bad_shape("tau", p.tau_tensor, "(): one temperature")
    if p.sizes is None:
        return p
    check_dtype("sizes", p.sizes, INTEGERS)
    if p.sizes.numel() != p.scores.shape[0] or p.hard:
        raise bad_shape("sizes", p.sizes, "one for each matrix, and soft samples")
    return p._replace(sizes=p.sizes.long())


def check_scores(scores: Tensor) -> None:
    check_dtype("scores", scores, FLOATS)
    shape = scores.shape
    if len(shape) < 2 or shape[-2] != shape[-1]:
        raise bad_shape("scores", scores, "square matrices (..., n, n)")
    if shape[-1] > limits.SIDE or math.prod(shape[:-2]) > limits.MATRICES:
        raise bad_shape("scores", scores, "under 2**31 matrices, with n <= 2**30")


def check_options(n_samples: int, tau: float, n_iters: int, noise_scale: float) -> None:
    check_count("n_samples", n_samples, lowest=0)
    check_count("n_iters", n_iters, lowest=1)
    _check_tau(tau)
    if not isinstance(noise_scale, REAL) or not 0 <= float(noise_scale) < math.inf:
        raise ValueError(f"noise_scale is {noise_scale!r}; expected a finite number, 0 or more")


def _check_tau(tau: float) -> None:
    if not isinstance(tau, REAL) or not 0 < float(tau) < math.inf:
        raise ValueError(f"tau is {tau!r}; expected a finite number above 0")


def check_generator(generator: torch.Generator | None, scores: Tensor) -> None:
    if generator is None:
        return
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is {generator!r}; expected a torch.Generator or None")
    if generator.device.type != scores.device.type:
        raise ValueError(
            f"generator is on {generator.device}; expected {scores.device}, as for scores"
        )


def check_values(sizes: Tensor | None, tau: Tensor | None, n: int) -> None:
    """A GPU is not waited for."""
    if tau is not None and tau.is_cpu:
        _check_tau(tau.item())
    if sizes is not None and sizes.is_cpu and (wrong := (sizes < 0) | (sizes > n)).any():
        index = wrong.nonzero()[0].tolist()
        raise ValueError(f"sizes{index or ''} is {int(sizes[tuple(index)])}; expected 0 to {n}")


def _checked_sizes(sizes: Tensor, n: int) -> Tensor:
    check_values(sizes, None, n)
    return sizes.clone()


def _is_valid_tau(tau: Tensor) -> Tensor:
    check_values(None, tau, 0)
    return (tau > 0) & (tau < math.inf)


# Ops, so that the reference checks values under torch.compile and vmap too.
checked_sizes = define_op(
    "bayes_kernels::checked_sizes",
    "(Tensor sizes, SymInt n) -> Tensor",
    _checked_sizes,
    lambda sizes, n: torch.empty_like(sizes),
)
is_valid_tau = define_op(
    "bayes_kernels::is_valid_tau",
    "(Tensor tau) -> Tensor",
    _is_valid_tau,
    lambda tau: torch.empty_like(tau, dtype=torch.bool),
)
