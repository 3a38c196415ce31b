"""The definition, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._ops.linear.tokens import zero_padding
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold, philox


def run(p: Problem) -> Tensor:
    x = normalised(p, zero_padding(p.input, p.mask))
    x = functional.linear(dropout(x, p.input_dropout_p, p.dropout_key, 0), p.weight, p.bias)
    x = x.relu() if p.relu else functional.gelu(x) if p.gelu else x
    x = dropout(x, p.dropout_p, p.dropout_key, stream=1)
    if p.residual is not None:
        x = x + zero_padding(p.residual, p.mask)
    if p.norm_weight is not None:
        x = functional.layer_norm(x, x.shape[-1:], p.norm_weight, p.norm_bias, p.eps)
    return zero_padding(x, p.mask)


def normalised(p: Problem, x: Tensor) -> Tensor:
    """By the input's norm, if there is one."""
    if p.input_norm_weight is None:
        return x
    return functional.layer_norm(x, x.shape[-1:], p.input_norm_weight, p.input_norm_bias, p.eps)


def dropout(x: Tensor, p: float, key: Tensor | None, stream: int) -> Tensor:
    """With the bits that csrc/linear/cpu/dropout.h describes."""
    if key is None or p == 0:
        return x
    width = x.shape[-1]
    groups = (width + 127) // 128
    row = torch.arange(x.numel() // width, device=x.device).view(-1, 1, 1)
    counter = torch.arange(groups * 16, device=x.device).view(groups, 16)
    words = philox(key, counter, row & 0xFFFFFFFF, row >> 32, torch.full_like(row, stream))
    fields = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(3)  # (rows, groups, 16, 8)
    bits = fields.transpose(2, 3).flatten(1)[:, :width].reshape(x.shape)
    return torch.where(bits >= dropout_threshold(p), x * dropout_scale(p), 0)
