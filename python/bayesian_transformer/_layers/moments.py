"""Means over passes and over tokens, in at least fp32."""

import torch
from torch import Tensor

from bayes_kernels._private import zero_padding


def pass_moments(passes: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the population variance over axis 1."""
    wide = passes.to(torch.promote_types(passes.dtype, torch.float32))
    spread = wide - wide[:, :1]  # exactly zero where the passes agree
    shift = spread.mean(1, keepdim=True)
    centred = spread - shift
    return (wide[:, 0] + shift[:, 0]).to(passes.dtype), (centred * centred).mean(1)


def token_mean(x: Tensor, real: Tensor | None) -> Tensor:
    """(B, n, c) to (B, c), over real tokens. Zero for a sample that has none."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if real is None:
        return x.sum(1, dtype=wide) / max(x.shape[1], 1)
    total = zero_padding(x, real).sum(1, dtype=wide)
    return total / real.sum(1, keepdim=True).clamp(min=1)
