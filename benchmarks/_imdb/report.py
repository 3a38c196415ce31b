"""The results as Markdown."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks._imdb.metrics import COVERAGE
from benchmarks._imdb.study import LABELS, MEMBERS
from benchmarks._imdb.summary import Interval
from benchmarks._imdb.use_cases import SMALL

Results = dict[str, Any]
_MISSING = "n/a"
_OF_NAIVE_BAYES = (
    "For naive Bayes the epoch is its whole fit, timed once on one thread, and both times include "
    "splitting the text, which the transformers' do not. "
)


def markdown(results: Results) -> str:
    sections = (_intro, _quality, _alone, _differences, _cost, _uncertainty)
    sections += (_shift, _few_rows, _active, _long_run)  # type: ignore[assignment]
    return "\n\n".join(part for section in sections for part in section(results)) + "\n"


def _plain(text: str) -> str:
    """Users' text, which must not be read as markup or as a link."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(text.split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _number(x: Interval | None, scale: float = 1, digits: int = 3, sign: str = "") -> str:
    if x is None:
        return _MISSING
    mean = f"{scale * x['mean']:{sign}.{digits}f}"
    return mean if x["low"] is None else f"{mean} ± {scale * (x['high'] - x['mean']):.{digits}f}"


def _percent(x: Interval | None, sign: str = "") -> str:
    return _number(x, 100, 2, sign)


def _p(value: float | None) -> str:
    return _MISSING if value is None else f"{value:.2g}"


def _name(key: str) -> str:
    """ "bayesian/total" as "Bayesian, total"."""
    row, _, detail = key.partition("/")
    return f"{LABELS[row]}, {detail.replace('_', ' ')}" if detail else LABELS[row]


def _by_model(results: Results, columns: dict[str, tuple[str, Callable[..., str]]]) -> str:
    rows = (
        [LABELS[row], *(show(model["summary"].get(key)) for key, show in columns.values())]
        for row, model in results["models"].items()
    )
    return _table(["Model", *columns], rows)


def _intro(results: Results) -> list[str]:
    data, seeds = results["data"], results["seeds"]
    tested = f"all {data['test_rows']:,}"
    if data["test_rows"] < data["test_rows_in_file"]:
        tested = f"**a sample** of {data['test_rows']:,} of the {data['test_rows_in_file']:,}"
    over = f"Figures are means over seeds {seeds[0]} to {seeds[-1]}, ± their 95% interval."
    return [
        f"# Bayesian and standard transformers on {_plain(data['name'])}",
        f"Trained on {data['train_rows']:,} rows, calibrated on {data['validation_rows']:,} more, "
        f"and scored on {tested} test rows. Classes: {', '.join(map(_plain, data['classes']))}. "
        + (over if len(seeds) > 1 else f"One run, with seed {seeds[0]}.")
        + " Settings and each run's figures are in `benchmark_results.json`.",
        _recipes(results["recipes"]),
        *(f"**Caution:** {caution}" for caution in results.get("cautions", ())),
    ]


def _recipes(recipes: dict[str, dict[str, Any]]) -> str:
    """What the rows' names do not tell."""
    ours, theirs = recipes["bayesian"], recipes["standard"]
    positions = {"none": "no positions, so it ignores word order", "sinusoidal": "sinusoids"}
    sentences = [f"The standard model has {positions[theirs['positions']]}."]
    of_one = "positions k_permutations radius permutation_spread bias_peak permutation_lr bias_lr"
    if keys := [key for key in ours if ours[key] != theirs[key] and key not in of_one.split()]:
        pairs = ", ".join(f"`{key}` {ours[key]:g} and {theirs[key]:g}" for key in keys)
        sentences.append(f"The Bayesian and standard recipes differ in {pairs}.")
    return " ".join(sentences)


