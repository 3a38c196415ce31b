"""The Triton solver, which needs no nvcc. Triton is imported on the first call."""

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.problem import Problem
from bayes_kernels._runtime import tuning
from bayes_kernels._runtime.triton import DEVICE, next_power_of_two, on_device_of, why_missing

__all__ = ["DEVICE", "DTYPES", "solve", "why_missing"]

DTYPES = (torch.float32, torch.float64)
MOST_COLUMNS = 2**15  # a row and a column share a word
# Above this the vectors outgrow a few warps' registers, and the CUDA solver is the better one.
LARGE = 1024


def solve(p: Problem, out: Tensor) -> None:
    from bayes_kernels._ops.assignment.triton.kernel import assignment

    key, turned = tuning_key(max(p.cost.shape[1:])), p.cost.shape[1] > p.cost.shape[2]
    cost, sizes = p.wide_cost(), (p.sizes, p.column_sizes)
    if turned and p.column_sizes is not None:
        sizes = p.column_sizes, p.sizes
    count, rows, columns = cost.shape
    arguments = (
        *(cost, *cost.stride()[:2], -1.0 if p.maximize else 1.0, p.gate or 0.0, *sizes, out),
        *(rows, columns, int(turned), p.unsolved, p.gate is not None, key.size),
    )
    with on_device_of(cost):
        tuning.launch(key, cost, lambda tiles: assignment[(count,)](*arguments, **tiles.options()))


def tuning_key(columns: int) -> tuning.Key:
    """Its size is that of the solver's vectors."""
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"backend 'triton' does not support matchings of {columns} columns; its limit is "
            f"{MOST_COLUMNS:,}. Use backend='cuda'."
        )
    return tuning.Key("assignment", max(next_power_of_two(columns), 32))
