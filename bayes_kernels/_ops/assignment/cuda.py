"""The solver in csrc/assignment/cuda/: one launch, with a block of threads for each matrix."""

import torch
from torch import Tensor

from bayes_kernels._runtime import cuda
from bayes_kernels._runtime.native import view

DEVICE = "cuda"
DTYPES = (torch.float32, torch.float64)


def why_missing() -> str | None:
    return cuda.why_missing("assignment")


def is_built() -> bool:
    return cuda.is_built("assignment")


def solve(cost: Tensor, maximize: bool, out: Tensor) -> None:
    """Fills in (M, r) columns for (M, r, c) costs."""
    # Threads read a row side by side, many times over.
    cost = cost if cost.stride(2) == 1 else cost.contiguous()
    cuda.launch("assignment", "solve", cost, view(cost), maximize, view(out))
