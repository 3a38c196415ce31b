"""PyTorch's own products and dropout, for what the fused kernels do not suit.

Its dropout takes its masks from torch's generator: Philox in PyTorch is a hundred calls.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._ops.linear.reference import normalised
from bayes_kernels._ops.linear.tokens import map_tokens


def run(p: Problem) -> Tensor:
    return map_tokens(partial(_rows, p), p.mask, p.input, p.residual)


def _rows(p: Problem, x: Tensor, residual: Tensor | None) -> Tensor:
    x = functional.linear(_dropout(normalised(p, x), p.input_dropout_p), p.weight, p.bias)
    if p.relu:  # in place saves a layer's largest allocation
        x = x.relu() if torch.is_grad_enabled() else x.relu_()
    x = _dropout(functional.gelu(x) if p.gelu else x, p.dropout_p)
    x = x if residual is None else residual + x
    if p.norm_weight is None:
        return x
    return functional.layer_norm(x, x.shape[-1:], p.norm_weight, p.norm_bias, p.eps)


def _dropout(x: Tensor, p: float) -> Tensor:
    return functional.dropout(x, p) if p else x