def _quality(results: Results) -> list[str]:
    def row(name: str, model: dict[str, Any]) -> list[str]:
        get, accuracies = model["summary"].get, [run["accuracy"] for run in model["runs"]]
        return [
            LABELS[name],
            str(len(accuracies)),
            f"{model['parameters']:,}",
            _percent(get("accuracy")),
            f"{100 * min(accuracies):.2f}",
            _percent(get("generalisation_gap")),
            *(_number(get(key)) for key in ("nll", "ece", "uncalibrated_ece")),
        ]

    header = [
        "Model",
        "Runs",
        "Parameters",
        "Accuracy, %",
        "Worst run",
        "Gap, points",
        "NLL",
        "ECE",
    ]
    parts = [
        "## Accuracy and calibration",
        _table([*header, "ECE, uncalibrated"], (row(*x) for x in results["models"].items())),
        "The gap is the accuracy on a sample of the training rows, less the test accuracy. "
        f"MC dropout has {MEMBERS} passes, and the ensemble {MEMBERS} seeds.",
        "![Comparison](benchmark_comparison.png)",
        "![Reliability](reliability.png)",
    ]
    if learned := results["models"].get("bayesian"):
        keys = ("temperature", "hardness", "diversity")
        found = ", ".join(f"{key} {_number(learned['summary'][key])}" for key in keys)
        parts.insert(3, f"The learned permutations end with {found}.")
    return parts


def _alone(results: Results) -> list[str]:
    models = {row: x for row, x in results["models"].items() if "alone_nll" in x["summary"]}
    if not models:
        return []
    columns: dict[str, tuple[str, Callable[..., str]]] = {
        "Accuracy, %": ("alone_accuracy", _percent),
        "NLL": ("alone_nll", _number),
        "Error AUROC": ("alone_error_auroc", _number),
    }
    return [
        "## The transformers alone",
        _by_model({"models": models}, columns),
        "Everywhere else, these rows have the token n-grams mixed in.",
    ]


def _differences(results: Results) -> list[str]:
    if not results["bayesian_minus"]:
        return []
    rows = (
        [
            LABELS[row],
            _percent(x["accuracy"], "+"),
            _p(x["accuracy"]["p"]),
            _p(x["mcnemar_p"]),
            *(_number(x.get(key), digits=4, sign="+") for key in ("nll", "error_auroc")),
            _percent(x.get("alone_accuracy"), "+"),
        ]
        for row, x in results["bayesian_minus"].items()
    )
    header = ["Less", "Accuracy, points", "p, over seeds", "p, over rows", "NLL", "Error AUROC"]
    return [
        "## The Bayesian model's figure, less each other's",
        _table([*header, "Accuracy alone"], rows),
        "The first p is a paired t-test's. The second is McNemar's exact test, on the first seed.",
    ]


def _cost(results: Results) -> list[str]:
    def cells(x: dict[str, Any] | None) -> list[str]:
        if x is None:
            return [""] * 4
        ratios = (f"{x[k]:.2f}" if k in x else _MISSING for k in ("over_standard", "over_unfused"))
        memory = _MISSING if x["peak_bytes"] is None else f"{x['peak_bytes'] / 1e6:.0f}"
        return [f"{x['seconds']:{'.1f' if x['seconds'] >= 1 else '.2g'}}", *ratios, memory]

    epoch, inference = results["timing"]["epoch"], results["timing"]["inference"]
    if not inference:
        return []
    if standard := epoch.get("standard"):  # These rows train nothing but standard models.
        scaled = ("seconds", "over_standard", "over_unfused")
        in_turn = {key: MEMBERS * x if key in scaled else x for key, x in standard.items()}
        epoch = epoch | {"mc_dropout": standard, "ensemble": in_turn}
    rows = ([_name(key), *cells(epoch.get(key)), *cells(x)] for key, x in inference.items())
    rest = ["Over standard", "Over unfused", "Peak MB"]
    machine = ", ".join(f"{key} {x}" for key, x in results["machine"].items() if x is not None)
    return [
        "## Time and memory",
        _table(["Model", "Epoch, s", *rest, "Test set, s", *rest], rows),
        "The trained networks take turns on a sample that covers all lengths, and the medians are "
        "scaled to the whole split. Peak memory is what that work adds to the loaded model and "
        f"optimiser. The ensemble's epoch is {MEMBERS} of the standard model's. "
        "A Bayesian row is `predict`, which takes each pass to the head, in smaller batches on a "
        "CPU; `forward` "
        "takes their mean, and gives the layer's own uncertainty. The standard model borrows "
        "`fused_linear` for its projections, dropout and norm; unfused, it has PyTorch's modules "
        f"there. {_OF_NAIVE_BAYES if 'naive_bayes' in inference else ''}Measured on: {machine}.",
        "![Time](speedup_analysis.png)",
    ]


