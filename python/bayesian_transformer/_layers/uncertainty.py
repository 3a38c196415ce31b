"""A layer's uncertainty, from the moments of its passes."""

from typing import Any

from torch import Tensor

from bayesian_transformer._layers.statistics import StatisticsEncoderV2


def summarise(
    head: StatisticsEncoderV2, mean: Tensor, variance: Tensor, peaks: Tensor, real: Tensor | None
) -> dict[str, Any]:
    """The moments are (B, n, d_model), with zeros at padding, and `peaks` is (B, d_ff)."""
    count = max(mean.shape[1], 1) if real is None else real.sum(1, keepdim=True).clamp(min=1)
    pooled_mean = mean.sum(1, dtype=variance.dtype) / count
    pooled_variance = variance.sum(1) / count
    epistemic = pooled_variance.mean(1)
    aleatoric = head._encode(pooled_mean, pooled_variance, peaks)["uncertainty"]
    return {
        "epistemic_uncertainty": epistemic,
        "aleatoric_uncertainty": aleatoric,
        "token_uncertainty": variance.mean(2),
        "uncertainty": {
            "total": epistemic + aleatoric,
            "epistemic": epistemic,
            "aleatoric": aleatoric,
        },
    }
