"""Turns the statistics of the k passes into one learned uncertainty for each sample."""

import torch
from torch import Tensor, nn

from bayes_kernels._private import token_peaks, zero_padding
from bayesian_transformer._common import validate
from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._layers.masks import real_tokens
from bayesian_transformer._layers.moments import pass_moments, token_mean

_VARIANCE_FLOOR = 1e-8  # keeps the square root's gradient finite where the passes agree


class StatisticsEncoderV2(VersionedModule):
    """Encodes the mean and standard deviation over passes, pooled over real tokens.

    The head is learned: its output means nothing until `uncertainty_loss` has trained it. The
    moments alone say little about how hard a sample is, so with `d_features` it also reads
    per-token features, max-pooled. A layer gives it the feed-forward block's.
    """

    def __init__(self, d_model: int, dropout: float = 0.1, *, d_features: int = 0) -> None:
        super().__init__()
        self.d_model = validate.count("d_model", d_model)
        self.from_moments = nn.Linear(2 * d_model, d_model)
        self.encoder = nn.Sequential(
            nn.LayerNorm(d_model),
            nn.GELU(),
            nn.Dropout(validate.number("dropout", dropout, 0, 1)),
        )
        self.d_features = validate.count("d_features", d_features, 0)
        self.from_peaks = nn.Linear(d_features, d_model, bias=False) if d_features else None
        self.head = nn.Linear(d_model, 1)
        self.log_temperature = nn.Parameter(torch.zeros(1))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.log_temperature)

    def forward(
        self,
        x_permuted: Tensor,
        return_detailed: bool = False,
        mask: Tensor | None = None,
        features: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """(B, k, n, d_model) passes, in the original token order, and a (B, n) padding mask.

        Gives `uncertainty` (B,) and `encoded_stats` (B, d_model); with `return_detailed`, also the
        pooled `mean` and `std`, each (B, d_model). `features` is (B, n, d_features).
        """
        if not isinstance(x_permuted, Tensor):
            raise TypeError(f"x_permuted is a {type(x_permuted).__name__}; expected a tensor")
        shape = x_permuted.shape
        if len(shape) != 4 or shape[1] == 0 or shape[3] != self.d_model:
            raise ValueError(
                f"x_permuted has shape {tuple(shape)}; expected (B, k, n, {self.d_model}), k >= 1"
            )
        if features is not None and features.shape != (shape[0], shape[2], self.d_features):
            raise ValueError(
                f"features has shape {tuple(features.shape)}; expected (B, n, d_features) = "
                f"{shape[0], shape[2], self.d_features}"
            )
        real = None if mask is None else real_tokens(mask, shape[0], shape[2])
        if real is not None:
            x_permuted = torch.where(real[:, None, :, None], x_permuted, 0)
        mean, variance = pass_moments(x_permuted)
        peaks = None if features is None else token_peaks(zero_padding(features, real))
        result = self._encode(token_mean(mean, real), token_mean(variance, real), peaks)
        keys = result if return_detailed else ("uncertainty", "encoded_stats")
        return {key: result[key] for key in keys}

    def _encode(self, mean: Tensor, variance: Tensor, peaks: Tensor | None) -> dict[str, Tensor]:
        """From pooled moments, (B, d_model) each, and pooled features, (B, d_features)."""
        std = (variance + _VARIANCE_FLOOR).sqrt()
        dtype = self.log_temperature.dtype
        mixed = self.from_moments(torch.cat([mean, std], dim=1).to(dtype))
        if peaks is not None and self.from_peaks is not None:
            # Peaks share a large offset, with which the head learns next to nothing.
            mixed = mixed + self.from_peaks(
                nn.functional.layer_norm(peaks, peaks.shape[1:]).to(dtype)
            )
        encoded = self.encoder(mixed)
        score = self.head(encoded).squeeze(1) / self.log_temperature.exp()
        uncertainty = nn.functional.softplus(score.to(std.dtype))
        return {"uncertainty": uncertainty, "encoded_stats": encoded, "mean": mean, "std": std}
