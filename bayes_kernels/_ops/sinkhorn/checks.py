"""Refuses bad arguments before any backend sees them."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.checks import FLOATS, INTEGERS, MAX_SIDE, check_tensor
from bayes_kernels._runtime.library import define_op

_MAX_COUNT = 2**31 - 1  # matrices and samples are numbered by words of the random counter


def check_scores(scores: Tensor) -> None:
    check_tensor("scores", scores, FLOATS)
    shape = scores.shape
    if len(shape) < 2 or shape[-2] != shape[-1]:
        raise ValueError(f"scores has shape {tuple(shape)}; expected square matrices (..., n, n)")
    if shape[-1] > MAX_SIDE or math.prod(shape[:-2]) > _MAX_COUNT:
        raise ValueError(
            f"scores has shape {tuple(shape)}; expected under 2**31 matrices, with n <= 2**30"
        )


def check_sizes(sizes: Tensor, scores: Tensor) -> None:
    check_tensor("sizes", sizes, INTEGERS)
    if sizes.device != scores.device:
        raise ValueError(f"sizes is on {sizes.device}; expected {scores.device}, as for scores")
    if sizes.shape != scores.shape[:-2]:
        raise ValueError(
            f"sizes has shape {tuple(sizes.shape)}; expected {tuple(scores.shape[:-2])}, "
            "one for each matrix"
        )


def check_count(name: str, value: int, lowest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (Integral, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not lowest <= value <= _MAX_COUNT:
        raise ValueError(f"{name} is {value!r}; expected an integer from {lowest} to 2**31 - 1")


def check_tau(tau: float) -> None:
    if not isinstance(tau, Real) or not 0 < float(tau) < math.inf:
        raise ValueError(f"tau is {tau!r}; expected a finite number above 0")


def check_noise(noise_scale: float, generator: torch.Generator | None, scores: Tensor) -> None:
    if not isinstance(noise_scale, Real) or not 0 <= float(noise_scale) < math.inf:
        raise ValueError(f"noise_scale is {noise_scale!r}; expected a finite number, 0 or more")
    if generator is None:
        return
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is {generator!r}; expected a torch.Generator or None")
    if generator.device.type != scores.device.type:
        raise ValueError(
            f"generator is on {generator.device}; expected {scores.device}, as for scores"
        )


def _checked_sizes(sizes: Tensor, n: int) -> Tensor:
    if sizes.is_cpu and (wrong := (sizes < 0) | (sizes > n)).any():
        index = wrong.nonzero()[0].tolist()
        raise ValueError(f"sizes{index or ''} is {int(sizes[tuple(index)])}; expected 0 to {n}")
    return sizes.clone()


# An op, so that values are checked under torch.compile and vmap too. A GPU is not waited for.
checked_sizes = define_op(
    "checked_sizes",
    "(Tensor sizes, SymInt n) -> Tensor",
    _checked_sizes,
    lambda sizes, n: torch.empty_like(sizes),
)