def _uncertainty(results: Results) -> list[str]:
    answered = f"Accuracy at {COVERAGE:.0%} coverage"
    columns: dict[str, tuple[str, Callable[..., str]]] = {
        "Error AUROC": ("error_auroc", _number),
        "By top probability": ("top_probability_error_auroc", _number),
        "By the epistemic part": ("epistemic_error_auroc", _number),
        "By the layer's score, for `forward` alone": ("forward_error_auroc", _number),
        "Correlation with errors": ("error_correlation", _number),
        answered: ("accuracy_at_coverage", _percent),
        "The same by top probability": ("top_probability_accuracy_at_coverage", _percent),
    }
    return [
        "## Finding errors, and abstaining",
        _by_model(results, columns),
        "The score is the total uncertainty unless a column names another. With two classes it "
        "ranks rows as the top probability does.",
        "![Risk against coverage](risk_coverage.png)",
    ]


def _shift(results: Results) -> list[str]:
    if not (sets := results.get("shift")):
        return []
    scores = next(iter(sets.values()))
    rows = ([_name(key), *(_number(x[key]) for x in sets.values())] for key in scores)
    return [
        "## Shifted text",
        _table(["AUROC", *map(_plain, sets)], rows),
        "Each outside text is set against a stretch of as many tokens from a test text.",
    ]


def _few_rows(results: Results) -> list[str]:
    if "few_rows" not in results:
        return []
    rows = (
        [
            f"{int(size):,}",
            LABELS[family],
            *(_percent(x.get(key)) for key in ("accuracy", "alone_accuracy")),
            *(_number(x.get(key)) for key in ("uncalibrated_ece", "error_auroc")),
        ]
        for size, families in results["few_rows"].items()
        for family, x in families.items()
    )
    settings = ", ".join(f"`{key}` {x}" for key, x in SMALL.items())
    return [
        "## Few training rows",
        f"From here on the models are small ({settings}), with up to three seeds.",
        _table(["Rows", "Model", "Accuracy, %", "Alone", "ECE, uncalibrated", "Error AUROC"], rows),
    ]


def _active(results: Results) -> list[str]:
    if not (curves := results.get("active_learning")):
        return []
    points = list(next(iter(curves.values())))
    budgets = [x for x in points if x.isdigit()]
    compared = points[len(budgets) - 1 :]  # the last budget, and that again after self-training
    rows = (
        [
            _name(key),
            *(_percent(x[point]["accuracy"]) for point in points),
            *("" if key.endswith("random") else _percent(x[at]["gain"], "+") for at in compared),
        ]
        for key, x in curves.items()
    )
    header = [
        "Model and picker",
        *(f"{int(x):,} labels" if x.isdigit() else "Self-trained" for x in points),
    ]
    header += ["Last, less random", "Self-trained, less random"][: len(compared)]
    return [
        "## Active learning",
        _table(header, rows),
        "Test accuracy in %. Each round labels the rows of the pool that score highest, from "
        "each predicted class in turn. Self-trained, the last round's n-grams also learn from the "
        "surer half of the unlabelled rows, as they label them.",
    ]


def _long_run(results: Results) -> list[str]:
    if not (epochs := results.get("long_run")):
        return []
    rows = (
        [
            str(number),
            *(f"{x[key]:.3f}" for key in ("hardness", "loss", "validation_nll")),
            f"{100 * x['validation_accuracy']:.2f}",
        ]
        for number, x in enumerate(epochs, 1)
        if number == 1 or number % 2 == 0
    )
    header = ["Epoch", "Hardness", "Training loss", "Validation NLL", "Validation accuracy, %"]
    return [
        f"## {len(epochs)} epochs",
        _table(header, rows),
        "One small Bayesian transformer, alone and uncalibrated. Hardness is the mean largest "
        "entry in a row of the orders' soft matrices.",
    ]
