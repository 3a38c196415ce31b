"""Temperature scaling."""

import math
import warnings

import torch
from torch import Tensor
from torch.nn import functional as F

from bayesian_transformer._calibration import checks
from bayesian_transformer._versioned import VersionedModule

_FLAT = 1e4  # This many times the logits' range leaves every row uniform to 0.01%.
_HALVINGS = 40


class TemperatureScaler(VersionedModule):
    """Divides logits by one fitted number, which is 1 until `fit` and is kept in the state dict."""

    temperature: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))

    def fit(self, logits: Tensor, labels: Tensor) -> "TemperatureScaler":
        """Minimise the cross-entropy of unscaled `logits` (N, C) on held-out `labels` (N,)."""
        logits, labels = checks.logits_and_labels(logits, labels)
        logits = logits - logits.amax(1, keepdim=True)
        best = _best_temperature(logits, labels, torch.finfo(self.temperature.dtype))
        stored = torch.tensor(best, dtype=self.temperature.dtype)
        # Rounding can undo a tiny gain.
        gains = F.cross_entropy(logits / stored, labels) < F.cross_entropy(logits, labels)
        self.temperature = (stored if gains else torch.ones_like(stored)).to(self.temperature)
        return self

    def forward(self, logits: Tensor) -> Tensor:
        """Scaled logits (..., C), in at least fp32. Their softmax is the calibrated probability."""
        if not isinstance(logits, Tensor):
            logits = checks.tensor("logits", logits)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        limit = torch.finfo(logits.dtype).max  # An overflow would make the softmax NaN.
        return (logits / self.temperature.to(logits)).clamp(-limit, limit)


def _best_temperature(logits: Tensor, labels: Tensor, limits: torch.finfo) -> float:
    """For logits whose rows peak at 0.

    The loss is convex in 1 / T, so bisection on its slope finds the minimum at any scale.
    """
    of_label = logits.gather(1, labels.unsqueeze(1))
    if not of_label.any():
        _warn("the label has the largest logit in every row", "the temperature is left at 1")
        return 1.0

    def too_cold(temperature: float) -> bool:
        return bool(((logits / temperature).softmax(1) * (logits - of_label)).sum() > 0)

    low, high = limits.tiny, min(max(-_FLAT * logits.min().item(), 1.0), limits.max)
    if too_cold(high):
        _warn("the logits predict the labels no better than chance", "scaled, they are near 0")
        return high
    for _ in range(_HALVINGS):
        middle = math.sqrt(low) * math.sqrt(high)
        low, high = (middle, high) if too_cold(middle) else (low, middle)
    return high


def _warn(cause: str, effect: str) -> None:
    warnings.warn(f"No temperature is best, since {cause}: {effect}.", stacklevel=4)
