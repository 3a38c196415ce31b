"""Logistic regression on word 1- and 2-grams, weighted by naive Bayes (Wang and Manning, 2012)."""

import logging
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks._imdb.data import DataError
from benchmarks._imdb.splits import Splits

log = logging.getLogger("imdb")

_STRENGTHS = (0.03, 0.1, 0.3, 1.0)  # scikit-learn's C, chosen by validation accuracy
_WORDS = r"[\w']+|[^\w\s]"


def fit_and_score(splits: Splits) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """It reads whole texts, however the recipe cuts them for the transformers."""
    from sklearn.feature_extraction.text import CountVectorizer

    log.info("naive_bayes: fitting")
    start = time.perf_counter()
    vectorizer = CountVectorizer(ngram_range=(1, 2), binary=True, token_pattern=_WORDS)
    try:
        train = vectorizer.fit_transform(splits.train.strings)
    except ValueError as error:
        raise DataError(f"naive_bayes finds no words in the training texts: {error}") from error
    features = {key: vectorizer.transform(x.strings) for key, x in splits.scored().items()}
    labels, classes = splits.train.labels.numpy(), len(splits.corpus.classes)
    targets = [labels == c for c in ([1] if classes == 2 else range(classes))]

    def accuracy(lines: list[tuple[np.ndarray, float]]) -> float:
        guesses = _logits(features["validation"], lines).argmax(1)
        return (guesses == splits.validation.labels).double().mean().item()

    fits = {c: [_fit_line(train, target, c) for target in targets] for c in _STRENGTHS}
    best = max(fits, key=lambda c: accuracy(fits[c]))
    tensors = {key: {"pass_logits": _logits(x, fits[best])[:, None]} for key, x in features.items()}
    parameters = len(targets) * (train.shape[1] + 1)
    return tensors, {"parameters": parameters, "C": best, "seconds": time.perf_counter() - start}


def _fit_line(features: Any, target: np.ndarray, strength: float) -> tuple[np.ndarray, float]:
    """One class against the rest: weights on the unscaled features, and an intercept."""
    from sklearn.linear_model import LogisticRegression

    if target.all() or not target.any():
        raise DataError("naive_bayes needs training rows of every class")
    inside, outside = (1 + features.T @ rows.astype(np.float64) for rows in (target, ~target))
    ratios = np.log(inside / inside.sum()) - np.log(outside / outside.sum())
    model = LogisticRegression(C=strength, solver="liblinear", dual=True, max_iter=1000)
    model.set_params(random_state=0).fit(features.multiply(ratios).tocsr(), target)
    return model.coef_[0] * ratios, model.intercept_[0]


def _logits(features: Any, lines: list[tuple[np.ndarray, float]]) -> Tensor:
    margins = [features @ weights + intercept for weights, intercept in lines]
    if len(margins) == 1:
        margins.insert(0, np.zeros_like(margins[0]))
    return torch.from_numpy(np.stack(margins, 1)).float()
