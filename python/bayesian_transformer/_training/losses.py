"""The loss that trains a layer's uncertainty."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bayesian_transformer._common import validate

_FLOOR = 1e-6


def uncertainty_loss(
    uncertainty: Mapping[str, Tensor],
    logits: Tensor | None = None,
    *,
    losses: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Teaches a layer's `uncertainty["total"]` to estimate each sample's loss.

    Add it to your own loss, usually with weight 0.05. It is the Poisson deviance, which is least
    where `total` is the target's expected value. No gradient reaches the target or the epistemic
    part, which would otherwise shrink by making the passes equal.

    Args:
        uncertainty: the `uncertainty` dict that the layer returns.
        logits: (B, C) from your classification head. The target is then their entropy: the loss
            that the head expects, which is less noisy than the one that it gets.
        losses: (B,), not negative: the target for any other kind of head. Give this or `logits`.
        reduction: "mean", or "none" for (B,).
    """
    if not isinstance(uncertainty, Mapping) or not {"epistemic", "aleatoric"} <= set(uncertainty):
        raise TypeError(
            f"uncertainty is a {type(uncertainty).__name__}; expected the layer's "
            "out['uncertainty'], a dict with 'epistemic' and 'aleatoric'"
        )
    if reduction not in ("mean", "none"):
        raise ValueError(f"reduction is {reduction!r}; expected 'mean' or 'none'")
    total = uncertainty["epistemic"].detach() + uncertainty["aleatoric"] + _FLOOR
    target = _target(logits, losses, total)
    deviance = torch.xlogy(target, target) - target * total.log() + total - target
    return deviance.mean() if reduction == "mean" else deviance


def _target(logits: Tensor | None, losses: Tensor | None, total: Tensor) -> Tensor:
    rows = len(total)
    if logits is not None and losses is None:
        if logits.dim() != 2 or len(logits) != rows or logits.shape[1] < 2:
            raise ValueError(
                f"logits has shape {tuple(logits.shape)}; expected ({rows}, C) with C >= 2. "
                "For a head with one output, pass losses."
            )
        return torch.special.entr(logits.detach().to(total.dtype).softmax(1)).sum(1)
    if losses is None or logits is not None:
        got = "neither" if losses is None else "both"
        raise ValueError(f"expected one of logits and losses, got {got}")
    if losses.shape != (rows,):
        raise ValueError(
            f"losses has shape {tuple(losses.shape)}; expected ({rows},): use reduction='none'"
        )
    if validate.is_readable(losses) and (losses < 0).any():
        raise ValueError(f"losses holds {losses.min().item()}; expected no negative value")
    return losses.detach().to(total.dtype)
