"""The function that the layers call."""

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_kernels._ops.pooled_passes.op import POOLED_PASSES
from bayes_kernels._ops.pooled_passes.problem import Problem


class PooledPasses(NamedTuple):
    """The first three are (B, n, d), with zeros at padding."""

    mean: Tensor  # over the passes
    variance: Tensor
    tokens: Tensor  # norm(residual + projection(mean))
    peaks: Tensor  # (B, 1 + k, out): `pooled_linear` of those tokens, and then of each pass's


@torch.no_grad()
def pooled_passes(problem: Problem, backend: str | None = None) -> PooledPasses:
    return PooledPasses(*POOLED_PASSES(problem, backend))
