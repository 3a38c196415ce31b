"""Refusals that several ops share. Each names the argument, what it is, and what is expected."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._runtime import limits

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
REAL = (float, Real)  # the first is many times faster to test for


def check_dense(required: Mapping[str, Any], optional: Mapping[str, Any]) -> None:
    """The one check that comes before an op's schema, whose own message would name nothing."""
    for name, x in (*required.items(), *optional.items()):
        if not isinstance(x, Tensor):
            if x is not None or name in required:
                raise TypeError(f"{name} is a {type(x).__name__}; expected a tensor")
        elif x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} is sparse or nested; expected a dense tensor")


def check_devices(p: Any) -> None:
    """Every tensor of a problem is dense, and where its first is."""
    device = p[0].device
    for name, x in zip(p._fields, p, strict=True):
        if isinstance(x, Tensor) and (x.device != device or x.layout != torch.strided):
            check_dense({name: x}, {})
            raise ValueError(f"{name} is on {x.device}; expected {device}, as for {p._fields[0]}")


def check_dtype(name: str, x: Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    if x.dtype not in allowed:
        expected = " or ".join(dict.fromkeys(map(str, allowed)))
        raise TypeError(f"{name} has dtype {x.dtype}; expected {expected}")


def check_tensor(
    name: str, x: Tensor | None, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]
) -> None:
    """An optional tensor may be None."""
    if x is not None:
        check_dtype(name, x, dtypes)
        if x.shape != shape:
            raise bad_shape(name, x, shape)


def bad_shape(name: str, x: Tensor, expected: object) -> ValueError:
    return ValueError(f"{name} has shape {tuple(x.shape)}; expected {expected}")


def check_count(name: str, value: int, lowest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if value < lowest:
        raise ValueError(f"{name} is {value!r}; expected an integer of {lowest} or more")
    limits.check(name, value)


def check_key(name: str, key: Tensor | None, needed: bool) -> None:
    """A Philox key, which is there exactly when something is drawn."""
    if (key is not None) != needed:
        raise ValueError(f"{name} is {'missing' if needed else 'given, but nothing is drawn'}")
    check_tensor(name, key, (torch.int64,), (2,))
