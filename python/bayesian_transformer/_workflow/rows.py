"""The rows of a user's data, for each command."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesian_transformer._data import columns, labels, tables
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tasks import Kind, Task

log = logging.getLogger(__name__)


class Source(NamedTuple):
    """The options that say what to read."""

    data: str
    split: str | None = None
    encoding: str | None = None
    text_column: str | None = None

    def open(self, usual_split: str) -> Any:
        split = self.split
        if split is None and usual_split in tables.splits(self.data):
            log.info("reading the split %r of %s", split := usual_split, self.data)
        return tables.open_table(self.data, split=split, encoding=self.encoding)

    def text_of(self, table: Any, trained_on: str | None, exclude: Sequence[str] = ()) -> str:
        known = trained_on if trained_on and columns.matching(table, trained_on) else None
        return columns.text_column(table, self.text_column or known, exclude)


class Labelled(NamedTuple):
    texts: list[str]
    tasks: list[Task]
    targets: np.ndarray  # float64, with each task's columns in turn, and NaN for no label

    def select(self, rows: np.ndarray) -> "Labelled":
        return Labelled([self.texts[row] for row in rows.tolist()], self.tasks, self.targets[rows])

    def by_task(self) -> list[np.ndarray]:
        return np.split(self.targets, np.cumsum([x.columns for x in self.tasks])[:-1], axis=1)

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.tasks).encode() + self.targets.tobytes())
        for text in self.texts:
            digest.update(f"{len(text)} {text}".encode())
        return digest.hexdigest()


def read_labelled(
    table: Any, text: str, names: list[str], tasks: Sequence[Task | Kind | None]
) -> Labelled:
    """Each label column has its task, or the kind of task to find in it, or None for any."""
    texts: list[str] = []
    cells: list[list[Any]] = [[] for _ in names]
    for batch in table.batches():
        texts += columns.texts(batch, text)
        for name, own in zip(names, cells, strict=True):
            own += batch.column(name).to_pylist()
    if not texts:
        raise DataError(f"{table.name} has no rows")
    found = [
        task if isinstance(task, Task) else labels.read_task(table, name, own, task)
        for name, own, task in zip(names, cells, tasks, strict=True)
    ]
    targets = [labels.targets(table, *three) for three in zip(names, found, cells, strict=True)]
    return Labelled(texts, found, np.concatenate(targets, axis=1))
