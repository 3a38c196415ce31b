import math

import pytest
import torch

from bayesian_transformer.calibration import fit_intervals


def rows(count):
    scores = torch.rand(count) * 3
    return torch.zeros(count), scores * torch.randn(count), scores


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_their_share_at_every_level_of_the_score(coverage):
    rule, (predictions, targets, scores) = fit_intervals(*rows(4000), coverage), rows(20000)
    low, high = rule.interval(predictions, scores)
    inside = ((low <= targets) & (targets <= high)).float()
    for part in (scores < 1, scores > 2):
        assert inside[part].mean().item() == pytest.approx(coverage, abs=0.04)


@pytest.mark.parametrize(("count", "half"), [(9, 9), (19, 18), (20, 19)])
def test_equal_scores_give_the_plain_conformal_quantile(count, half):
    for score in (0.0, 2.0):
        rule = fit_intervals([0] * count, list(range(1, count + 1)), [score] * count)
        low, high = rule.interval([10], [score])
        assert (low.item(), high.item()) == pytest.approx((10 - half, 10 + half), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coverage": 0.95}, "at least 19 rows, got 10"),
        ({"coverage": 1}, "strictly between"),
        ({"targets": torch.ones(10, 1)}, r"got \(10,\) and \(10, 1\)"),
        ({"targets": [math.nan] * 10}, "targets must be finite"),
        ({"uncertainty": [-1.0] * 10}, "must not be negative"),
        ({"uncertainty": [1.0]}, "the predictions' shape"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    given = dict(zip(("predictions", "targets", "uncertainty"), rows(10), strict=True))
    with pytest.raises(ValueError, match=message):
        fit_intervals(**given | change)
