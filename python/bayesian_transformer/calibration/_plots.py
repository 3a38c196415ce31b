"""Reliability and risk-coverage plots."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from bayesian_transformer.calibration import _checks
from bayesian_transformer.calibration._metrics import confidence_bins
from bayesian_transformer.calibration._selective import risk_coverage_curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_reliability(
    probs: Tensor,
    labels: Tensor,
    n_bins: int = 15,
    *,
    ax: Axes | None = None,
    label: str = "Model",
) -> Axes:
    """Accuracy against confidence in the bins of the ECE, over bars of each bin's share of rows.

    Draws on `ax`, or on a new figure, and returns the axes. Call it again to compare models.
    """
    bins = confidence_bins(probs, labels, n_bins)
    ax = _new_axes() if ax is None else ax
    if not ax.lines:
        ax.plot([0, 1], [0, 1], "--", color="grey", linewidth=1, label="Perfect calibration")
    name = f"{label} (ECE {bins.calibration_error():.3f})"
    (line,) = ax.plot(bins.confidence.numpy(), bins.accuracy.numpy(), "o-", label=name)
    line.set_clip_on(False)
    lower, share = bins.lower.numpy(), bins.share.numpy()
    ax.bar(lower, share, 1 / n_bins, align="edge", color=line.get_color(), alpha=0.25)
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence")
    ax.set_ylabel("Accuracy (points), share of rows (bars)")
    ax.legend(loc="upper left")
    return ax


def plot_risk_coverage(
    uncertainty: Tensor, errors: Tensor, *, ax: Axes | None = None, label: str = "Model"
) -> Axes:
    """Draws `risk_coverage_curve` on `ax`, or on a new figure, and returns the axes."""
    coverage, risk = risk_coverage_curve(uncertainty, errors)
    ax = _new_axes() if ax is None else ax
    # Ties leave gaps between the coverages that a threshold can reach: show the points.
    ax.plot(coverage.numpy(), risk.numpy(), ".-" if len(risk) < 100 else "-", label=label)
    ax.set(xlim=(0, 1.01), xlabel="Share of rows answered", ylabel="Error rate among them")
    ax.grid(alpha=0.3)
    ax.legend(loc="upper left")
    return ax


def _new_axes() -> Axes:
    pyplot = _checks.require("matplotlib.pyplot")
    return pyplot.subplots(figsize=(5, 4.5), layout="constrained")[1]
