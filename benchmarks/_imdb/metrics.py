"""From a model's passes to calibrated predictions, and from those to figures."""

import dataclasses
import warnings

import torch
from torch import Tensor

from bayesian_transformer import calibration
from bayesian_transformer._common.decomposition import decompose_uncertainty
from bayesian_transformer.calibration._temperature import fit_to_passes

COVERAGE = 0.8  # the share of rows answered under abstention
Figures = dict[str, float | None]  # None where a figure is undefined, as without errors


@dataclasses.dataclass(frozen=True)
class Predictions:
    probs: Tensor  # (N, classes)
    uncertainty: dict[str, Tensor]  # total, aleatoric and epistemic, in nats
    labels: Tensor

    @property
    def errors(self) -> Tensor:
        return self.probs.argmax(1) != self.labels

    @property
    def doubt(self) -> Tensor:
        """Minus the top probability."""
        return -self.probs.amax(1)

    def accuracy(self) -> float:
        return 1 - self.errors.double().mean().item()

    def nll(self) -> float:
        return calibration.negative_log_likelihood(self.probs, self.labels)

    def ece(self) -> float:
        return calibration.expected_calibration_error(self.probs, self.labels)


def fit_temperature(pass_logits: Tensor, labels: Tensor) -> float:
    scaler = calibration.TemperatureScaler()
    with warnings.catch_warnings():  # Small runs may be no better than chance; the figures say so.
        warnings.filterwarnings("ignore", "No temperature is best")
        fit_to_passes(scaler, pass_logits, labels)
    return scaler.temperature.item()


def predict(pass_logits: Tensor, labels: Tensor, temperature: float = 1.0) -> Predictions:
    """As the classifier's `predict` does, from (N, passes, classes)."""
    probs = (pass_logits.double() / temperature).softmax(2)
    return Predictions(probs.mean(1), decompose_uncertainty(probs, dim=1), labels)


def figures(p: Predictions) -> Figures:
    total = p.uncertainty["total"]
    return {
        "accuracy": p.accuracy(),
        "nll": p.nll(),
        "ece": p.ece(),
        "error_auroc": auroc(total, p.errors),
        "error_correlation": correlation(total, p.errors),
        "accuracy_at_coverage": accuracy_at_coverage(total, p.errors),
        "top_probability_error_auroc": auroc(p.doubt, p.errors),
        "top_probability_accuracy_at_coverage": accuracy_at_coverage(p.doubt, p.errors),
    }


def auroc(score: Tensor, errors: Tensor) -> float | None:
    return calibration.error_auroc(score, errors) if 0 < errors.sum() < len(errors) else None


def correlation(score: Tensor, errors: Tensor) -> float | None:
    """Pearson's, with 0/1 errors."""
    pair = torch.stack([score.double(), errors.double()])
    return None if (pair == pair[:, :1]).all(1).any() else pair.corrcoef()[0, 1].item()


def accuracy_at_coverage(score: Tensor, errors: Tensor) -> float:
    """Rows that tie at the cut count in proportion, so that their order does not matter."""
    answered = max(round(COVERAGE * len(errors)), 1)
    cut = score.kthvalue(answered).values
    below, wrong = score < cut, errors.double()
    mistakes = wrong[below].sum() + (answered - below.sum()) * wrong[score == cut].mean()
    return 1 - mistakes.item() / answered
