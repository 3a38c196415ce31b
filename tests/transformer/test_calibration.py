import numpy as np
import pytest
import torch

from bayesian_transformer.calibration import expected_calibration_error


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
