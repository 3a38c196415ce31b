"""The SIMD solver in csrc/assignment/cpu/."""

import torch
from torch import Tensor

from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.native import view

DEVICE = "cpu"
DTYPES = (torch.float32, torch.float64)
LIBRARY = build.Library.simd("assignment")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def solve(cost: Tensor, maximize: bool, out: Tensor) -> None:
    native.call(build.load(LIBRARY), "solve", *cost.shape, view(cost), maximize, view(out))
