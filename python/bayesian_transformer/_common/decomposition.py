"""Split the uncertainty of an averaged prediction by its source."""

import torch
from torch import Tensor


def decompose_uncertainty(probs: Tensor, dim: int = -2) -> dict[str, Tensor]:
    """Entropies in nats, in at least fp32, of `probs` with passes on `dim` and classes last.

    `total` is the entropy of the mean, `aleatoric` the mean entropy, and `epistemic` their
    difference: the mutual information between the class and the pass. Both axes are removed.
    """
    if not -probs.ndim <= dim < probs.ndim or dim % probs.ndim == probs.ndim - 1:
        raise ValueError(
            f"dim must be an axis of probs before the last, got {dim} for {tuple(probs.shape)}"
        )
    if probs.shape[dim] == 0:
        raise ValueError(f"probs must hold at least one pass, got shape {tuple(probs.shape)}")
    probs = probs.movedim(dim, -2).to(torch.promote_types(probs.dtype, torch.float32))
    total = _entropy(probs.mean(-2))
    aleatoric = _entropy(probs).mean(-1)
    epistemic = (total - aleatoric).clamp_min(0)  # Only rounding can make it negative.
    return {"total": total, "epistemic": epistemic, "aleatoric": aleatoric}


def _entropy(probs: Tensor) -> Tensor:
    # The floor keeps the value and the gradient finite at a probability of 0.
    return (probs * -probs.clamp_min(torch.finfo(probs.dtype).tiny).log()).sum(-1)
