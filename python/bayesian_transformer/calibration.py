"""Measure how well predicted probabilities match observed frequencies."""

from numbers import Integral

import torch
from torch import Tensor

__all__ = ["expected_calibration_error"]


def expected_calibration_error(probs: Tensor, labels: Tensor, n_bins: int = 15) -> float:
    """Top-label expected calibration error of `probs` (N, C) against integer `labels` (N,).

    A row's confidence is its largest probability, and its prediction the first class that has it.
    Rows go to `n_bins` equal bins `(lower, upper]`, of which the first also holds 0. The result is
    the mean of `|accuracy - mean confidence|` over the bins, weighted by their numbers of rows.
    NumPy arrays and lists are accepted too.
    """
    if isinstance(n_bins, bool) or not isinstance(n_bins, Integral) or n_bins < 1:
        raise ValueError(f"n_bins must be an integer of at least 1, got {n_bins!r}")
    probs, labels = torch.as_tensor(probs).detach().cpu(), torch.as_tensor(labels).cpu()
    _check_probs(probs)
    _check_labels(labels, *probs.shape)
    confidence, predicted = probs.max(dim=1)
    # Edges are rounded as the confidences were, so that 0.6 is on the edge 0.6 in every dtype.
    edges = torch.arange(1, n_bins, dtype=torch.float64) / n_bins
    bins = torch.bucketize(confidence, edges.to(confidence.dtype))
    gaps = (predicted == labels).double() - confidence.double()
    return torch.bincount(bins, weights=gaps).abs().sum().item() / len(labels)


def _check_probs(probs: Tensor) -> None:
    if probs.ndim != 2 or probs.numel() == 0:
        raise ValueError(f"probs must have shape (N, C) with N, C >= 1, got {tuple(probs.shape)}")
    if not probs.is_floating_point():
        raise TypeError(f"probs must be floating point, got {probs.dtype}")
    outside = probs[~((probs >= 0) & (probs <= 1))]
    if len(outside):
        raise ValueError(f"probs must lie in [0, 1] (not be logits), got {outside[0].item()}")


def _check_labels(labels: Tensor, n_rows: int, n_classes: int) -> None:
    if labels.shape != (n_rows,):
        raise ValueError(f"labels must have shape ({n_rows},), got {tuple(labels.shape)}")
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    outside = labels[(labels < 0) | (labels.long() >= n_classes)]
    if len(outside):
        raise ValueError(f"labels must lie in [0, {n_classes - 1}], got {outside[0].item()}")
