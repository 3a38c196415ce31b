"""Logistic regression on word 1- and 2-grams, weighted by naive Bayes (Wang and Manning, 2012)."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesian_transformer._data.errors import DataError
from benchmarks._imdb.splits import Splits

log = logging.getLogger("imdb")

_STRENGTHS = (0.03, 0.1, 0.3, 1.0)  # scikit-learn's C, chosen by validation accuracy
_WORDS = r"[\w']+|[^\w\s]"
_Line = tuple[np.ndarray, float]


@dataclasses.dataclass(frozen=True)
class Model:
    """It reads whole texts, however the recipe cuts them for the transformers."""

    vectorizer: Any
    lines: list[_Line]
    strength: float

    def __call__(self, strings: Sequence[str]) -> Tensor:
        """(N, classes) logits."""
        return _logits(self.vectorizer.transform(strings), self.lines)


def fit(splits: Splits, strengths: Sequence[float] = _STRENGTHS) -> Model:
    from sklearn.feature_extraction.text import CountVectorizer

    vectorizer = CountVectorizer(ngram_range=(1, 2), binary=True, token_pattern=_WORDS)
    try:
        train = vectorizer.fit_transform(splits.train.strings)
    except ValueError as error:
        raise DataError(f"naive_bayes finds no words in the training texts: {error}") from error
    validation = vectorizer.transform(splits.validation.strings)
    labels, classes = splits.train.labels.numpy(), len(splits.corpus.classes)
    targets = [labels == c for c in ([1] if classes == 2 else range(classes))]

    def accuracy(model: Model) -> float:
        guesses = _logits(validation, model.lines).argmax(1)
        return (guesses == splits.validation.labels).double().mean().item()

    models = (Model(vectorizer, [_fit_line(train, x, c) for x in targets], c) for c in strengths)
    return max(models, key=accuracy)


def fit_and_score(splits: Splits) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    log.info("naive_bayes: fitting")
    start = time.perf_counter()
    model = fit(splits)
    tensors = {
        key: {"pass_logits": model(x.strings)[:, None]} for key, x in splits.scored().items()
    }
    return tensors, {
        "parameters": sum(len(weights) + 1 for weights, _ in model.lines),
        "C": model.strength,
        "seconds": time.perf_counter() - start,
    }


def _fit_line(features: Any, target: np.ndarray, strength: float) -> _Line:
    """One class against the rest: weights on the unscaled features, and an intercept."""
    from sklearn.linear_model import LogisticRegression

    if target.all() or not target.any():
        raise DataError("naive_bayes needs training rows of every class")
    inside, outside = (1 + features.T @ rows.astype(np.float64) for rows in (target, ~target))
    ratios = np.log(inside / inside.sum()) - np.log(outside / outside.sum())
    model = LogisticRegression(C=strength, solver="liblinear", dual=True, max_iter=1000)
    model.set_params(random_state=0).fit(features.multiply(ratios).tocsr(), target)
    return model.coef_[0] * ratios, model.intercept_[0]


def _logits(features: Any, lines: list[_Line]) -> Tensor:
    margins = [features @ weights + intercept for weights, intercept in lines]
    if len(margins) == 1:
        margins.insert(0, np.zeros_like(margins[0]))
    return torch.from_numpy(np.stack(margins, 1)).float()
