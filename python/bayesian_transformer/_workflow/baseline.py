"""TF-IDF of words and their pairs, with a linear model: what the model has to beat."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression, Ridge

from bayesian_transformer._data.tasks import Task
from bayesian_transformer._workflow.rows import Labelled
from bayesian_transformer._workflow.tokens import chunks

_WORDS = r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\S"  # CJK by character
_MOST_WEIGHTS = 2**20  # the solver keeps some thirty copies of them
_STRENGTHS = (1.0, 10.0, 100.0)  # the inverse of the penalty


def baseline_decisions(training: Labelled, tuning: Labelled, texts: list[str]) -> list[np.ndarray]:
    """For each task, a table like its targets. The penalty is the best on the `tuning` rows."""
    counts = [_counts(x) for x in (training.texts, tuning.texts, texts)]
    spread = np.bincount(counts[0].indices, minlength=counts[0].shape[1])
    outputs = max(len(x.labels) if x.kind == "class" else 1 for x in training.tasks)
    kept = np.argsort(-spread, kind="stable")[: max(_MOST_WEIGHTS // outputs, 1000)]
    kept = np.sort(kept[spread[kept] >= min(2, spread.max())])
    counts = [x[:, kept] for x in counts]
    weights = TfidfTransformer(sublinear_tf=True).fit(counts[0])
    x, tuned_on, asked = (weights.transform(x, copy=False) for x in counts)
    by_task = zip(training.tasks, training.by_task(), tuning.by_task(), strict=True)
    return [_tuned(task, x, y, tuned_on, wanted)(asked) for task, y, wanted in by_task]


def _counts(texts: list[str]) -> Any:
    hashed = HashingVectorizer(
        token_pattern=_WORDS,
        ngram_range=(1, 2),
        n_features=2**22,
        alternate_sign=False,
        norm=None,
        dtype=np.float32,
    )
    return sparse.vstack([hashed.transform(chunk) for chunk in chunks(texts)], format="csr")


def _tuned(
    task: Task, x: Any, y: np.ndarray, tuned_on: Any, wanted: np.ndarray
) -> Callable[[Any], np.ndarray]:
    if not (known := ~np.isnan(y[:, 0])).all():
        x, y = x[known], y[known]

    def fitted(strength: float) -> Callable[[Any], np.ndarray]:
        models = [_fit(task, x, column, strength) for column in y.T]
        return lambda rows: np.stack([predict(rows) for predict in models], axis=1)

    def error(predict: Callable[[Any], np.ndarray]) -> float:
        gaps = predict(tuned_on) - wanted
        return np.nansum(gaps**2 if task.kind == "number" else np.sign(np.abs(gaps)))

    return min(map(fitted, _STRENGTHS[::-1]), key=error)


def _fit(task: Task, x: Any, y: np.ndarray, strength: float) -> Callable[[Any], np.ndarray]:
    if y.min() == y.max():
        return lambda rows: np.full(rows.shape[0], y[0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        if task.kind != "number":
            return LogisticRegression(C=strength, max_iter=200).fit(x, y.astype(int)).predict
        centre = y.mean()  # fp32 would round a year's or a price's last digits away
        model = Ridge(alpha=3 / strength).fit(x, y - centre)
    return lambda rows: model.predict(rows) + centre
