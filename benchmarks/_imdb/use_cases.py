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
from benchmarks._imdb import metrics, networks, shift, summary
from benchmarks._imdb.recipe import FAMILIES, Recipe
from benchmarks._imdb.runs import Run, Scores
from benchmarks._imdb.splits import make_splits
from benchmarks._imdb.study import Study, evaluate

log = logging.getLogger("imdb")

SMALL = {"d_model": 64, "train_length": 128, "test_length": 128, "test_rows": 2000}
_SEEDS = 3
_SIZES = (500, 2000, 8000)
_FEWEST_ROWS_SEEN = 4000  # a small set gets more epochs, or it would get only a few dozen steps
_POOL = 4000
_LABELLED_SHARES = (1 / 8, 1 / 4, 1 / 2)
_PICKERS = {"bayesian": ("random", "total", "epistemic"), "standard": ("random", "top_probability")}


def shifted_text(study: Study, outside: dict[str, list[Tensor]]) -> dict[str, Any]:
    """AUROCs of the full-size models, by outside set and then by "<family>/<score>"."""
    runs: dict[str, list[dict[str, float]]] = {name: [{} for _ in study.seeds] for name in outside}
    for index, seed in enumerate(study.seeds):
        for family in FAMILIES:
            log.info("%s, seed %d: shifted text", family, seed)
            network = study.run(family, seed).trained()[0]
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
            outcomes = [evaluate(run.scores(), run.splits, run.seed) for run in runs]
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


def _small_run(study: Study, family: str, seed: int, rows: int) -> Run:
    full = study.recipes[family]
    rows = min(rows, len(study.splits.train))
    heads = Recipe.n_heads if SMALL["d_model"] % full.n_heads else full.n_heads
    recipe = _for_rows(full.with_changes(SMALL | {"train_rows": rows, "n_heads": heads}), rows)
    splits = make_splits(study.splits.corpus, recipe)
    return Run(family, seed, recipe, splits, study.output / "runs" / "small", study.device)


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
                doubt = _doubt(network, pool.select(rest), picker)
                order = torch.cat([order[:labelled], rest[doubt.argsort(descending=True)]])
            network, curve[str(budget)] = _fit(run, pool.select(order[:budget]))
        log.info("%s, picking by %s: %s", run.title, picker, curve)
        curves[picker] = curve
    return Scores({}, curves)


def _fit(run: Run, texts: Texts) -> tuple[Any, float]:
    network = run.untrained()
    training.train(network, texts, _for_rows(run.recipe, len(texts)), run.seed, title=run.title)
    return network, _predict(network, run.splits.test).accuracy()


def _predict(network: Any, texts: Texts) -> metrics.Predictions:
    return metrics.predict(networks.score(network, texts.ids)["pass_logits"], texts.labels)


def _doubt(network: Any, texts: Texts, picker: str) -> Tensor:
    p = _predict(network, texts)
    return p.doubt if picker == "top_probability" else p.uncertainty[picker]
