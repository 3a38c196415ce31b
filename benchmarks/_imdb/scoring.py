"""Figures and plots of a classifier's predictions on labelled texts."""

from pathlib import Path
from typing import Any

from torch import Tensor

from bayesian_transformer import calibration
from benchmarks._files import atomic_path


def figures(out: dict[str, Any], labels: Tensor) -> dict[str, Any]:
    """From the result of `predict`. `forward` is what `Trainer` and `pipeline` report."""
    errors, forward = _errors(out["probs"], labels), out["logits"].softmax(1)
    answered = ~out["needs_review"].cpu()
    return {
        "rows": len(labels),
        "predict": _quality(out["probs"], labels),
        "predict_uncalibrated": _quality(_uncalibrated(out), labels),
        "forward": _quality(forward, labels),
        "error_auroc": {name: _auroc(x, errors) for name, x in _doubts(out).items()},
        "answered": {
            "coverage": answered.double().mean().item(),
            "error_rate": errors[answered].double().mean().item() if answered.any() else None,
        },
    }


def plot(out: dict[str, Any], labels: Tensor, stem: Path) -> None:
    from matplotlib.figure import Figure

    axes = {
        name: Figure(figsize=(5.5, 4.5), layout="constrained").subplots()
        for name in ("reliability", "risk_coverage")
    }
    for label, probs in (("Uncalibrated", _uncalibrated(out)), ("Calibrated", out["probs"])):
        calibration.plot_reliability(probs, labels, ax=axes["reliability"], label=label)
    errors, doubts = _errors(out["probs"], labels), _doubts(out)
    shown = {"total": "Total", "epistemic": "Epistemic", "layer_total": "The layer's own total"}
    for name, label in shown.items():
        calibration.plot_risk_coverage(doubts[name], errors, ax=axes["risk_coverage"], label=label)
    for name, ax in axes.items():
        ax.set_title(f"predict on {len(labels):,} test rows")
        with atomic_path(stem.with_name(f"{stem.name}_{name}.png")) as path:
            ax.get_figure(root=True).savefig(path, dpi=110)  # type: ignore[union-attr]


def _doubts(out: dict[str, Any]) -> dict[str, Tensor]:
    return {
        **out["uncertainty"],
        "top_probability": -out["probs"].amax(1),
        "layer_total": out["layer_uncertainty"],
    }


def _uncalibrated(out: dict[str, Any]) -> Tensor:
    return out["pass_logits"].softmax(2).mean(1)


def _errors(probs: Tensor, labels: Tensor) -> Tensor:
    return probs.argmax(1).cpu() != labels


def _quality(probs: Tensor, labels: Tensor) -> dict[str, float | None]:
    errors = _errors(probs, labels)
    return {
        "accuracy": 1 - errors.double().mean().item(),
        "nll": calibration.negative_log_likelihood(probs, labels),
        "brier": calibration.brier_score(probs, labels),
        "ece": calibration.expected_calibration_error(probs, labels),
        "top_probability_error_auroc": _auroc(-probs.amax(1), errors),
    }


def _auroc(doubt: Tensor, errors: Tensor) -> float | None:
    return calibration.error_auroc(doubt, errors) if 0 < errors.sum() < len(errors) else None
