"""Intervals for regression: split conformal prediction, scaled by a score (Lei et al., 2018)."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesian_transformer._common import validate
from bayesian_transformer.calibration import _checks

_FLOOR = 0.01  # times the mean score, so that a score of 0 still has an interval


class IntervalRule(NamedTuple):
    """The half-width of an interval is `factor * (uncertainty + floor)`."""

    factor: float
    floor: float
    coverage: float

    def interval(self, predictions: Any, uncertainty: Any) -> tuple[Tensor, Tensor]:
        """The lower and upper ends, on the predictions' device and in at least fp32."""
        centres = _checks.tensor("predictions", predictions)
        centres = centres.to(torch.promote_types(centres.dtype, torch.float32))
        half = self.factor * (_scores(uncertainty, centres) + self.floor)
        return centres - half.to(centres), centres + half.to(centres)


def fit_intervals(
    predictions: Any, targets: Any, uncertainty: Any, coverage: float = 0.9
) -> IntervalRule:
    """From (N,) rows that were not trained on.

    A new row of the same kind is then inside its interval with a chance of `coverage` or more.
    """
    if not 0 < validate.number("coverage", coverage, 0, 1) < 1:
        raise ValueError(f"coverage must lie strictly between 0 and 1, got {coverage}")
    predictions = _checks.doubles("predictions", predictions)
    targets = _checks.doubles("targets", targets)
    if predictions.dim() != 1 or targets.shape != predictions.shape:
        raise ValueError(
            f"predictions and targets must both have shape (N,), got {tuple(predictions.shape)} "
            f"and {tuple(targets.shape)}"
        )
    _checks.check_finite("predictions", predictions)
    _checks.check_finite("targets", targets)
    scores, share = _scores(uncertainty, predictions), Fraction(str(float(coverage)))
    if len(scores) < (fewest := fewest_rows(coverage)):
        raise ValueError(
            f"a coverage of {coverage} needs at least {fewest} rows, got {len(scores)}"
        )
    rank = math.ceil((len(scores) + 1) * share)
    floor = _FLOOR * scores.mean().item() or 1.0
    factor = ((targets - predictions).abs() / (scores + floor)).kthvalue(rank).values.item()
    return IntervalRule(factor, floor, float(coverage))


def fewest_rows(coverage: float) -> int:
    """With fewer, only an infinite interval has that coverage."""
    share = Fraction(str(float(coverage)))
    return math.ceil(share / (1 - share))


def _scores(uncertainty: Any, predictions: Tensor) -> Tensor:
    scores = _checks.doubles("uncertainty", uncertainty)
    if scores.shape != predictions.shape:
        raise ValueError(
            f"uncertainty must have the predictions' shape, {tuple(predictions.shape)}, got "
            f"{tuple(scores.shape)}"
        )
    _checks.check_finite("uncertainty", scores)
    if (scores < 0).any():
        raise ValueError(f"uncertainty must not be negative, got {scores.min().item()}")
    return scores
