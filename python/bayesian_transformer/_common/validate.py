"""Checks of users' arguments."""

import contextlib
import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._private import limits


def count(name: str, value: Any, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if int(value) < lowest:
        raise ValueError(f"{name} is {value}; expected {lowest} or more")
    limits.check(name, int(value))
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


def widest(x: Tensor) -> torch.dtype:
    """The widest dtype that a value beside x can have. Apple's GPUs lack float64."""
    return torch.float32 if x.is_mps else torch.float64


def peek(x: Tensor) -> Any:
    """A readable tensor's value, or None where vmap hides it."""
    with contextlib.suppress(RuntimeError):
        return x.tolist()
    return None


def refuse(value: Tensor, wrong: Callable[[Any], Any], message: str) -> None:
    """Refuses a 0-d value that is `wrong`. A GPU or a traced graph asserts, and does not wait."""
    if is_readable(value):
        if (found := peek(value)) is not None and wrong(found):
            raise ValueError(message)
    elif not torch._C._are_functorch_transforms_active():
        torch._assert_async(~wrong(value), message)


def stored_positive(state: dict[str, Any], key: str, name: str) -> None:
    """A state dict's scalar."""
    stored = state.get(key)
    if isinstance(stored, Tensor) and stored.numel() == 1 and not stored.is_meta:
        positive(f"the saved {name}", stored.item())


def is_traced() -> bool:
    return torch.compiler.is_compiling()


def is_detached(layer: nn.Module, x: Tensor) -> bool:
    """Whether a gradient may be due, but an autograd function is running the layer.

    That is how a reentrant checkpoint runs it the first time.
    """
    if torch.is_grad_enabled() or is_traced() or not (layer.training or x.requires_grad):
        return False
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def may_be_repeated(layer: nn.Module, x: Tensor) -> bool:
    """Whether a checkpoint's backward pass may run this call again."""
    return not is_traced() and (torch.is_grad_enabled() or is_detached(layer, x))
