"""Max pooling over tokens."""

import torch
from torch import Tensor


def token_peaks(x: Tensor, real: Tensor | None) -> Tensor:
    """(B, n, c) to (B, c): each feature's maximum over real tokens, and at least 0."""
    if x.shape[1] == 0:
        return x.sum(1)
    if real is not None:
        x = torch.where(real.unsqueeze(2), x, 0)
    # amax is the faster forward, max the faster backward.
    return (x.max(1).values if x.requires_grad else x.amax(1)).relu()
