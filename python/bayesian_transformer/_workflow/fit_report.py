"""What `train` reports: the model beside a baseline, on the rows held out for review."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesian_transformer._data.tasks import Task
from bayesian_transformer._workflow import metrics, page
from bayesian_transformer._workflow.baseline import baseline_decisions
from bayesian_transformer._workflow.holdout import Holdout
from bayesian_transformer._workflow.model import TextModel
from bayesian_transformer._workflow.rows import Labelled
from bayesian_transformer._workflow.stopping import History, best_epoch

FORMAT_VERSION = 1
_MOST_BASELINE_CHARACTERS = 80_000_000  # it holds about 10 bytes for each
_USES = {
    "training": "to train on",
    "stopping": "to choose the epoch",
    "calibration": "to calibrate",
    "review": "for the review threshold and the report",
    "copies": "left out as copies of held-out texts",
    "blank": "left out for want of a text",
    "unlabelled": "left out for want of a label",
}


def rows_line(rows: dict[str, int]) -> str:
    return "Rows: " + ", ".join(f"{rows[key]:,} {use}" for key, use in _USES.items() if rows[key])


def report(
    reader: TextModel, data: Labelled, parts: Holdout, history: History, max_error_rate: float
) -> dict[str, Any]:
    """It holds no text of the data, since it is stored with the model."""
    cut, held = reader.texts_cut, data.select(parts.review)
    order = np.random.default_rng(0).permutation(parts.training)
    sizes = np.cumsum([len(data.texts[row]) for row in order.tolist()])
    sample = data.select(order[: max(np.searchsorted(sizes, _MOST_BASELINE_CHARACTERS), 1)])
    # Its penalty is chosen on all the rows that our model's epoch and mix were.
    tuning = data.select(np.concatenate([parts.stopping, parts.calibration]))
    of_baseline = baseline_decisions(sample, tuning, held.texts)
    tasks = {}
    for task, found, theirs, targets in zip(
        data.tasks, reader.answers(held.texts), of_baseline, held.by_task(), strict=True
    ):
        if len(rows := np.flatnonzero(~np.isnan(targets[:, 0]))):
            ours = metrics.summary(task, found.select(rows), targets[rows])
            baseline = metrics.headline(task, theirs[rows], targets[rows])
            wins = metrics.is_better(task, baseline, {key: ours[key] for key in baseline})
            tasks[task.name] = {"model": ours, "baseline": baseline, "baseline_wins": wins}
    return {
        "format_version": FORMAT_VERSION,
        "rows": {key: len(rows) for key, rows in parts._asdict().items()},
        "baseline_rows": len(sample.texts),
        "texts_cut": cut,
        "longest": reader.longest,
        "epochs": history,
        "max_error_rate": max_error_rate,
        "tasks": tasks,
    }


def as_text(found: dict[str, Any], tasks: list[Task], output: Path) -> str:
    epochs = found["epochs"]
    blocks: list[page.Block] = [
        f"{rows_line(found['rows'])}. Kept epoch {best_epoch(epochs)} of {len(epochs)}."
    ]
    if found["texts_cut"]:
        blocks.append(f"{found['texts_cut']:,} texts were cut to {found['longest']:,} tokens.")
    if found["baseline_rows"] < found["rows"]["training"]:
        blocks.append(f"To fit in memory, the baseline saw {found['baseline_rows']:,} of the rows.")
    for task in tasks:
        blocks.append(page.Heading(task.name))
        blocks += _of_task(task, found["tasks"].get(task.name), found["max_error_rate"])
    return page.as_text([*blocks, f"Saved to {output}."])


def _of_task(task: Task, result: dict[str, Any] | None, rate: float) -> list[page.Block]:
    if result is None:
        return ["No held-out row has this label, so every answer is marked for review."]
    ours = result["model"]
    blocks: list[page.Block] = [
        page.figures({"Model": ours, "TF-IDF baseline": result["baseline"]})
    ]
    if result["baseline_wins"]:
        blocks.append(
            "The baseline wins on these rows. More rows, or --from a pretrained encoder, may help."
        )
    if task.kind != "number" and not ours["answered"]:
        blocks.append(
            f"Every answer is marked for review: {ours['rows']:,} held-out rows cannot guarantee "
            f"an error rate of {rate:g}. Give more rows, or raise --max-error-rate."
        )
    return blocks
