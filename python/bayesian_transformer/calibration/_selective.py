"""Answering only where the uncertainty is low."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from bayesian_transformer.calibration import _checks

_CANDIDATES = 20


class RiskCoverageCurve(NamedTuple):
    """One point for each distinct uncertainty, answering the rows at or below it."""

    coverage: Tensor  # the share of rows answered, rising to 1
    risk: Tensor  # the error rate among them


class ReviewThreshold(NamedTuple):
    """Rows with an uncertainty of `threshold` or more go to a human."""

    threshold: float
    coverage: float  # the share of the given rows that is answered
    error_rate: float  # among those rows
    error_bound: float  # on the error rate of future answers

    def needs_review(self, uncertainty: Tensor) -> Tensor:
        """True where a human should decide, which includes NaN."""
        flagged = ~(_checks.doubles("uncertainty", uncertainty) < self.threshold)
        return flagged.to(uncertainty.device) if isinstance(uncertainty, Tensor) else flagged


def error_auroc(uncertainty: Tensor, errors: Tensor) -> float:
    """The chance that a wrong row has more `uncertainty` (N,) than a right one; ties count half.

    `errors` (N,) is True where the prediction is wrong.
    """
    uncertainty, errors = _checks.uncertainty_and_errors(uncertainty, errors)
    if errors.all() or not errors.any():
        raise ValueError(
            f"errors must hold both wrong and right rows, got {errors.sum()} wrong of {len(errors)}"
        )
    metrics = _checks.require("sklearn.metrics")
    return float(metrics.roc_auc_score(errors.numpy(), uncertainty.numpy()))


def risk_coverage_curve(uncertainty: Tensor, errors: Tensor) -> RiskCoverageCurve:
    """The error rate against the share of rows answered, least uncertain first."""
    uncertainty, errors = _checks.uncertainty_and_errors(uncertainty, errors)
    _, group, counts = uncertainty.unique(return_inverse=True, return_counts=True)
    answered = counts.cumsum(0).double()
    wrong = group.bincount(errors.double()).cumsum(0)
    return RiskCoverageCurve(answered / len(errors), wrong / answered)


def review_threshold(
    uncertainty: Tensor, errors: Tensor, max_error_rate: float, *, confidence: float = 0.95
) -> ReviewThreshold:
    """The threshold that answers most rows with a guaranteed error rate.

    With probability `confidence` over the given rows, the error rate of future answers is at most
    `error_bound`, itself at most `max_error_rate`. The rows must be drawn independently from the
    future distribution, and not have been used to train, tune or calibrate. If no threshold can
    be guaranteed, it warns and sends everything to review.
    """
    uncertainty, errors = _checks.uncertainty_and_errors(uncertainty, errors)
    max_error_rate = _checks.fraction("max_error_rate", max_error_rate)
    # Split among the candidates, so that all their bounds hold at once and any may be picked.
    miss = (1 - _checks.fraction("confidence", confidence)) / _CANDIDATES
    fewest = math.ceil(math.log(miss) / math.log1p(-max_error_rate))
    for threshold in _candidates(uncertainty, fewest):
        answered = errors[uncertainty < threshold]
        wrong, n = int(answered.sum()), len(answered)
        if (bound := _upper_bound(wrong, n, miss)) <= max_error_rate:
            return ReviewThreshold(threshold, n / len(errors), wrong / n, bound)
    warnings.warn(
        f"These {len(errors)} rows cannot guarantee an error rate of {max_error_rate}, so "
        f"everything goes to review. It takes at least {fewest} rows, and more if some are wrong.",
        stacklevel=2,
    )
    return ReviewThreshold(-math.inf, 0.0, 0.0, 0.0)


def _candidates(uncertainty: Tensor, fewest: int) -> list[float]:
    """Order statistics at ranks fixed in advance, highest first.

    The rows strictly below one are an independent sample of what it would answer, with or without
    ties, so their number of errors is exactly binomial.
    """
    n = len(uncertainty)
    ranks = torch.linspace(min(fewest, n), n, _CANDIDATES, dtype=torch.float64).round().long()
    ordered = torch.cat([uncertainty.sort().values, uncertainty.new_tensor([math.inf])])
    return ordered[ranks].unique().flip(0).tolist()


def _upper_bound(wrong: int, n: int, miss: float) -> float:
    """The one-sided Clopper-Pearson bound."""
    if wrong == n:
        return 1.0
    return float(_checks.require("scipy.stats").beta.isf(miss, wrong + 1, n - wrong))
