"""What the launchers share."""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._ops.sinkhorn.triton.tiles import LARGEST_INVERSE_TAU, Strided
from bayes_kernels._runtime import tuning
from bayes_kernels._runtime.triton import ceil_div

PHILOX_ROWS = 4  # one counter serves this many rows


def strided(x: Tensor) -> Strided:
    """Without an axis of samples, they all have the same matrices."""
    return Strided(x, *x.stride()) if x.dim() == 4 else Strided(x, 0, *x.stride())


def temperature(p: Problem) -> tuple[float, Tensor | None]:
    """A kernel's `inverse_tau` and `tau`."""
    return min(1 / p.tau, LARGEST_INVERSE_TAU), p.tau_tensor


def run_tuned(kernel: Any, key: tuning.Key, p: Problem, *arguments: Any) -> None:
    tuning.launch(key, p.scores, lambda tiles: kernel(*arguments, **tiles.options()))


def floats(p: Problem, *shape: int) -> Tensor:
    return p.scores.new_empty(shape, dtype=torch.float32)


def in_fp32(p: Problem, out: Tensor) -> Tensor:
    """Room for the noisy scores of hard samples: the result itself, if that will do."""
    return out if out.dtype == torch.float32 else floats(p, *out.shape)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
