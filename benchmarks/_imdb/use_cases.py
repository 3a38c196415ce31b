"""Shifted text, few training rows and active learning, against the standard model's confidence.

The fourth use, abstention, needs only the main runs' figures.
"""

import dataclasses
import itertools
import logging
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bayesian_transformer._data.texts import Texts
from bayesian_transformer._workflow import training
from benchmarks._imdb import metrics, networks, ngrams, shift, summary
from benchmarks._imdb.recipe import FAMILIES, Recipe
from benchmarks._imdb.runs import Run, Scores
from benchmarks._imdb.splits import make_splits
from benchmarks._imdb.study import Study, evaluate

log = logging.getLogger("imdb")

SMALL = {"d_model": 64, "train_length": 128, "test_length": 128, "test_rows": 2000}
_SEEDS = 3
_SIZES = (500, 2000, 8000)
_FEWEST_ROWS_SEEN = 4000  # a small set gets more epochs, or it would get only a few dozen steps
_LONG_EPOCHS = 20
_POOL = 16000
_LABELLED_SHARES = (1 / 32, 1 / 16, 1 / 8)
SELF_TRAINED = "self_trained"  # in a curve, after the numbers of labels
_PICKERS = {
    "bayesian": ("random", "total", "layer_uncertainty"),
    "standard": ("random", "top_probability"),
}


def shifted_text(study: Study, outside: dict[str, list[Tensor]]) -> dict[str, Any]:
    """AUROCs of the full-size models, by outside set and then by "<family>/<score>"."""
    runs: dict[str, list[dict[str, float]]] = {name: [{} for _ in study.seeds] for name in outside}
    for index, seed in enumerate(study.seeds):
        for family in FAMILIES:
            log.info("%s, seed %d: shifted text", family, seed)
            network = study.finished(family, seed)
            for name, texts in outside.items():
                found = shift.figures(network, study.splits.test.ids, texts)
                runs[name][index] |= {f"{family}/{score}": x for score, x in found.items()}
    return {name: summary.summarise(by_seed) for name, by_seed in runs.items()}


def few_rows(study: Study) -> dict[str, Any]:
    """Test figures by number of training rows, and then by family."""
    found: dict[str, Any] = {}
    for size in sorted({min(size, len(study.splits.train)) for size in _SIZES}):
        by_family = {}
        for family in FAMILIES:
            runs = [_small_run(study, family, seed, size) for seed in study.seeds[:_SEEDS]]
            outcomes = [evaluate(x.scores(), _of_ngrams(x), x.splits, x.seed) for x in runs]
            by_family[family] = summary.summarise([outcome.figures for outcome in outcomes])
        found[str(size)] = by_family
    return found


def active_learning(study: Study) -> dict[str, Any]:
    """Test accuracy, and its paired gain over random picks, by "<family>/<picker>" and labels."""
    found: dict[str, Any] = {}
    for family, pickers in _PICKERS.items():
        runs = [_small_run(study, family, seed, _POOL) for seed in study.seeds[:_SEEDS]]
        curves = [run.kept("active", partial(_learn_actively, run)).facts for run in runs]
        for picker in pickers:
            found[f"{family}/{picker}"] = {
                labels: {
                    "accuracy": summary.interval(ours := [c[picker][labels] for c in curves]),
                    "gain": summary.paired(ours, [c["random"][labels] for c in curves]),
                }
                for labels in curves[0][picker]
            }
    return found


def long_run(study: Study) -> list[dict[str, float]]:
    """Each epoch's record, with the orders' hardness, of one small model that trains for long."""
    run = _small_run(study, "bayesian", study.seeds[0], _SIZES[-1])
    run = dataclasses.replace(run, recipe=run.recipe.with_changes({"epochs": _LONG_EPOCHS}))
    return run.trained()[1]


def _of_ngrams(run: Run) -> Scores | None:
    return dataclasses.replace(run, name="ngrams", seed=0).scores() if run.recipe.ngrams else None


