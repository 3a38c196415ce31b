"""For values that must move by whole units, where other weights move by thousandths."""

from typing import Any

import torch
from torch import Tensor


class _InUnits(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(parameter: Tensor, unit: float) -> Tensor:
        return parameter * unit

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.unit = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.unit, None


def from_units(parameter: Tensor, unit: float) -> Tensor:
    """`parameter * unit`, where the parameter gets the value's gradient over the unit.

    Adam ignores a gradient's scale, so the value moves `unit` times as fast. SGD moves it as if it
    were the parameter: the true gradient would make that `unit` squared times as fast.
    """
    if torch.is_grad_enabled() and parameter.requires_grad:
        return _InUnits.apply(parameter, unit)
    return parameter * unit
