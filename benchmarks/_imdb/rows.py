"""The texts and classes of a train and a test split, read by the package."""

import logging
import os
from typing import Any, NamedTuple

import numpy as np

from bayesian_transformer._data.columns import label_columns, text_column, texts
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.labels import read_task, targets
from bayesian_transformer._data.spellings import label_key, written
from bayesian_transformer._data.tables import Table, open_table

_log = logging.getLogger(__name__)


class Split(NamedTuple):
    table: Table
    texts: list[str]
    column: str  # of the labels
    cells: list[Any]


class Labelled(NamedTuple):
    texts: list[str]
    labels: list[int]
    rows: list[int]  # their numbers in the file, where unlabelled rows count too


def open_split(source: str, split: str, option: str, encoding: str | None = None) -> Table:
    try:
        return open_table(source, split=split, encoding=encoding)
    except DataError as error:
        is_test = option == "--data" and split != "train" and f"no {split} split" in str(error)
        raise DataError(f"{option}: {error}" + ". --test-split names another" * is_test) from error


def read_texts(table: Table, column: str) -> list[str]:
    """At least one is not empty."""
    strings = [text for batch in table.batches() for text in texts(batch, column)]
    if not any(strings):
        cause = "only empty texts; check its column of texts" if strings else "no rows; add some"
        raise DataError(f"{table.origin} has {cause}")
    if empty := strings.count(""):
        _log.warning("%s has an empty text (%d in all)", table.place(strings.index("")), empty)
    return strings


def read_split(
    source: str, split: str, text: str | None, label: str | None, encoding: str | None
) -> Split:
    if os.path.isfile(os.path.expanduser(source)):
        raise DataError(
            f"{source} is one file. Pass --data with a folder that holds both splits, such as "
            "train.csv and test.csv; an archive must be unpacked"
        )
    table, named = open_split(source, split, "--data", encoding), [label] if label else []
    text = text_column(table, text, named)
    [column] = label_columns(table, named, text)
    cells = [cell for batch in table.batches() for cell in batch.column(column).to_pylist()]
    return Split(table, read_texts(table, text), column, cells)


def number_classes(train: Split, test: Split, drop: bool) -> tuple[list[str], Labelled, Labelled]:
    """The names of the classes, and the labelled rows of each split."""
    train, test = _with_names(train, test), _with_names(test, train)
    task = read_task(train.table, train.column, train.cells, "class")
    of_train, of_test = (
        _labelled(x, targets(x.table, x.column, task, x.cells)[:, 0], drop) for x in (train, test)
    )
    if len(lone := np.flatnonzero(np.bincount(of_train.labels) == 1)):
        raise DataError(
            f"{train.table.place(of_train.rows[of_train.labels.index(lone[0])])} is the only "
            f"training row with the label {task.labels[lone[0]][:60]!r} ({len(lone)} of "
            f"{len(task.labels)} classes have one row, and each needs two). Correct or remove such "
            "rows, or name the column of labels with --label-column"
        )
    if len(set(of_test.labels)) == 1:
        only = task.labels[of_test.labels[0]]
        _log.warning("%s: every test row has the label %r", test.table.origin, only)
    return task.labels, of_train, of_test


def _with_names(split: Split, other: Split) -> Split:
    """A ClassLabel's numbers stand for its names also in a split that lacks them."""
    names = other.table.class_names.get(other.column)
    if not names or split.column in split.table.class_names:
        return split
    meanings: dict[str | None, str] = {str(i): name for i, name in enumerate(names)}
    meanings |= {label_key(name): name for name in names}
    return split._replace(cells=[meanings.get(label_key(written(x)), x) for x in split.cells])


def _labelled(split: Split, labels: np.ndarray, drop: bool) -> Labelled:
    without, rows = np.flatnonzero(np.isnan(labels)), np.flatnonzero(~np.isnan(labels)).tolist()
    if not rows:
        raise DataError(
            f"{split.table.origin} has no labels. Add them, or name a labelled split with "
            "--test-split"
        )
    if len(without):
        cell = written(split.cells[without[0]])
        cause = f"{split.table.place(without[0])} has no label" + f" ({cell!r})" * bool(cell)
        cause += f"; {len(without)} of {len(labels)} rows have none"
        if not drop:
            raise DataError(f"{cause}. Label or remove them, or pass --drop-unlabelled")
        _log.warning("%s, and are left out", cause)
    return Labelled([split.texts[row] for row in rows], labels[rows].astype(int).tolist(), rows)
