"""The SIMD solver in csrc/assignment/."""

import torch
from torch import Tensor

from bayes_kernels import _build, _native
from bayes_kernels._native import view

DEVICE = "cpu"
DTYPES = (torch.float32, torch.float64)
LIBRARY = _build.Library.simd("assignment")


def why_missing() -> str | None:
    return _build.why_missing(LIBRARY)


def solve(cost: Tensor, maximize: bool, out: Tensor) -> None:
    module = _build.load(LIBRARY)
    module.solve(
        *cost.shape, view(cost), maximize, view(out), _native.isa(module), _native.threads()
    )
