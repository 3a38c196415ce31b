"""Scores for predicted probabilities."""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_kernels._private import limits
from bayesian_transformer.calibration import _checks

_SUM_TOLERANCE = 0.01  # Covers bfloat16's rounding.


class Bins(NamedTuple):
    """One entry for each bin that holds rows."""

    lower: Tensor
    share: Tensor
    confidence: Tensor
    accuracy: Tensor

    def calibration_error(self) -> float:
        return (self.share * (self.accuracy - self.confidence).abs()).sum().item()


def confidence_bins(probs: Tensor, labels: Tensor, n_bins: int) -> Bins:
    if isinstance(n_bins, bool) or not isinstance(n_bins, Integral) or n_bins < 1:
        raise ValueError(f"n_bins must be an integer of at least 1, got {n_bins!r}")
    limits.check("n_bins", n_bins)
    probs, labels = _checks.probs_and_labels(probs, labels)
    confidence, predicted = probs.max(dim=1)
    # Edges are rounded as the confidences were, so that 0.6 is on the edge 0.6 in every dtype.
    edges = torch.arange(1, n_bins, dtype=torch.float64) / n_bins
    bins = torch.bucketize(confidence, edges.to(confidence.dtype))
    used, bins, counts = bins.unique(return_inverse=True, return_counts=True)
    return Bins(
        lower=used.double() / n_bins,
        share=counts.double() / len(labels),
        confidence=bins.bincount(confidence.double()) / counts,
        accuracy=bins.bincount((predicted == labels).double()) / counts,
    )


def expected_calibration_error(probs: Tensor, labels: Tensor, n_bins: int = 15) -> float:
    """Top-label expected calibration error of `probs` (N, C) against integer `labels` (N,).

    A row's confidence is its largest probability, and its prediction the first class that has it.
    Rows go to `n_bins` equal bins `(lower, upper]`, of which the first also holds 0. The result is
    the mean of `|accuracy - mean confidence|` over the bins, weighted by their numbers of rows.
    NumPy arrays and lists are accepted too.
    """
    return confidence_bins(probs, labels, n_bins).calibration_error()


def brier_score(probs: Tensor, labels: Tensor) -> float:
    """The mean squared distance from `probs` (N, C) to the one-hot `labels`, from 0 to 2.

    It sums over the classes, so with two it is twice the binary Brier score.
    """
    return _proper_score("brier_score_loss", probs, labels, scale_by_half=False)


def negative_log_likelihood(probs: Tensor, labels: Tensor) -> float:
    """The mean of `-log probs[i, labels[i]]`, in nats. A probability of 0 counts as 2^-52."""
    return _proper_score("log_loss", probs, labels)


def _proper_score(name: str, probs: Tensor, labels: Tensor, **options: Any) -> float:
    probs, labels = _checks.probs_and_labels(probs, labels)
    _checks.check_classes("probs", probs)
    sums = probs.double().sum(1, keepdim=True)
    off = sums[(sums - 1).abs() > _SUM_TOLERANCE]
    if len(off):
        raise ValueError(f"each row of probs must sum to 1, got {off[0].item()}")
    score = getattr(_checks.require("sklearn.metrics"), name)
    classes = list(range(probs.shape[1]))
    return float(score(labels.numpy(), (probs / sums).numpy(), labels=classes, **options))
