"""The SIMD solver in csrc/assignment/cpu/."""

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.problem import Problem
from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.native import view

DEVICE = "cpu"
DTYPES = (torch.float32, torch.float64)
LIBRARY = build.Library.simd("assignment")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def solve(p: Problem, out: Tensor) -> bool:
    tensors = view(p.cost), view(p.sizes), view(p.column_sizes)
    options = p.maximize, p.gate, p.unsolved
    return native.call(build.load(LIBRARY), "solve", *p.cost.shape, *tensors, *options, view(out))
