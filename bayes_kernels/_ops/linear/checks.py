"""Refuses what the kernels must not see."""

import math
from typing import Any

import torch

from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime.checks import (
    FLOATS,
    REAL,
    bad_shape,
    check_devices,
    check_dtype,
    check_key,
    check_tensor,
)


def checked(p: Problem, mixed: bool) -> Problem:
    mixed |= p.dtype is not None
    check_linear(p, mixed)
    rows, out = p.input.shape[:-1], p.weight.shape[0]
    for name, shape in (("residual", (*rows, out)), ("norm_weight", (out,)), ("norm_bias", (out,))):
        _check_like_input(p, name, shape, mixed)
    for name in ("input_norm_weight", "input_norm_bias"):
        _check_like_input(p, name, (p.weight.shape[1],), mixed)
    if p.dtype is not None:
        check_tensor("bias", p.bias, (p.weight.dtype,), (out,))
        check_tensor("residual", p.residual, (p.dtype,), (*rows, out))
    check_options(p)
    check_key("dropout_key", p.dropout_key, p.input_dropout_p > 0 or p.dropout_p > 0)
    return p


def check_linear(p: Any, mixed: bool) -> None:
    """The `input`, `weight`, `bias` and `mask` of a problem."""
    check_devices(p)
    check_dtype("input", p.input, FLOATS)
    if p.weight.dim() != 2 or p.weight.numel() == 0:
        raise bad_shape("weight", p.weight, "(out, in), both at least 1")
    (out, width), rows = p.weight.shape, tuple(p.input.shape[:-1])
    for name, shape in (("input", (*rows, width)), ("weight", (out, width)), ("bias", (out,))):
        _check_like_input(p, name, shape, mixed)
    if p.mask is not None:
        check_dtype("mask", p.mask, (torch.bool,))
        if p.mask.shape != rows:
            raise bad_shape("mask", p.mask, rows)


def _check_like_input(p: Any, name: str, shape: tuple[int, ...], mixed: bool) -> None:
    if (x := getattr(p, name)) is not None:
        if x.shape != shape:
            raise bad_shape(name, x, shape)
        check_dtype(name, x, FLOATS if mixed else (p.input.dtype,))


def check_options(p: Problem) -> None:
    for name, highest in (("input_dropout_p", 1), ("dropout_p", 1), ("eps", math.inf)):
        value = getattr(p, name)
        if not isinstance(value, REAL):
            raise TypeError(f"{name} is {value!r}; expected a number")
        if not 0 <= float(value) <= highest:
            raise ValueError(f"{name} is {value}; expected a number from 0 to {highest}")
    if p.relu and p.gelu:
        raise ValueError("gelu is True; expected False, since relu is True")
    # The backward pass keeps one tensor: for the activation's slope, or for the norm.
    if (p.relu or p.gelu) and (p.residual is not None or p.norm_weight is not None):
        name = "relu" if p.relu else "gelu"
        raise ValueError(f"{name} is True; expected False with a residual or a norm_weight")
    for name in ("norm", "input_norm"):
        if getattr(p, f"{name}_bias") is not None and getattr(p, f"{name}_weight") is None:
            raise ValueError(f"{name}_weight is None; expected a tensor, since {name}_bias is one")
