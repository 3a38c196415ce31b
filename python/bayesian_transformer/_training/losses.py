"""The loss that trains a layer's uncertainty."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bayesian_transformer._common import validate

_FLOOR = 1e-12


def uncertainty_loss(
    uncertainty: Mapping[str, Any],
    logits: Tensor | None = None,
    *,
    losses: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Teaches a layer to estimate each sample's loss, or each token's. Its scores then use that.

    Add it to your own loss, usually with weight 0.05. It is the Poisson deviance, which is least
    where the estimate is the target's expected value. No gradient reaches the target.

    Args:
        uncertainty: the dict that the layer returns or records. For a loss by sample, its entry
            `uncertainty` will do.
        logits: (B, C) or (B, n, C) from your classification head. The target is then their entropy:
            the loss that the head expects, which is less noisy than the one that it gets.
        losses: (B,) or (B, n), not negative: the target for any other head. Give this or `logits`.
        reduction: "mean", or "none" for (B,) or (B, n).

    A target by token leaves padding out. It trains `token_aleatoric`, and its mean over a sample's
    tokens trains `aleatoric`.
    """
    whole = isinstance(uncertainty, Mapping) and "uncertainty" in uncertainty
    scores = uncertainty["uncertainty"] if whole else uncertainty
    if not isinstance(scores, Mapping) or "aleatoric" not in scores:
        raise TypeError(
            f"uncertainty is a {type(uncertainty).__name__}; expected the dict that the layer "
            "returns with return_uncertainty=True, or its entry 'uncertainty'"
        )
    if reduction not in ("mean", "none"):
        raise ValueError(f"reduction is {reduction!r}; expected 'mean' or 'none'")
    target = _target(logits, losses)
    if target.dim() == 2 and not whole:
        raise ValueError(
            f"the target has shape {tuple(target.shape)}, and out['uncertainty'] has scores by "
            "sample alone; for a loss by token, pass out itself"
        )
    estimate = scores["aleatoric"] if target.dim() == 1 else uncertainty["token_aleatoric"]
    if target.shape != estimate.shape:
        name, given = ("losses", target) if logits is None else ("logits", logits)
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}; expected it to start with the layer's "
            f"{tuple(estimate.shape)}"
        )
    if target.dim() == 1:
        deviance = poisson_deviance(estimate, target)
        return deviance if reduction == "none" else deviance.sum() / max(len(deviance), 1)
    real = estimate > 0
    target = torch.where(real, target, 0)
    of_samples = poisson_deviance(scores["aleatoric"], target.sum(1) / real.sum(1).clamp(min=1))
    deviance = torch.where(real, poisson_deviance(estimate, target) + of_samples.unsqueeze(1), 0)
    return deviance if reduction == "none" else deviance.sum() / real.sum().clamp(min=1)


def poisson_deviance(estimate: Tensor, target: Tensor) -> Tensor:
    """Its mean is least where `estimate` is the expected value of `target`."""
    if validate.is_readable(target) and (target < 0).any():
        raise ValueError(f"losses holds {target.min().item()}; expected no negative value")
    estimate, target = estimate + _FLOOR, target.to(estimate.dtype)
    return torch.xlogy(target, target) - target * estimate.log() + estimate - target


def _target(logits: Tensor | None, losses: Tensor | None) -> Tensor:
    if logits is not None and losses is None:
        if logits.dim() not in (2, 3) or logits.shape[-1] < 2:
            raise ValueError(
                f"logits has shape {tuple(logits.shape)}; expected (B, C) or (B, n, C) with "
                "C >= 2. For a head with one output, pass losses."
            )
        wide = torch.promote_types(logits.dtype, torch.float32)
        return torch.special.entr(logits.detach().to(wide).softmax(-1)).sum(-1)
    if losses is None or logits is not None:
        got = "neither" if losses is None else "both"
        raise ValueError(f"expected one of logits and losses, got {got}")
    if losses.dim() not in (1, 2):
        raise ValueError(
            f"losses has shape {tuple(losses.shape)}; expected (B,) or (B, n): use reduction='none'"
        )
    return losses.detach()
