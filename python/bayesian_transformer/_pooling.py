"""Max pooling over tokens."""

from typing import Any

import torch
from torch import Tensor

from bayesian_transformer._linear import Stage

_TOKENS_AT_ONCE = 1024  # so that their features are still in cache when they are pooled
_FEWEST_TOKENS = 64  # below this, the dense backward pass is the faster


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
    # A traced loop over the pieces would be fixed to one shape.
    if torch.compiler.is_compiling() or not stage.fuses(x) or n < _FEWEST_TOKENS or not batch:
        return token_peaks(stage(x, real), real)
    step = max(_TOKENS_AT_ONCE // n, 1)
    pieces = (  # zero at padding
        stage(x[at : at + step], None if real is None else real[at : at + step])
        for at in range(0, batch, step)
    )
    if not torch.is_grad_enabled():
        return torch.cat([piece.amax(1) for piece in pieces]).relu()
    with torch.no_grad():
        peaks, winners = map(torch.cat, zip(*(piece.max(1) for piece in pieces), strict=True))
    rows = winners + n * torch.arange(batch).unsqueeze(1)
    chosen = x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)
    again = (chosen * linear.weight).sum(2)
    return torch.where(peaks <= 0, 0, again if linear.bias is None else again + linear.bias)
