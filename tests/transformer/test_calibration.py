import sys

import numpy as np
import pytest
import torch

from bayesian_transformer.calibration import (
    brier_score,
    expected_calibration_error,
    negative_log_likelihood,
    plot_reliability,
    plot_risk_coverage,
)


def definition(probs, labels, n_bins):
    confidence, correct = probs.max(1), probs.argmax(1) == labels
    bins = [(confidence > i / n_bins) & (confidence <= (i + 1) / n_bins) for i in range(n_bins)]
    return sum(b.mean() * abs(correct[b].mean() - confidence[b].mean()) for b in bins if b.any())


@pytest.mark.parametrize("n_classes", [1, 2, 10])
@pytest.mark.parametrize("n_bins", [1, 7, 15])
def test_matches_the_definition(n_classes, n_bins):
    rng = np.random.default_rng(n_bins)
    probs = rng.dirichlet(np.ones(n_classes), size=300).clip(max=1)
    labels = np.array([rng.choice(n_classes, p=row) for row in probs])
    expected = definition(probs, labels, n_bins)
    assert expected_calibration_error(probs, labels, n_bins) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("edge", [0.6, 0.7, 0.8, 0.9, 1.0])
def test_a_confidence_on_an_edge_is_in_the_bin_below(edge, dtype):
    # A wrong and a right row, whose errors partly cancel only if they share a bin.
    probs = torch.tensor([[edge, 1 - edge], [edge - 0.05, 1.05 - edge]], dtype=dtype)
    error = expected_calibration_error(probs, [1, 0], n_bins=10)
    assert error == pytest.approx(edge - 0.525, abs=5e-3)


@pytest.mark.parametrize(
    ("probs", "labels", "expected"),
    [
        ([[1.0, 0.0]], [0], 0),
        ([[1.0, 0.0]], [1], 1),
        ([[0.0, 0.0], [0.05, 0.0]], [0, 1], 0.475),
        ([[0.5, 0.5]] * 4, [0, 0, 0, 1], 0.25),
    ],
)
def test_certain_zero_and_tied_rows(probs, labels, expected):
    probs = torch.tensor(probs, requires_grad=True)
    assert expected_calibration_error(probs, torch.tensor(labels)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"probs": torch.empty(0, 2), "labels": []}, ValueError, r"probs.*\(0, 2\)"),
        ({"probs": [0.5]}, ValueError, r"probs.*\(N, C\)"),
        ({"probs": [[2.0, -1.0]]}, ValueError, "probs.*got 2.0"),
        ({"probs": [[float("nan"), 0.5]]}, ValueError, "probs.*got nan"),
        ({"probs": [[1, 0]]}, TypeError, "probs.*int64"),
        ({"labels": [[0]]}, ValueError, r"labels.*\(1, 1\)"),
        ({"labels": [0.0]}, TypeError, "labels.*float32"),
        ({"labels": [2]}, ValueError, "labels.*got 2"),
        ({"labels": [-100]}, ValueError, "labels.*got -100"),
        ({"n_bins": 0}, ValueError, "n_bins.*got 0"),
        ({"n_bins": 2.5}, ValueError, "n_bins.*got 2.5"),
    ],
)
def test_refuses_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        expected_calibration_error(**{"probs": [[0.5, 0.5]], "labels": [0], **change})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("n_classes", "n_seen"), [(2, 2), (2, 1), (5, 3)])
def test_brier_score_and_nll_match_their_definitions(dtype, n_classes, n_seen):
    pytest.importorskip("sklearn")
    probs, labels = torch.randn(50, n_classes).softmax(1), torch.randint(n_seen, (50,))
    brier = (probs - torch.eye(n_classes)[labels]).square().sum(1).mean().item()
    nll = -probs[range(50), labels].log().mean().item()
    tolerance = 4 * torch.finfo(dtype).eps
    assert brier_score(probs.to(dtype), labels) == pytest.approx(brier, tolerance)
    assert negative_log_likelihood(probs.to(dtype), labels) == pytest.approx(nll, tolerance)


def test_a_certain_mistake_has_finite_scores():
    pytest.importorskip("sklearn")
    assert brier_score([[1.0, 0.0]], [1]) == 2
    assert negative_log_likelihood([[1.0, 0.0]], [1]) == pytest.approx(52 * np.log(2))


@pytest.mark.parametrize("score", [brier_score, negative_log_likelihood])
def test_scores_refuse_rows_that_are_not_distributions(score):
    with pytest.raises(ValueError, match=r"sum to 1, got 0\.75"):
        score([[0.5, 0.25]], [0])
    with pytest.raises(ValueError, match="2 or more classes"):
        score([[1.0]], [0])


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.metrics", None)
    with pytest.raises(ImportError, match=r"bayes-kernels\[calibration\]"):
        brier_score([[0.5, 0.5]], [0])


def test_plots_show_the_data():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    probs = [[0.625, 0.375]] * 3 + [[0.0, 1.0]]
    ax = plot_reliability(probs, [0, 1, 1, 1], n_bins=4)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.625, 1 / 3], [1, 1]])
    assert [(bar.get_x(), bar.get_height()) for bar in ax.patches] == [(0.5, 0.75), (0.75, 0.25)]
    assert plot_reliability(probs, [0, 0, 1, 1], ax=ax, label="Scaled") is ax
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend == ["Perfect calibration", "Model (ECE 0.219)", "Scaled (ECE 0.031)"]

    ax = plot_risk_coverage([0.9, 0.1], [True, False])
    assert ax.lines[0].get_xydata().tolist() == [[0.5, 0], [1, 0.5]]
    pyplot.close("all")


def test_reversed_arrays_and_sliced_series():
    rng = np.random.default_rng(0)
    probs, labels = rng.dirichlet([1, 1, 1], 40), rng.integers(3, size=40)
    expected = pytest.approx(definition(probs[5:], labels[5:], 15))
    assert expected_calibration_error(probs[:4:-1], labels[:4:-1], n_bins=15) == expected
    pandas = pytest.importorskip("pandas")
    frame, series = pandas.DataFrame(probs)[5:], pandas.Series(labels)[5:]
    assert expected_calibration_error(frame, series, n_bins=15) == expected