def _small_run(study: Study, family: str, seed: int, rows: int) -> Run:
    full = study.recipes[family]
    rows = min(rows, len(study.splits.train))
    heads = Recipe.n_heads if SMALL["d_model"] % full.n_heads else full.n_heads
    recipe = _for_rows(full.with_changes(SMALL | {"train_rows": rows, "n_heads": heads}), rows)
    splits = make_splits(study.splits.corpus, recipe)
    return Run(
        family, seed, recipe, splits, study.output / "runs" / "small", study.device, study.reuse
    )


def _for_rows(recipe: Recipe, rows: int) -> Recipe:
    epochs = min(math.ceil(_FEWEST_ROWS_SEEN / rows), 4 * recipe.epochs)
    return dataclasses.replace(recipe, epochs=max(recipe.epochs, epochs))


def _learn_actively(run: Run) -> Scores:
    """All pickers start from the same random rows. Each round trains a new model."""
    pool = run.splits.train
    budgets = sorted({max(round(share * len(pool)), 1) for share in _LABELLED_SHARES})
    shuffled = torch.randperm(len(pool), generator=torch.Generator().manual_seed(run.seed))
    first = _fit(run, pool.select(shuffled[: budgets[0]]))
    curves = {}
    for picker in _PICKERS[run.name]:
        order, (network, accuracy) = shuffled, first  # the labelled rows come first in `order`
        curve = {str(budgets[0]): accuracy}
        for labelled, budget in itertools.pairwise(budgets):
            if picker != "random":
                rest = order[labelled:]
                ranking = _ranking(network, pool.select(rest), picker)
                order = torch.cat([order[:labelled], rest[ranking]])
            network, curve[str(budget)] = _fit(run, pool.select(order[:budget]))
        if run.recipe.ngrams:
            curve[SELF_TRAINED] = _self_trained(run, network, pool.select(order), budgets[-1])
        log.info("%s, picking by %s: %s", run.title, picker, curve)
        curves[picker] = curve
    return Scores({}, curves)


def _fit(run: Run, texts: Texts) -> tuple[Any, float]:
    network = run.untrained(texts)
    training.train(network, texts, _for_rows(run.recipe, len(texts)), run.seed, title=run.title)
    return network, _accuracy(run, network, texts)


def _accuracy(run: Run, network: Any, for_ngrams: Texts) -> float:
    """Fits the network's n-grams anew. The validation rows fit the mix, for every picker alike."""
    held, test = run.splits.validation, run.splits.test
    if run.recipe.ngrams:
        path, network.ngrams = ngrams.fit(for_ngrams, len(run.splits.corpus.classes)), None
        own = networks.single_pass(network, held.ids)
        mix = ngrams.factors(own, ngrams.logits(path, held.ids), held.labels)
        networks.with_ngrams(network, path, mix)
    logits = networks.score(network, test.ids)["pass_logits"]
    return metrics.predict(logits, test.labels).accuracy()


def _self_trained(run: Run, network: Any, pool: Texts, labelled: int) -> float:
    """The n-grams also learn from the surer half of the unlabelled rows, as they label them.

    Their naive Bayes weights need typical texts, which a picker leaves out.
    """
    sure = ngrams.logits(network.ngrams, pool.ids[labelled:]).log_softmax(1)
    rows = sure.argsort(0, descending=True)[: len(sure) // (2 * sure.shape[1])]
    texts = pool.select(torch.cat([torch.arange(labelled), labelled + rows.flatten()]))
    guesses = torch.arange(sure.shape[1]).repeat(len(rows))
    labels = torch.cat([pool.labels[:labelled], guesses])
    return _accuracy(run, network, dataclasses.replace(texts, labels=labels))


def _ranking(network: Any, texts: Texts, picker: str) -> Tensor:
    """By falling score, taking the predicted classes in turn so that none floods the picks."""
    out = networks.score(network, texts.ids)
    p = metrics.predict(out["pass_logits"], texts.labels)
    scores = out | p.uncertainty | {"top_probability": p.doubt}
    order = scores[picker].argsort(descending=True)
    classes = torch.nn.functional.one_hot(p.probs.argmax(1)[order])
    return order[(classes.cumsum(0) * classes).sum(1).argsort(stable=True)]
