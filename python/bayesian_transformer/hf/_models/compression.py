"""Moves a classifier's tables to 8 bits, and back."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor

from bayesian_transformer.calibration import _checks
from bayesian_transformer.hf._models.classifier import BayesianTransformerForSequenceClassification
from bayesian_transformer.hf._models.embeddings import WordEmbeddings
from bayesian_transformer.hf._models.network import fitted_tables
from bayesian_transformer.hf._predict.inputs import Rows

_Model = TypeVar("_Model")


@torch.inference_mode(False)
@torch.no_grad()
def compress(model: _Model, input_ids: Rows | None = None) -> _Model:
    """Stores the classifier's tables in 8 bits, in place. Calibrate it afterwards.

    Args:
        input_ids: all the texts that it was trained on. The words that none of them has still
            hold their random start: they lose their rows, and are embedded as zero.
    """
    own = _classifier(model)
    own._refuse_compressed("compress")
    own._refuse_adapted("compress")
    words, pairs, ngrams = own.embeddings.words.weight, own.embeddings.pairs, own.ngrams
    for name, table in (("words", own.embeddings.words), ("pairs", pairs), ("ngrams", ngrams)):
        if table is not None:
            _checks.check_finite(f"the table of {name}", table.weight)
    used = words.any(1)
    if input_ids is not None:
        ids = own._read(input_ids=input_ids).ids().values
        if not len(ids):
            raise ValueError("input_ids has no token; expected the training texts")
        used &= ids.bincount(minlength=len(words)).to(words.device) > 0
    # A pair starts at zero, and stays there unless a batch holds it.
    trained = None if pairs is None else pairs.weight[1:].any(1)
    sizes = {
        "compressed_words": int(used.sum()),
        "n_pairs": 0 if trained is None else int(trained.sum()),
    }
    new = _empty_parts(own, sizes)
    new["embeddings"].words.rows.copy_(used.cumsum(0) * used)
    new["embeddings"].words.table.fill(_after_zeros(words[used]))
    if sizes["n_pairs"]:
        new["embeddings"].pairs.buckets.copy_(pairs.buckets[trained])
        new["embeddings"].pairs.table.fill(_after_zeros(pairs.weight[1:][trained]))
    if ngrams is not None:
        new["ngrams"].table.fill(ngrams.weight)
    _replace(own, new, sizes)
    return model


@torch.inference_mode(False)
@torch.no_grad()
def decompress(model: _Model) -> _Model:
    """Gives a compressed classifier tables that can learn again, with the same values, in place."""
    own = _classifier(model)
    if own.config.compressed_words is None:
        return model
    sizes, old = {"compressed_words": None}, own.embeddings
    new = _empty_parts(own, sizes)
    new["embeddings"].words.weight.copy_(old.words.table(old.words.rows))
    if old.pairs is not None:
        new["embeddings"].pairs.buckets.copy_(old.pairs.buckets)
        new["embeddings"].pairs.weight.copy_(old.pairs.table())
    if own.ngrams is not None:
        new["ngrams"].weight.copy_(own.ngrams.table())
    _replace(own, new, sizes)
    return model


def _classifier(model: Any) -> Any:
    if not isinstance(model, BayesianTransformerForSequenceClassification):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a "
            "BayesianTransformerForSequenceClassification, which is nearly all tables"
        )
    return model


def _after_zeros(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 1, 0))


def _empty_parts(model: Any, sizes: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.update(sizes)
    with torch.random.fork_rng([]):  # The starting values are overwritten.
        parts = {"embeddings": WordEmbeddings(config), **fitted_tables(config, model._tasks)}
    return {
        name: part.to(model.device, model.dtype).train(model.training)
        for name, part in parts.items()
    }


def _replace(model: Any, new: dict[str, Any], sizes: dict[str, Any]) -> None:
    """Also carries over the counts, and the small parts of the n-grams."""
    for name in ("buckets", "bias", "mix") if model.ngrams is not None else ():
        getattr(new["ngrams"], name).copy_(getattr(model.ngrams, name))
    old, counts = model.token_counts, new["token_counts"]
    for name in ("tokens", "pairs"):
        into = getattr(counts, name)  # The vocabulary may have been resized since the counting.
        stored = counts.stored(old.widths(getattr(old, name)[: len(into)]))
        into[: len(stored)] = stored
    for name, part in new.items():
        setattr(model, name, part)
    model.config.update(sizes)
    model.review.clear()
