"""The definition, in plain PyTorch."""

import torch
from torch import Tensor

from bayes_kernels._ops.pooled.reference import token_peaks
from bayes_kernels._ops.summary.problem import VARIANCE_FLOOR, Problem


def run(p: Problem) -> tuple[Tensor, ...]:
    dtype, n = p.variance.dtype, p.tokens()
    count = max(n, 1) if p.mask is None else p.mask.sum(1, keepdim=True).clamp(min=1)
    mean, variance = p.mean.sum(1, dtype=dtype) / count, p.variance.sum(1) / count
    moments = torch.cat([mean, (variance + VARIANCE_FLOOR).sqrt()], dim=1)
    by_token = p.variance.mean(2) if p.by_token is None else p.by_token.sum(2) / mean.shape[1]
    return moments, token_peaks(p.features).to(dtype), variance.mean(1), by_token
