"""Refuses bad arguments, and costs that have no solution."""

import math

import torch
from torch import Tensor

from bayes_kernels._runtime import limits
from bayes_kernels._runtime.checks import bad_shape, check_dtype


def check_cost(cost: Tensor) -> None:
    check_dtype("cost", cost, (torch.float32, torch.float64))
    if cost.dim() < 2 or cost.shape[-2] > limits.SIDE or cost.shape[-1] > limits.SIDE:
        raise bad_shape("cost", cost, "(..., r, c) with r, c <= 2**30")


def check_solved(cost: Tensor, maximize: bool, first_match: Tensor) -> None:
    """Names the first item whose `first_match` is -1, and the cause. On a GPU, it waits."""
    if int(first_match.min()) >= 0:
        return
    index = (first_match < 0).view(cost.shape[:-2]).nonzero()[0].tolist()
    item, name = cost[tuple(index)], f"cost{index or ''}"
    forbidden = -math.inf if maximize else math.inf
    for wrong, value in ((item.isnan(), math.nan), (item == -forbidden, -forbidden)):
        if wrong.any():
            raise ValueError(
                f"{name} holds {value}; expected finite costs, or {forbidden} for a forbidden pair"
            )
    raise ValueError(
        f"{name} is infeasible; expected some matching of {min(item.shape)} pairs "
        f"that avoids every {forbidden}"
    )
