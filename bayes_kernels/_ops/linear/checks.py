"""Refuses what the kernels must not see."""

import math
from numbers import Real

import torch
from torch import Tensor

from bayes_kernels._ops.linear.problem import Problem

_OPTIONAL = ("bias", "residual", "norm_weight", "norm_bias", "mask")


def check_types(p: Problem) -> None:
    for name in ("input", "weight", *_OPTIONAL):
        x = getattr(p, name)
        if not isinstance(x, Tensor) and (x is not None or name not in _OPTIONAL):
            raise TypeError(f"{name} is a {type(x).__name__}; expected a tensor")
        if x is not None and (x.layout != torch.strided or x.is_nested):
            raise TypeError(f"{name} is sparse or nested; expected a dense tensor")


def check_tensors(p: Problem, autocast: bool) -> None:
    if not p.input.is_floating_point():
        raise TypeError(f"input has dtype {p.input.dtype}; expected a floating one")
    if p.weight.dim() != 2 or p.weight.numel() == 0:
        raise ValueError(
            f"weight has shape {tuple(p.weight.shape)}; expected (out, in), both at least 1"
        )
    (out, width), rows = p.weight.shape, p.input.shape[:-1]
    for name, x, shape in (
        ("input", p.input, (*rows, width)),
        ("weight", p.weight, (out, width)),
        ("bias", p.bias, (out,)),
        ("residual", p.residual, (*rows, out)),
        ("norm_weight", p.norm_weight, (out,)),
        ("norm_bias", p.norm_bias, (out,)),
        ("mask", p.mask, (*rows,)),
    ):
        if x is None:
            continue
        if x.shape != shape:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected {shape}")
        if x.device != p.input.device:
            raise ValueError(f"{name} is on {x.device}; expected input's device, {p.input.device}")
        dtype = torch.bool if name == "mask" else p.input.dtype
        if x.dtype != dtype and (name == "mask" or not autocast):
            raise TypeError(f"{name} has dtype {x.dtype}; expected {dtype}")


def check_options(p: Problem) -> None:
    for name, highest in (("input_dropout_p", 1), ("dropout_p", 1), ("eps", math.inf)):
        value = getattr(p, name)
        if not isinstance(value, Real):
            raise TypeError(f"{name} is {value!r}; expected a number")
        if not 0 <= float(value) <= highest:
            raise ValueError(f"{name} is {value}; expected a number from 0 to {highest}")
    # The backward pass reads the ReLU's slope off the result.
    if p.relu and (p.residual is not None or p.norm_weight is not None):
        raise ValueError("relu is True; expected False with a residual or a norm_weight")
    if p.norm_bias is not None and p.norm_weight is None:
        raise ValueError("norm_weight is None; expected a tensor, since there is a norm_bias")
