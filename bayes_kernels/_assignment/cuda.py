"""The solver in csrc/cuda/: one launch, with a block of threads for each matrix."""

import torch

from bayes_kernels._cuda import solve, why_missing

__all__ = ["DEVICE", "DTYPES", "solve", "why_missing"]

DEVICE = "cuda"
DTYPES = (torch.float32, torch.float64)
