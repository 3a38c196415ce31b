"""An Optuna search for each family's settings. It never scores a test row."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from bayes_kernels._runtime.files import write_json
from bayesian_transformer._data.errors import DataError
from benchmarks._imdb import metrics, networks
from benchmarks._imdb.recipe import Recipe, Recipes
from benchmarks._imdb.runs import Run
from benchmarks._imdb.splits import Splits

log = logging.getLogger("imdb")

FILE = "sweep_results.json"
_FORMAT_VERSION = 1
_RANDOM_TRIALS = 5  # before the sampler starts to model the results

# A list holds choices, and a pair is a range on a log scale.
_SHARED: dict[str, Any] = {
    "lr": (3e-4, 4e-3),
    "embedding_lr": (3e-3, 5e-2),
    "embedding_eps": (3e-4, 1e-2),
    "attention_gain": (1.0, 5.0),
    "dropout": [0.05, 0.1, 0.2],
    "word_dropout": [0.0, 0.1, 0.2],
}
_SPACES = {
    "bayesian": _SHARED | {"k_permutations": [1, 3, 5, 8], "permutation_spread": (0.2, 1.0)},
    "standard": _SHARED | {"positions": ["sinusoidal", "none"]},
}


def sweep(
    recipes: Recipes,
    given: dict[str, Any],
    splits: Splits,
    trials: int,
    seed: int,
    output: Path,
    device: str,
) -> dict[str, Any]:
    """Brings each family to `trials` trials. The result file is the study's only storage.

    `best` keeps the `given` changes, with which it was found, apart from the numbers of rows.
    """
    kept = {key: x for key, x in given.items() if key not in ("train_rows", "test_rows")}
    result = _start(output / FILE, splits, seed)
    for family, given_recipe in recipes.items():
        stored = result["recipes"].get(family, dataclasses.asdict(given_recipe))
        # Every trial sets the searched settings, so a sweep outlives a change of their defaults.
        defaults = (_SPACES[family].keys() & stored) - given.keys() - given.get(family, {}).keys()
        recipe = given_recipe.with_changes({key: stored[key] for key in defaults})
        base = dataclasses.asdict(recipe)
        if stored != base:
            raise DataError(f"{output / FILE} is of another recipe; pass another --output")
        done = result["trials"].get(family, [])
        while len(done) < trials:
            settings = _suggest(_SPACES[family], recipe, done, seed)
            log.info("%s, trial %d/%d: %s", family, len(done) + 1, trials, settings)
            run = Run(
                family,
                seed,
                recipe.with_changes(settings),
                splits,
                output / "runs" / "sweep",
                device,
            )
            done.append({"settings": settings, **_validate(run)})
            best = kept.get(family, {}) | min(done, key=lambda trial: trial["nll"])["settings"]
            with FileLock(run.root / ".lock"):  # Another process may be tuning the other family.
                result = _start(output / FILE, splits, seed)
                result["recipes"][family], result["trials"][family] = base, done
                result["best"] = kept | result["best"] | {family: best}
                write_json(output / FILE, result)
            shutil.rmtree(run.folder)
    return result


def _start(path: Path, splits: Splits, seed: int) -> dict[str, Any]:
    about = {
        "format_version": _FORMAT_VERSION,
        "data": splits.corpus.name,
        "fingerprint": splits.corpus.fingerprint,
        "seed": seed,
    }
    if not path.exists():
        return about | {"best": {}, "recipes": {}, "trials": {}}
    try:
        earlier = json.loads(path.read_text(encoding="utf-8"))
        other = [key for key in about if key != "data" and earlier[key] != about[key]]
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"cannot resume from {path} ({error!r}); pass another --output") from error
    if other:
        raise DataError(f"{path} is of another {other[0]}; pass another --output")
    return earlier


def _suggest(
    space: dict[str, Any], recipe: Recipe, done: list[dict[str, Any]], seed: int
) -> dict[str, Any]:
    """The recipe itself comes first. Later ones depend on the finished trials alone."""
    import optuna

    if not done:
        return {name: getattr(recipe, name) for name in space}
    ranges: dict[str, optuna.distributions.BaseDistribution] = {}
    for name, x in space.items():
        first = getattr(recipe, name)  # which may lie outside the space
        if isinstance(x, list):
            ranges[name] = optuna.distributions.CategoricalDistribution(sorted({*x, first}))
        else:
            low, high = min(x[0], first), max(x[1], first)
            ranges[name] = optuna.distributions.FloatDistribution(low, high, log=low > 0)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed + len(done))
    study = optuna.create_study(sampler=sampler)
    study.add_trials(
        optuna.trial.create_trial(params=t["settings"], distributions=ranges, value=t["nll"])
        for t in done
    )
    return study.ask(ranges).params


def _validate(run: Run) -> dict[str, float]:
    """The loss after calibration is the objective: on few rows it is less noisy than accuracy."""
    texts = run.splits.validation
    logits = networks.score(run.trained()[0], texts.ids)["pass_logits"]
    p = metrics.predict(logits, texts.labels, metrics.fit_temperature(logits, texts.labels))
    log.info("validation NLL %.4f, accuracy %.4f", p.nll(), p.accuracy())
    return {"nll": p.nll(), "accuracy": p.accuracy()}
