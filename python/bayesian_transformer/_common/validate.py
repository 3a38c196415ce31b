"""Checks of users' arguments."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor


def count(name: str, value: Any, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if int(value) < lowest:
        raise ValueError(f"{name} is {value}; expected {lowest} or more")
    return int(value)


def number(name: str, value: Any, lowest: float, highest: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not lowest <= float(value) <= highest:
        raise ValueError(f"{name} is {value}; expected a number from {lowest} to {highest}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if not 0 < number(name, value, -math.inf) < math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number above 0")
    return float(value)


def is_readable(x: Tensor) -> bool:
    """Whether a check may look at the values: that would stall a GPU, and tracing cannot do it."""
    return x.is_cpu and not torch.compiler.is_compiling()


def is_detached(x: Tensor) -> bool:
    """Whether gradients are off although `x` requires them, as under reentrant checkpointing."""
    return x.requires_grad and not torch.is_grad_enabled() and not torch.compiler.is_compiling()
