"""Refuses bad arguments, and costs that have no solution."""

import math

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
MAX_SIDE = 2**30  # kernels hold row and column indices in 32 bits


def check_tensor(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; expected a tensor")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected a dense tensor")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; expected {' or '.join(map(str, dtypes))}")


def check_cost(cost: Tensor) -> None:
    check_tensor("cost", cost, (*FLOATS, *INTEGERS, torch.bool))
    if cost.dim() < 2 or cost.shape[-2] > MAX_SIDE or cost.shape[-1] > MAX_SIDE:
        raise ValueError(
            f"cost has shape {tuple(cost.shape)}; expected (..., r, c) with r, c <= 2**30"
        )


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
