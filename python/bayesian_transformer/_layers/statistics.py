"""Turns the statistics of the k passes into one learned uncertainty for each sample."""

from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._private import pass_summary, zero_padding
from bayesian_transformer._common import validate
from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._layers.masks import real_tokens
from bayesian_transformer._layers.moments import pass_moments
from bayesian_transformer._layers.stage import Stage

# For each weight, the axis that runs over the hidden units.
_HIDDEN_AXES = {
    "from_moments.weight": 0,
    "from_moments.bias": 0,
    "from_peaks.weight": 0,
    "encoder.0.weight": 0,
    "encoder.0.bias": 0,
    "head.weight": 1,
}


class StatisticsEncoderV2(VersionedModule):
    """Encodes the mean and standard deviation over passes, pooled over real tokens.

    The head is learned: its output means nothing until `uncertainty_loss` has trained it. The
    moments alone say little about how hard a sample is, so with `d_features` it also reads
    per-token features, max-pooled. A layer gives it the feed-forward block's.

    It has `width` hidden units, or d_model, until it loads a state dict that has another number.
    """

    def __init__(
        self, d_model: int, dropout: float = 0.1, *, d_features: int = 0, width: int | None = None
    ) -> None:
        super().__init__()
        self.d_model = validate.count("d_model", d_model)
        width = d_model if width is None else validate.count("width", width)
        self.from_moments = nn.Linear(2 * d_model, width)
        self.encoder = nn.Sequential(
            nn.LayerNorm(width),
            nn.GELU(),
            nn.Dropout(validate.number("dropout", dropout, 0, 1)),
        )
        self.d_features = validate.count("d_features", d_features, 0)
        self.from_peaks = nn.Linear(d_features, width, bias=False) if d_features else None
        self.head = nn.Linear(width, 1)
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

        Gives `uncertainty` (B,) and `encoded_stats` (B, width); with `return_detailed`, also the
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
        read = mean[:, :0] if features is None else zero_padding(features, real)
        moments, peaks, _, _ = pass_summary(mean, variance, read, real)
        result = self._encode(moments, None if features is None else peaks)
        if return_detailed:
            result["mean"], result["std"] = moments.chunk(2, dim=1)
        return result

    def _encode(self, moments: Tensor, peaks: Tensor | None) -> dict[str, Tensor]:
        """From the results of `pass_summary`."""
        dtype, of_peaks = self.log_temperature.dtype, None
        if peaks is not None and self.from_peaks is not None:
            # Peaks share a large offset, with which the head learns next to nothing.
            of_peaks = self.from_peaks(nn.functional.layer_norm(peaks, peaks.shape[1:]).to(dtype))
        norm, activation, dropout = self.encoder
        mixed = Stage(self.from_moments, norm=norm)(moments.to(dtype), None, of_peaks)
        encoded = dropout(activation(mixed))
        score = self.head(encoded).squeeze(1) / self.log_temperature.exp()
        uncertainty = nn.functional.softplus(score.to(moments.dtype))
        return {"uncertainty": uncertainty, "encoded_stats": encoded}

    def _prepare_to_load(self, state: dict[str, Any], prefix: str, version: int) -> None:
        """Resizes in place, so that an optimiser that exists already keeps these weights."""
        stored, own = state.get(f"{prefix}head.weight"), self.head.in_features
        if stored is None or stored.dim() != 2 or stored.shape[1] == own:
            return
        width = stored.shape[1]
        for name, weight in self.named_parameters():
            if name in _HIDDEN_AXES:
                axis, weight.grad = _HIDDEN_AXES[name], None
                resized = weight.new_zeros(*weight.shape[:axis], width, *weight.shape[axis + 1 :])
                # Only a change of dtype makes autograd forget the shape that a live graph knows.
                weight.data = resized.to(torch.complex64)
                weight.data = resized
        self.from_moments.out_features = self.head.in_features = width
        self.encoder[0].normalized_shape = (width,)  # type: ignore[assignment]
        if self.from_peaks is not None:
            self.from_peaks.out_features = width
