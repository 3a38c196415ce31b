"""The definition, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from bayes_kernels._ops.linear.tokens import zero_padding
from bayes_kernels._ops.pooled.reference import token_peaks
from bayes_kernels._ops.pooled_passes.problem import Problem


def run(p: Problem) -> tuple[Tensor, ...]:
    passes = zero_padding(p.passes, p.mask)
    wide = passes.to(torch.promote_types(passes.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, 0, correction=0) if wide.numel() else (wide[0], wide[0])
    mean = mean.to(passes.dtype)
    residual, *weights = (x.to(passes.dtype) for x in p[1:8])
    x = residual + functional.linear(torch.cat([mean[None], passes]), *weights[:2])
    x = functional.layer_norm(x, x.shape[-1:], weights[2], weights[3], p.eps)
    features = zero_padding(functional.linear(x, *weights[4:]), p.mask)
    peaks = token_peaks(features.flatten(0, 1)).unflatten(0, x.shape[:2]).transpose(0, 1)
    return mean, variance, zero_padding(x[0], p.mask), peaks.contiguous()
