import pytest
import torch
from torch.nn.functional import cross_entropy

from bayesian_transformer.calibration import TemperatureScaler


def calibrated(n=2000, classes=4):
    logits = 2 * torch.randn(n, classes, dtype=torch.float64)
    return logits, torch.multinomial(logits.softmax(1), 1)[:, 0]


@pytest.mark.parametrize("scale", [1e-20, 1e-4, 0.5, 3, 1e4, 1e30])
def test_finds_the_minimum_at_any_scale(scale):
    logits, labels = calibrated()
    scaler = TemperatureScaler().fit(scale * logits, labels)
    assert scaler.temperature.item() / scale == pytest.approx(1, abs=0.1)
    scaled = scaler(scale * logits)
    for nearby in (0.999, 1.001):
        assert cross_entropy(scaled, labels) < cross_entropy(nearby * scaled, labels)


@pytest.mark.filterwarnings("ignore:No temperature is best")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_never_raises_the_loss(dtype):
    for _ in range(25):
        n, classes = torch.randint(2, 9, (2,)).tolist()
        logits = (torch.randn(n, classes) * 10 ** (6 * torch.rand(()) - 3)).to(dtype)
        labels = torch.randint(classes, (n,))
        scaler = TemperatureScaler().to(dtype).fit(logits, labels)
        assert 0 < scaler.temperature < torch.inf
        logits = logits.double()
        assert cross_entropy(scaler(logits), labels) <= cross_entropy(logits, labels) + 1e-12


def test_opposite_labels_flatten_the_probabilities():
    logits, _ = calibrated(50)
    with pytest.warns(UserWarning, match="no better than chance"):
        scaler = TemperatureScaler().fit(logits, logits.argmin(1))
    assert (scaler(logits).softmax(1) - 0.25).abs().max() < 1e-4
    assert torch.equal(scaler(logits).argmax(1), logits.argmax(1))


@pytest.mark.parametrize("logits", [[[2.0, 0.0]] * 3, [[1.0, 1.0]] * 3])
def test_no_errors_or_tied_logits_leave_it_at_one(logits):
    with pytest.warns(UserWarning, match="left at 1"):
        assert TemperatureScaler().fit(logits, [0, 0, 0]).temperature == 1


def test_labels_of_one_class_with_an_error():
    scaler = TemperatureScaler().fit([[1.0, 0.0]] * 3 + [[0.0, 1.0]], [0] * 4)
    assert scaler([[1.0, 0.0]]).softmax(1)[0, 0].item() == pytest.approx(0.75)


def test_huge_logits_give_finite_probabilities():
    logits, labels = calibrated()
    masked = torch.cat([logits / 10, torch.full((len(labels), 1), -3e38)], dim=1)
    scaler = TemperatureScaler().fit(masked, labels)
    assert scaler.temperature.item() == pytest.approx(0.1, rel=0.1)
    for huge in (torch.tensor([3e38, -3e38]), torch.tensor([6e4, 0], dtype=torch.float16)):
        assert scaler(huge).softmax(0).tolist() == [1, 0]


def test_state_dict():
    logits, labels = calibrated()
    with torch.inference_mode():
        fitted = TemperatureScaler().fit((3 * logits).numpy(), labels.int())
    state, loaded = fitted.state_dict(), TemperatureScaler()
    loaded.load_state_dict(state)
    assert torch.equal(loaded(logits), fitted(logits)) and loaded.temperature > 2
    assert not list(loaded.parameters())  # An optimiser must not move it.
    with pytest.raises(ValueError, match="format version 2"):
        loaded.load_state_dict(state | {"format_version": torch.tensor(2)})


@pytest.mark.parametrize(
    ("logits", "labels", "error", "message"),
    [
        (torch.empty(0, 2), [], ValueError, r"logits.*\(0, 2\)"),
        ([[1.0]], [0], ValueError, "logits.*2 or more classes"),
        ([[torch.nan, 0]], [0], ValueError, "logits.*nan"),
        ([[torch.inf, 0]], [0], ValueError, "logits.*inf"),
        ([[1.0, 0.0]], [2], ValueError, "labels.*got 2"),
        ([[1.0, 0.0]], ["yes"], TypeError, "labels.*list"),
    ],
)
def test_refuses_bad_input(logits, labels, error, message):
    with pytest.raises(error, match=message):
        TemperatureScaler().fit(logits, labels)
