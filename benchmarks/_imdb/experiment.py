"""The comparison from end to end: train, score, time, and write every output."""

import argparse
import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from bayes_kernels._runtime.files import atomic_path, write_json
from bayes_kernels._tools import info
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import source_name
from benchmarks._imdb import command, exports, plots, report, shift, summary, timing, use_cases
from benchmarks._imdb.data import load_corpus, load_outside
from benchmarks._imdb.recipe import QUICK, make_recipes
from benchmarks._imdb.splits import Splits, make_splits
from benchmarks._imdb.study import LABELS, Outcome, Study

log = logging.getLogger("imdb")

_FORMAT_VERSION = 1
_FEWEST_VALIDATION_ROWS = 100
_MOST_SHARED = 0.01  # of the test texts; half as many of IMDB's are in its training split


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = command.make_parser(description)
    add = parser.add_argument
    default = ["bayesian", "standard"]
    add("--models", nargs="+", choices=[*LABELS, "all"], default=default, help="the rows")
    add("--other-runs", type=command.count, help="the most seeds of rows besides those two")
    add("--reuse-runs", action="store_true", help="take runs that other code or devices made")
    add("--overwrite", action="store_true", help="replace a report of other data or settings")
    add("--use-cases", action="store_true", help="add few rows, active learning and a long run")
    add(
        "--shift",
        nargs=2,
        action="append",
        default=[],
        metavar=("SOURCE", "SPLIT"),
        help="outside text to tell from the test set, such as: fancyzhx/ag_news test; repeatable",
    )
    return parser


def run(args: argparse.Namespace, runs: int) -> None:
    args.output = command.output_folder(args)
    with command.logged(args.output):
        command.require("matplotlib", "sklearn", "scipy")
        recipes = make_recipes(QUICK if args.quick else {}, args.recipe)
        splits = make_splits(load_corpus(args), recipes["bayesian"])
        cautions = _cautions(splits)
        for caution in cautions:
            log.warning("%s", caution)
        outside = {}  # Read now, so that a wrong path does not wait for the training.
        for source, split in args.shift:
            name = f"{Path(source_name(source)).name}/{split}"
            if name in outside:
                raise DataError(f"two --shift sets are named {name}; rename or remove one")
            texts = load_outside(source, split, splits.corpus.tokenizer)
            outside[name] = shift.sample(name, splits.test.ids, texts)
        seeds = list(range(args.seed, args.seed + runs))
        study = Study(
            recipes, splits, seeds, args.output, args.device, args.other_runs, args.reuse_runs
        )
        if not args.overwrite:
            _refuse_to_replace(study)
        rows = [row for row in LABELS if row in args.models or "all" in args.models]

        outcomes = _outcomes(study, rows)
        results = _results(study, outcomes) | {"timing": timing.time_rows(study, rows)}
        results["cautions"] = cautions
        _write(results, outcomes, args.output)
        if earlier := exports.of_other_rows(args.output, rows):
            log.warning("Left from an earlier run, and not in this report: %s", ", ".join(earlier))
        if outside:
            results["shift"] = use_cases.shifted_text(study, outside)
        if args.use_cases:
            results["few_rows"] = use_cases.few_rows(study)
            results["active_learning"] = use_cases.active_learning(study)
            results["long_run"] = use_cases.long_run(study)
        if outside or args.use_cases:
            _write(results, outcomes, args.output)
    print(report.markdown(results))


def _refuse_to_replace(study: Study) -> None:
    """A report and its models may only give way to more of the same."""
    path = study.output / "benchmark_results.json"
    if not path.exists():
        return
    cure = "pass another --output, or --overwrite"
    try:
        earlier = json.loads(path.read_text(encoding="utf-8"))
        recipes = {family: dataclasses.asdict(x) for family, x in study.recipes.items()}
        same = {
            "other data": earlier["data"]["fingerprint"] == study.splits.corpus.fingerprint,
            "another recipe": all(
                x.items() <= recipes[k].items() for k, x in earlier["recipes"].items()
            ),
            "other seeds": set(earlier["seeds"]) <= set(study.seeds),
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"cannot read {path} ({error!r}); {cure}") from error
    for what in (what for what, agrees in same.items() if not agrees):
        raise DataError(f"{study.output} holds the results of {what}; {cure}")


def _cautions(splits: Splits) -> list[str]:
    """What about the data would make the figures mislead."""
    found, trained = [], set(splits.train.strings)
    shared = sum(text in trained for text in splits.test.strings)
    if shared > _MOST_SHARED * len(splits.test):
        found.append(
            f"{shared:,} of the {len(splits.test):,} test texts are also training texts, "
            "which flatters every model."
        )
    if len(splits.validation) < _FEWEST_VALIDATION_ROWS:
        found.append(
            f"The temperature is fitted to only {len(splits.validation)} row(s), so confidence, "
            "uncertainty, NLL and ECE can be far off. Add training rows, or raise the recipe's "
            "validation_share."
        )
    return found


def _outcomes(study: Study, rows: list[str]) -> dict[str, list[Outcome]]:
    outcomes: dict[str, list[Outcome]] = {row: [] for row in rows}
    for seed in study.seeds:
        for row in rows:
            if seed not in study.seeds_of(row):
                continue
            outcome = study.outcome(row, seed)
            log.info("%s, seed %d: test accuracy %.4f", row, seed, outcome.figures["accuracy"])
            if not outcomes[row]:
                exports.export(study, row, outcome)
            outcomes[row].append(outcome)
    return outcomes


def _results(study: Study, outcomes: dict[str, list[Outcome]]) -> dict[str, Any]:
    splits, corpus = study.splits, study.splits.corpus
    models = {
        row: {
            "parameters": found[0].facts["parameters"],
            "summary": summary.summarise([outcome.figures for outcome in found]),
            "runs": [
                {"seed": o.seed, "calibration_temperature": o.temperature, **o.figures}
                | ({} if o.mix is None else {"ngram_mix": o.mix.tolist()})
                | {
                    key: x
                    for key, x in o.facts.items()
                    if key not in ("parameters", "permutations")
                }
                for o in found
            ],
        }
        for row, found in outcomes.items()
    }
    others = [row for row in outcomes if row != "bayesian" and "bayesian" in outcomes]
    return {
        "format_version": _FORMAT_VERSION,
        "data": {
            "name": corpus.name,
            "fingerprint": corpus.fingerprint,
            "classes": corpus.classes,
            "train_rows": len(splits.train),
            "validation_rows": len(splits.validation),
            "test_rows": len(splits.test),
            "test_rows_in_file": len(corpus.test),
        },
        "machine": info.machine(study.device),
        "seeds": study.seeds,
        "recipes": {family: dataclasses.asdict(x) for family, x in study.recipes.items()},
        "models": models,
        "bayesian_minus": {x: summary.compare(outcomes["bayesian"], outcomes[x]) for x in others},
    }


def _write(results: dict[str, Any], outcomes: dict[str, list[Outcome]], output: Path) -> None:
    write_json(output / "benchmark_results.json", results)
    with atomic_path(output / "BENCHMARK_REPORT.md") as path:
        path.write_text(report.markdown(results), encoding="utf-8")
    plots.draw_all(results, {row: found[0].test for row, found in outcomes.items()}, output)
