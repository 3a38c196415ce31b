"""The classifier's n-gram regression, fitted once for all the models that mix it in."""

import logging
import time

import torch
from torch import Tensor

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.texts import Texts
from bayesian_transformer.hf._models.ngrams import NgramPath, fit_mix, fit_ngrams
from bayesian_transformer.hf._predict.inputs import length_batches
from bayesian_transformer.hf._tasks.tasks import Tasks
from benchmarks._imdb.splits import Splits

log = logging.getLogger("imdb")


def fit(texts: Texts, classes: int) -> NgramPath:
    path = fit_ngrams(texts.ids, texts.labels[:, None], Tasks.of_classes(classes))
    if path is None:
        raise DataError("no token is in two training texts; add rows, or set ngrams to false")
    return path


def logits(path: NgramPath, texts: list[Tensor]) -> Tensor:
    found = torch.zeros(len(texts), len(path.bias))
    for rows, ids, real in length_batches(texts, 2**14):
        found[rows] = path(ids, real)
    return found


def fit_and_score(splits: Splits) -> tuple[dict[str, dict[str, Tensor]], dict[str, float]]:
    log.info("ngrams: fitting")
    start, path = time.perf_counter(), fit(splits.train, len(splits.corpus.classes))
    facts = {"parameters": path.weight.numel(), "seconds": time.perf_counter() - start}
    scored = {
        key: {"pass_logits": logits(path, x.ids)[:, None]} for key, x in splits.scored().items()
    }
    return scored | {"model": path.state_dict()}, facts


def restored(state: dict[str, Tensor]) -> NgramPath:
    path = NgramPath(len(state["buckets"]), len(state["bias"]))
    path.load_state_dict(state)
    return path


def factors(own: Tensor, of_ngrams: Tensor, labels: Tensor) -> Tensor:
    """The two with which `calibrate` mixes a network's (N, classes) logits and the n-grams'."""
    return fit_mix(own, of_ngrams, labels[:, None], Tasks.of_classes(own.shape[1])[0])


def mixed(
    passes: dict[str, Tensor], of_ngrams: dict[str, Tensor], labels: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """As `calibrate` mixes (N, passes, classes) logits, by split; and the two factors.

    `labels` are those of "validation".
    """
    mix = factors(passes["validation"].mean(1), of_ngrams["validation"][:, 0], labels).float()
    return {split: mix[0] * x + mix[1] * of_ngrams[split] for split, x in passes.items()}, mix
