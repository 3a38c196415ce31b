"""How well a task's answers match its labels. All take the labelled rows alone."""

from typing import Any

import numpy as np
import torch

from bayesian_transformer._data.tasks import Task
from bayesian_transformer._workflow.answers import Answers

_BINS = 10
_COVERAGES = (0.2, 0.4, 0.6, 0.8, 0.9, 1.0)


def headline(task: Task, decisions: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """The first is what two models are compared by."""
    if task.kind == "number":
        gaps = decisions - targets
        return {"rmse": float(np.sqrt(np.mean(gaps**2))), "mae": float(np.abs(gaps).mean())}
    right, wrong, missed = label_counts(task, decisions, targets).T
    accuracy, weights = float((decisions == targets).all(1).mean()), 2 * right + wrong + missed
    if task.kind == "labels":
        micro = float(2 * right.sum() / weights.sum()) if weights.any() else 1.0
        return {"micro_f1": micro, "accuracy": accuracy}
    macro = float(np.mean(2 * right[weights > 0] / weights[weights > 0]))
    return {"accuracy": accuracy, "macro_f1": macro}


def is_better(task: Task, one: dict[str, float], other: dict[str, float]) -> bool:
    a, b = (next(iter(x.values())) for x in (one, other))
    return a < b if task.kind == "number" else a > b


def label_counts(task: Task, decisions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each class or label: how often it was rightly given, wrongly given, and missed."""
    if task.kind == "labels":
        given, true = decisions == 1, targets == 1
        return np.stack([x.sum(0) for x in (given & true, given & ~true, ~given & true)], axis=1)
    given, true = decisions[:, 0].astype(int), targets[:, 0].astype(int)
    parts = given[given == true], given[given != true], true[given != true]
    return np.stack([np.bincount(x, minlength=len(task.labels)) for x in parts], axis=1)


def errors(task: Task, found: Answers, targets: np.ndarray) -> np.ndarray:
    """For each row: 1 if it is wrong, or how far off its number is."""
    gaps = np.abs(found.decisions(task) - targets).max(1)
    return gaps if task.kind == "number" else np.sign(gaps)


def summary(task: Task, found: Answers, targets: np.ndarray) -> dict[str, Any]:
    wrong, answered = errors(task, found, targets), ~found.needs_review
    out: dict[str, Any] = {"rows": len(targets), **headline(task, found.decisions(task), targets)}
    if task.kind == "number":
        low, high = found.values[:, 1], found.values[:, 2]
        width = float(np.mean(high - low))
        out["interval_coverage"] = float(((low <= targets[:, 0]) & (targets[:, 0] <= high)).mean())
        out["interval_width"] = width if np.isfinite(width) else None
    else:
        out["nll"] = _nll(task, found.values, targets)
        bins = reliability(found.confidence(task), wrong)
        out["ece"] = sum(x["rows"] * abs(x["confidence"] - x["accuracy"]) for x in bins) / len(
            wrong
        )
    out["answered"] = float(answered.mean())
    out["error_when_answered"] = float(wrong[answered].mean()) if answered.any() else None
    return out


def _nll(task: Task, probs: np.ndarray, targets: np.ndarray) -> float:
    if task.kind == "labels":
        chances = np.where(targets == 1, probs, 1 - probs)
    else:
        chances = np.take_along_axis(probs, targets.astype(int), axis=1)
    floor = torch.finfo(torch.float32).eps if task.kind == "labels" else 1e-30
    return float(-np.log(chances.astype(float).clip(floor)).sum(1).mean())


def reliability(confidence: np.ndarray, wrong: np.ndarray) -> list[dict[str, float]]:
    """Of each tenth of the range of confidence that has rows."""
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    inside = (bins == at for at in np.unique(bins))
    return [
        {
            "rows": int(rows.sum()),
            "confidence": float(confidence[rows].mean()),
            "accuracy": float(1 - wrong[rows].mean()),
        }
        for rows in inside
    ]


def risk_coverage(uncertainty: np.ndarray, wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share answered and the mean error among them, at each distinct uncertainty."""
    _, groups, counts = np.unique(uncertainty, return_inverse=True, return_counts=True)
    answered = counts.cumsum()
    return answered / len(wrong), np.bincount(groups, wrong).cumsum() / answered


def risk_table(uncertainty: np.ndarray, wrong: np.ndarray) -> list[dict[str, float]]:
    coverage, risk = risk_coverage(uncertainty, wrong)
    points = np.unique(np.searchsorted(coverage, _COVERAGES))
    return [{"coverage": float(coverage[at]), "error": float(risk[at])} for at in points]
