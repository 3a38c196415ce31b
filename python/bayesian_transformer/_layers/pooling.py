"""Max pooling over tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from bayesian_transformer._layers.stage import Stage

_TOKENS_AT_ONCE = 1024  # so that their features are still in cache when they are pooled


def token_peaks(x: Tensor, real: Tensor | None) -> Tensor:
    """(B, n, c) to (B, c): each feature's maximum over real tokens, and at least 0."""
    if x.shape[1] == 0:
        return x.sum(1)
    if real is not None:
        x = torch.where(real.unsqueeze(2), x, 0)
    # amax is the faster forward, max the faster backward.
    return (x.max(1).values if x.requires_grad else x.amax(1)).relu()


def linear_peaks(linear: Any, x: Tensor, real: Tensor | None) -> Tensor:
    """`token_peaks(linear(x), real)`, without keeping the features.

    One token wins each feature, so only those products are differentiated.
    """
    stage, (batch, n, _) = Stage(linear), x.shape
    # A traced loop over the pieces would be fixed to one shape, and `_Winners` has no forward mode.
    plain = torch.compiler.is_compiling() or forward_ad._current_level >= 0
    if plain or not stage.fuses(x) or not x.numel():
        return token_peaks(stage(x, real), real)
    step = max(_TOKENS_AT_ONCE // n, 1)
    pieces = (  # zero at padding
        stage(x[at : at + step], None if real is None else real[at : at + step])
        for at in range(0, batch, step)
    )
    if not torch.is_grad_enabled():
        return torch.cat([piece.amax(1) for piece in pieces]).relu()
    with torch.no_grad():
        peaks, winners = map(torch.cat, zip(*map(_peaks_and_winners, pieces), strict=True))
    rows = winners + n * torch.arange(batch, device=x.device).unsqueeze(1)
    peaks = _Winners.apply(x.flatten(0, 1), linear.weight, linear.bias, peaks, rows)
    return peaks.relu()


def _peaks_and_winners(features: Tensor) -> tuple[Tensor, Tensor]:
    """`features.max(1)`, in steps that PyTorch vectorises. It overwrites `features`."""
    peaks = features.amax(1, keepdim=True)
    index = torch.arange(features.shape[1], dtype=features.dtype, device=features.device)
    return peaks.squeeze(1), features.eq_(peaks).mul_(index.unsqueeze(1)).amax(1).long()


class _Winners(torch.autograd.Function):
    """Gives `peaks[b, c]` the gradient of `x[rows[b, c]] @ weight[c] + bias[c]`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Any, peaks: Tensor, rows: Tensor) -> Tensor:
        return peaks.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], inputs[1], inputs[4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rows = ctx.saved_tensors
        weighted_sums = partial(nn.functional.embedding_bag, mode="sum")
        by_row, order = rows.flatten().sort(stable=True)
        starts = torch.searchsorted(by_row, torch.arange(len(x), device=x.device))
        factors = grad.flatten()[order]
        grad_x = weighted_sums(order % len(weight), weight, starts, per_sample_weights=factors)
        grad_weight = weighted_sums(rows.T, x, per_sample_weights=grad.T)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, None, None
