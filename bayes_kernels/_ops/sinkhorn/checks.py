"""Refuses bad arguments before any backend sees them."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime import limits
from bayes_kernels._runtime import sizes as ragged
from bayes_kernels._runtime.checks import (
    FLOATS,
    REAL,
    bad_shape,
    check_count,
    check_devices,
    check_dtype,
    check_key,
    check_tensor,
)
from bayes_kernels._runtime.library import define_op


def checked(p: Problem) -> Problem:
    """The sizes keep their shape, by which `check_values` names a bad one."""
    check_devices(p)
    check_scores(p.scores)
    if p.scores.dim() != 3:
        raise bad_shape("scores", p.scores, "(M, r, c)")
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
    if p.has_plan_options() or p.col_sums is not None:
        _check_plan_options(p)
    if p.sizes is None and p.column_sizes is None:
        return p
    sizes, column_sizes = ragged.checked(p.sizes, p.column_sizes, p.scores.shape[0])
    return p._replace(sizes=sizes, column_sizes=column_sizes)


def _check_plan_options(p: Problem) -> None:
    if p.n_samples != 1 or p.hard or p.key is not None:
        raise ValueError("sums, log, tol and return_error need one soft sample, with no noise")
    if (p.row_sums is None) != (p.col_sums is None):
        raise ValueError("one of row_sums and col_sums is missing; expected both or neither")
    count, r, c = p.scores.shape
    dtypes = (torch.promote_types(p.scores.dtype, torch.float32),)
    check_tensor("row_sums", p.row_sums, dtypes, (count, r))
    check_tensor("col_sums", p.col_sums, dtypes, (count, c))
    check_tol(p.tol)


def check_scores(scores: Tensor) -> None:
    check_dtype("scores", scores, FLOATS)
    shape = scores.shape
    if len(shape) < 2:
        raise bad_shape("scores", scores, "matrices (..., r, c)")
    sides = shape[-2] > limits.SIDE or shape[-1] > limits.SIDE
    if sides or math.prod(shape[:-2]) > limits.MATRICES:
        raise bad_shape("scores", scores, "under 2**31 matrices, with r, c <= 2**30")


def check_tol(tol: float | None) -> None:
    if tol is None:
        return
    if isinstance(tol, bool) or not isinstance(tol, REAL) or not 0 <= float(tol) < math.inf:
        raise ValueError(f"tol is {tol!r}; expected a finite number, 0 or more, or None")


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


def check_values(p: Problem) -> None:
    """A GPU is not waited for."""
    _check_tau_value(p.tau_tensor)
    ragged.check_values(p.sizes, p.column_sizes, *p.scores.shape[1:])


def inside(p: Problem) -> tuple[Tensor, Tensor] | None:
    """Which rows and columns take part, in the shape of the sizes, whose values it checks."""
    if p.sizes is None:
        return None
    r, c = p.scores.shape[1:]
    return ragged.inside(_checked_sizes(p.sizes, p.column_sizes, r, c), p.column_sizes, r, c)


def _check_tau_value(tau: Tensor | None) -> None:
    if tau is not None and tau.is_cpu:
        _check_tau(tau.item())


def _check_sizes(sizes: Tensor, column_sizes: Tensor | None, r: int, c: int) -> Tensor:
    ragged.check_values(sizes, column_sizes, r, c)
    return sizes.clone()


def _is_valid_tau(tau: Tensor) -> Tensor:
    _check_tau_value(tau)
    return (tau > 0) & (tau < math.inf)


# Ops, so that plain PyTorch checks values under torch.compile and vmap too.
_checked_sizes = define_op(
    "bayes_kernels::checked_sizes",
    "(Tensor sizes, Tensor? column_sizes, SymInt r, SymInt c) -> Tensor",
    _check_sizes,
    lambda sizes, *rest: torch.empty_like(sizes),
)
is_valid_tau = define_op(
    "bayes_kernels::is_valid_tau",
    "(Tensor tau) -> Tensor",
    _is_valid_tau,
    lambda tau: torch.empty_like(tau, dtype=torch.bool),
)
