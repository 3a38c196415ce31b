"""Refuses bad arguments, and costs that have no solution."""

import math
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.problem import UNSOLVED, Problem
from bayes_kernels._runtime import limits, sizes
from bayes_kernels._runtime.checks import REAL, bad_shape, check_devices, check_dtype


def as_max_cost(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (*REAL, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"max_cost is a {type(value).__name__}; expected a Python number or None")
    try:
        return float(value)
    except OverflowError:
        raise ValueError("max_cost is beyond float64; expected a number in its range") from None


def checked(p: Problem) -> Problem:
    check_devices(p)
    check_dtype("cost", p.cost, (torch.float32, torch.float64))
    shape = p.cost.shape
    if len(shape) < 2 or shape[-2] > limits.SIDE or shape[-1] > limits.SIDE:
        raise bad_shape("cost", p.cost, "(..., r, c) with r, c <= 2**30")
    if p.gate is not None and not p.gate > -math.inf:
        raise ValueError(
            f"max_cost is {p.max_cost}; expected a finite number, or {_forbidden(p)} for as many "
            "pairs as possible"
        )
    if p.sizes is None and p.column_sizes is None:
        return p
    rows, columns = sizes.checked(p.sizes, p.column_sizes, math.prod(shape[:-2]))
    return p._replace(sizes=rows, column_sizes=columns)


def check_solved(p: Problem, out: Tensor) -> None:
    """Names the first item that has no solution, and the cause. On a GPU, it waits."""
    first = out[..., 0]
    if int(first.min()) != UNSOLVED:
        return
    index = (first == UNSOLVED).nonzero()[0].tolist()
    item, name, forbidden = _block(p, tuple(index)), f"cost{index or ''}", _forbidden(p)
    for wrong, value in ((item.isnan(), math.nan), (item == -forbidden, -forbidden)):
        if wrong.any():
            raise ValueError(
                f"{name} holds {value}; expected finite costs, or {forbidden} for a forbidden pair"
            )
    raise ValueError(
        f"{name} is infeasible; expected some matching of {min(item.shape)} pairs "
        f"that avoids every {forbidden}"
    )


def _forbidden(p: Problem) -> float:
    return -math.inf if p.maximize else math.inf


def _block(p: Problem, index: tuple[int, ...]) -> Tensor:
    item = p.cost[index]
    if p.sizes is None:
        return item
    masks = sizes.inside(p.sizes, p.column_sizes, *item.shape)
    rows, columns = (x.view(*p.cost.shape[:-2], -1)[index] for x in masks)
    return item[rows][:, columns]
