"""Temperature scaling."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bayesian_transformer._common import validate
from bayesian_transformer._common.versioned import VersionedModule
from bayesian_transformer._common.wide import WideBuffers, wide_scalar
from bayesian_transformer.calibration import _checks

_FLAT = 1e4  # This many times the logits' range leaves every row uniform to 0.01%.
_HALVINGS = 40
_SHARP = 1e-8  # This share of the logits' range is below what fp32 logits resolve.
_COARSE_POINTS, _FINE_POINTS, _ZOOMS = 57, 9, 9
_CHANCE = "the logits predict the labels no better than chance", "scaled, they are near 0"


class TemperatureScaler(VersionedModule, WideBuffers):
    """Divides logits by one fitted number, which is 1 until `fit` and is kept in the state dict."""

    temperature: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", wide_scalar(1.0))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.temperature.fill_(1)

    def _prepare_to_load(self, state: dict[str, Any], prefix: str, version: int) -> None:
        validate.stored_positive(state, f"{prefix}temperature", "temperature")

    def fit(self, logits: Tensor, labels: Tensor) -> "TemperatureScaler":
        """Minimise the cross-entropy of unscaled `logits` (N, C) on held-out `labels` (N,)."""
        logits, labels = _checks.logits_and_labels(logits, labels)
        logits = logits - logits.amax(1, keepdim=True)
        best = _best_temperature(logits, labels, torch.finfo(self.temperature.dtype))
        stored = torch.tensor(best, dtype=self.temperature.dtype)
        # Rounding can undo a tiny gain.
        gains = F.cross_entropy(logits / stored, labels) < F.cross_entropy(logits, labels)
        self.temperature.fill_(stored.item() if gains else 1.0)
        return self

    def forward(self, logits: Tensor) -> Tensor:
        """Scaled logits (..., C), in at least fp32. Their softmax is the calibrated probability."""
        if not isinstance(logits, Tensor):
            logits = _checks.tensor("logits", logits)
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
        _warn(*_CHANCE)
        return high
    for _ in range(_HALVINGS):
        middle = math.sqrt(low) * math.sqrt(high)
        low, high = (middle, high) if too_cold(middle) else (low, middle)
    return high


def fit_to_passes(scaler: TemperatureScaler, passes: Tensor, labels: Any) -> None:
    """Minimises the cross-entropy of the mean of the probabilities of `passes` (N, k, C)."""
    passes = passes.cpu().double()
    _, labels = _checks.logits_and_labels(passes.mean(1), labels)
    passes = passes - passes.amax(2, keepdim=True)
    rows = torch.arange(len(labels))

    def loss(temperature: float) -> float:
        return -(passes / temperature).log_softmax(2)[rows, :, labels].logsumexp(1).mean().item()

    best = _search_temperature(loss, -passes.min().item() or 1.0)
    stored = scaler.temperature.new_tensor(best).item()
    scaler.temperature.fill_(stored if loss(stored) < loss(1.0) else 1.0)


def _search_temperature(loss: Callable[[float], float], scale: float) -> float:
    """A mixture's loss can have several minima, so scan log T before closing in on the lowest."""

    def scan(low: float, high: float, points: int) -> tuple[list[float], list[float]]:
        grid = [low * (high / low) ** (i / (points - 1)) for i in range(points)]
        return grid, [loss(temperature) for temperature in grid]

    grid, losses = scan(_SHARP * scale, _FLAT * scale, _COARSE_POINTS)
    if losses[0] <= min(losses) + 1e-12:
        _warn("no row has every pass wrong", "the temperature is left at 1", stacklevel=6)
        return 1.0
    if losses[-1] == min(losses):
        _warn(*_CHANCE, stacklevel=6)
        return grid[-1]
    for _ in range(_ZOOMS):
        at = losses.index(min(losses))
        grid, losses = scan(grid[max(at - 1, 0)], grid[min(at + 1, len(grid) - 1)], _FINE_POINTS)
    return grid[losses.index(min(losses))]


def _warn(cause: str, effect: str, stacklevel: int = 4) -> None:
    warnings.warn(f"No temperature is best, since {cause}: {effect}.", stacklevel=stacklevel)
