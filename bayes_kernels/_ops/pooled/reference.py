"""The definition, in plain PyTorch."""

from functools import partial

from torch import Tensor
from torch.nn import functional

from bayes_kernels._ops.linear.tokens import map_tokens
from bayes_kernels._ops.pooled.problem import Problem


def run(p: Problem) -> Tensor:
    linear = partial(functional.linear, weight=p.weight, bias=p.bias)
    return token_peaks(map_tokens(linear, p.mask, p.input))


def token_peaks(x: Tensor) -> Tensor:
    """(B, n, c), with zeros at padding, to (B, c): each feature's maximum, and at least 0."""
    if x.shape[1] == 0:
        return x.sum(1)
    if x.requires_grad:  # amax is the faster forward, max the faster backward
        return x.max(1).values.relu()
    return x.amax(1).relu()
