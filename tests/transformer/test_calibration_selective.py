import math

import numpy as np
import pytest
import torch

from bayesian_transformer.calibration import (
    ReviewThreshold,
    error_auroc,
    review_threshold,
    risk_coverage_curve,
)


def tied_sample(n=200):
    rng = np.random.default_rng(0)
    uncertainty = rng.random(n).round(1)
    return uncertainty, rng.random(n) < uncertainty**3


def test_auroc_counts_pairs():
    pytest.importorskip("sklearn")
    uncertainty, errors = tied_sample()
    signs = np.sign(uncertainty[errors][:, None] - uncertainty[~errors])
    assert error_auroc(uncertainty, errors) == pytest.approx((signs.mean() + 1) / 2)


@pytest.mark.parametrize("wrong", [False, True])
def test_auroc_needs_both_outcomes(wrong):
    with pytest.raises(ValueError, match="both wrong and right"):
        error_auroc([0.1, 0.2], [wrong, wrong])


def test_curve_keeps_ties_together():
    uncertainty, errors = tied_sample()
    answered = [uncertainty <= level for level in np.unique(uncertainty)]
    coverage, risk = risk_coverage_curve(uncertainty, errors)
    assert coverage.tolist() == pytest.approx([rows.mean() for rows in answered])
    assert risk.tolist() == pytest.approx([errors[rows].mean() for rows in answered])


def test_threshold_describes_the_rows_that_it_answers():
    stats = pytest.importorskip("scipy.stats")
    uncertainty, errors = tied_sample(3000)
    rule = review_threshold(uncertainty, errors, 0.1)
    answered = errors[~rule.needs_review(uncertainty).numpy()]
    assert rule.coverage == len(answered) / 3000 > 0.6
    assert rule.error_rate == answered.mean() < rule.error_bound <= 0.1
    tail = stats.binom.cdf(answered.sum(), len(answered), rule.error_bound)
    assert tail == pytest.approx(0.05 / 20)
    assert rule.needs_review([math.nan, rule.threshold, 0]).tolist() == [True, True, False]


@pytest.mark.filterwarnings("ignore:These 1000 rows")
def test_the_guarantee_survives_the_search():
    pytest.importorskip("scipy")
    # Every threshold's true error rate is just too high, so every one returned is a failure.
    rng = np.random.default_rng(0)
    rules = [
        review_threshold(rng.random(1000), rng.random(1000) < 0.1001, 0.1, confidence=0.8)
        for _ in range(150)
    ]
    assert np.mean([rule.coverage > 0 for rule in rules]) <= 0.2


def test_without_errors_it_takes_enough_rows():
    pytest.importorskip("scipy")
    right = torch.zeros(117, dtype=torch.bool)
    rule = review_threshold(torch.zeros(117), right, 0.05)
    assert rule.coverage == 1 and not rule.needs_review(1e30)
    with pytest.warns(UserWarning, match="at least 117 rows"):
        rule = review_threshold(torch.zeros(116), right[1:], 0.05)
    assert rule.coverage == 0 and rule.needs_review(-1e30)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"uncertainty": [], "errors": []}, ValueError, r"uncertainty.*\(0,\)"),
        ({"uncertainty": [math.nan]}, ValueError, "uncertainty.*nan"),
        ({"errors": [True, False]}, ValueError, r"errors.*\(2,\)"),
        ({"errors": [1]}, TypeError, "errors.*booleans"),
        ({"max_error_rate": 0}, ValueError, "max_error_rate is 0"),
        ({"max_error_rate": 5}, ValueError, "max_error_rate is 5"),
        ({"confidence": 1}, ValueError, "confidence is 1"),
    ],
)
def test_refuses_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        review_threshold(**{"uncertainty": [0.5], "errors": [True], "max_error_rate": 0.1} | change)


def test_scores_move_to_the_cpu_before_they_become_float64():
    class OnDevice(torch.Tensor):
        """Stands in for MPS, which has no float64: only the CPU copy has the right values."""

        def cpu(self):
            return torch.tensor([0.25, 0.75])

    scores = torch.zeros(2).as_subclass(OnDevice)
    assert ReviewThreshold(0.5, 1, 0, 0).needs_review(scores).tolist() == [False, True]
    assert risk_coverage_curve(scores, [False, True]).risk.tolist() == [0, 0.5]
