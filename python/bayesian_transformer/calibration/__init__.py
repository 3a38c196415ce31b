"""Calibrate probabilities, measure them, and decide which predictions go to a human."""

from bayesian_transformer.calibration._intervals import IntervalRule, fit_intervals
from bayesian_transformer.calibration._metrics import (
    brier_score,
    expected_calibration_error,
    negative_log_likelihood,
)
from bayesian_transformer.calibration._plots import plot_reliability, plot_risk_coverage
from bayesian_transformer.calibration._selective import (
    ReviewThreshold,
    RiskCoverageCurve,
    error_auroc,
    review_threshold,
    risk_coverage_curve,
)
from bayesian_transformer.calibration._temperature import TemperatureScaler

__all__ = [
    "IntervalRule",
    "ReviewThreshold",
    "RiskCoverageCurve",
    "TemperatureScaler",
    "brier_score",
    "error_auroc",
    "expected_calibration_error",
    "fit_intervals",
    "negative_log_likelihood",
    "plot_reliability",
    "plot_risk_coverage",
    "review_threshold",
    "risk_coverage_curve",
]
