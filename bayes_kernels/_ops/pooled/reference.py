"""The definition, in plain PyTorch."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bayes_kernels._ops.linear.tokens import map_tokens
from bayes_kernels._ops.pooled.problem import Problem


def run(p: Problem) -> Tensor:
    linear = partial(functional.linear, weight=p.weight, bias=p.bias)
    return token_peaks(map_tokens(linear, p.mask, p.input))


def token_peaks(x: Tensor) -> Tensor:
    """(B, n, c), with zeros at padding, to (B, c): each feature's maximum, and at least 0."""
    n = x.shape[1]
    if n == 0:
        return x.sum(1)
    if x.requires_grad:  # amax is the faster forward, max the faster backward
        return x.max(1).values.relu()
    if x.is_cpu and not torch.compiler.is_compiling() and n >= 32:
        # There amax is slow down long columns, so eight runs of tokens are first laid together.
        folded = x[:, : n // 8 * 8].unflatten(1, (8, -1)).amax(1)
        x = torch.cat([folded, x[:, n // 8 * 8 :]], dim=1) if n % 8 else folded
    return x.amax(1).relu()
