"""The `evaluate` command."""

from pathlib import Path
from typing import Any

import numpy as np

from bayes_kernels._private import atomic_path, write_json
from bayesian_transformer._data import columns
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import source_name
from bayesian_transformer._data.tasks import Task
from bayesian_transformer._workflow import metrics, outputs, page
from bayesian_transformer._workflow.answers import Answers, as_written
from bayesian_transformer._workflow.model import load
from bayesian_transformer._workflow.page import Block, Heading, Table
from bayesian_transformer._workflow.rows import Source, read_labelled

FORMAT_VERSION = 1
_MISTAKES, _QUOTED_CHARACTERS = 10, 100
_WIDEST_MATRIX = 12  # classes; beyond that, the commonest confusions are listed


def evaluate(
    name: str,
    source: Source,
    *,
    label_columns: list[str],
    json: Path | None,
    html: Path | None,
    overwrite: bool,
    device: str | None,
) -> str:
    """Returns the report as text."""
    table = source.open("test")
    if json and html and json.resolve() == html.resolve():
        raise DataError(f"--json and --html are both {json}; expected two files")
    for path in filter(None, (json, html)):
        outputs.check_file(path, [*table.paths, name], overwrite)
    model = load(name, device)
    trained = [task.name for task in model.tasks]
    if len(trained) > 1 or columns.matching(table, trained[0]):
        label_columns = label_columns or trained
    text = source.text_of(table, model.text_column, label_columns)
    names = columns.label_columns(table, label_columns, text)
    if len(names) != len(trained):
        raise DataError(
            f"expected a --label-column for each of {', '.join(trained)}, in that order"
        )
    data = read_labelled(table, text, names, model.tasks)

    blocks: list[Block] = []
    results = {}
    for task, found, targets in zip(
        data.tasks, model.answers(data.texts), data.by_task(), strict=True
    ):
        rows = np.flatnonzero(~np.isnan(targets[:, 0]))
        if not len(rows):
            raise DataError(f"{table.name} has no row with a label for {task.name}")
        found, targets = found.select(rows), targets[rows]
        result = results[task.name] = _result(task, found, targets)
        result["unlabelled_rows"] = len(data.texts) - len(rows)
        result["mistakes"] = _mistakes(task, found, targets, rows, data.texts)
        blocks += _blocks(task, result)
        if html:
            from bayesian_transformer._workflow.plots import plots

            blocks.append(plots(task, found, targets))
    model.report_cut(model.texts_cut)
    if json:
        head = {"format_version": FORMAT_VERSION, "data": table.name, "texts_cut": model.texts_cut}
        write_json(json, head | {"tasks": results})
    if html:
        title = f"{source_name(name)} on {table.name}"
        with atomic_path(html) as temporary:
            temporary.write_text(page.as_html(title, blocks), "utf-8")
    return page.as_text(blocks if html else [*blocks, "--html FILE adds the plots."])


def _result(task: Task, found: Answers, targets: np.ndarray) -> dict[str, Any]:
    wrong, decisions = metrics.errors(task, found, targets), found.decisions(task)
    result: dict[str, Any] = {"kind": task.kind, "figures": metrics.summary(task, found, targets)}
    result["risk_coverage"] = metrics.risk_table(found.uncertainty, wrong)
    if task.kind == "number":
        return result
    result["reliability"] = metrics.reliability(found.confidence(task), wrong)
    result["labels"] = task.labels
    if task.kind == "labels":
        return result | {"label_counts": metrics.label_counts(task, decisions, targets).tolist()}
    matrix = np.zeros((len(task.labels),) * 2, dtype=int)
    np.add.at(matrix, (targets[:, 0].astype(int), decisions[:, 0]), 1)
    return result | {"confusion": matrix.tolist()}


def _mistakes(
    task: Task, found: Answers, targets: np.ndarray, rows: np.ndarray, texts: list[str]
) -> list[dict[str, Any]]:
    """The most confident ones. For a number, those furthest off for their uncertainty."""
    wrong = metrics.errors(task, found, targets)
    by_number = task.kind == "number"
    boldness = wrong / (found.uncertainty + 1e-30) if by_number else wrong * found.confidence(task)
    picked = np.argsort(-boldness, kind="stable")[: min(_MISTAKES, np.count_nonzero(wrong))]
    predictions, confidence, uncertainty, *_ = found.select(picked).columns(task)
    return [
        {
            "row": int(rows[at]) + 1,
            "label": label,
            "prediction": predictions[index],
            **(
                {"uncertainty": uncertainty[index]}
                if by_number
                else {"confidence": confidence[index]}
            ),
            "text": texts[rows[at]][:_QUOTED_CHARACTERS],
        }
        for index, (at, label) in enumerate(
            zip(picked, as_written(task, targets[picked]), strict=True)
        )
    ]


def _blocks(task: Task, result: dict[str, Any]) -> list[Block]:
    blocks: list[Block] = [Heading(task.name), page.figures({"Model": result["figures"]})]
    if result["unlabelled_rows"]:
        blocks.append(f"{result['unlabelled_rows']} rows have no label, and are left out.")
    if "reliability" in result:
        blocks += [
            "Calibration: accuracy should match confidence.",
            _records(result["reliability"]),
        ]
    blocks += ["The error when only the least uncertain rows are answered."]
    blocks.append(_records(result["risk_coverage"]))
    if "confusion" in result:
        blocks += _confusions(task.labels, np.array(result["confusion"]))
    if "label_counts" in result:
        rows = [[name, *x] for name, x in zip(task.labels, result["label_counts"], strict=True)]
        blocks += ["By label.", Table(["", "rightly given", "wrongly given", "missed"], rows)]
    if result["mistakes"]:
        blocks += ["The most confident mistakes.", _records(result["mistakes"])]
    return blocks


def _records(records: list[dict[str, Any]]) -> Table:
    return Table(list(records[0]), [list(record.values()) for record in records])


def _confusions(labels: list[str], matrix: np.ndarray) -> list[Block]:
    if len(labels) <= _WIDEST_MATRIX:
        rows = [[name, *counts] for name, counts in zip(labels, matrix.tolist(), strict=True)]
        return ["Confusion matrix: a row for each true class.", Table(["", *labels], rows)]
    np.fill_diagonal(matrix, 0)
    pairs = np.argwhere(matrix)[np.argsort(-matrix[matrix > 0], kind="stable")[:_WIDEST_MATRIX]]
    rows = [[labels[true], labels[given], matrix[true, given]] for true, given in pairs]
    return [
        "The commonest confusions. --json has the whole matrix.",
        Table(["label", "prediction", "rows"], rows),
    ]
