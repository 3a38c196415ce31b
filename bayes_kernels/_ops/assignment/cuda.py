"""The solver in csrc/assignment/cuda/: one launch, with a block of threads for each matrix."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.problem import Problem
from bayes_kernels._runtime import cuda
from bayes_kernels._runtime.native import view

DEVICE = "cuda"
DTYPES = (torch.float32, torch.float64)


def why_missing() -> str | None:
    return cuda.why_missing("assignment")


def is_built() -> bool:
    return cuda.is_built("assignment")


def solve(p: Problem, out: Tensor) -> None:
    wide, turned = p.wide_cost(), p.cost.shape[1] > p.cost.shape[2]
    tensors = view(wide.mT if turned else wide), view(p.sizes), view(p.column_sizes)
    options = p.maximize, math.nan if p.gate is None else p.gate, p.unsolved
    cuda.launch("assignment", "solve", wide, *p.cost.shape[1:], *tensors, *options, view(out))
