"""From a column of labels, as people write them, to a task and its targets."""

import collections
import logging
import re
from typing import Any

import numpy as np

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.part import decoded
from bayesian_transformer._data.names import is_id, likely, shown
from bayesian_transformer._data.spellings import NOT_APPLICABLE, as_list, label_key, number, written
from bayesian_transformer._data.tables import Table
from bayesian_transformer._data.tasks import Kind, Task

_MOST_NUMBERED_CLASSES = 20
_FEWEST_IDS = 10
_Cell = str | tuple[str, ...]
_log = logging.getLogger(__name__)


class _Column:
    """The distinct cells of a column, so that each is parsed once."""

    def __init__(self, table: Table, name: str, cells: list[Any]) -> None:
        self.table, self.name = table, name
        self.names = table.class_names.get(name, [])
        seen: dict[_Cell, int] = {}
        values = decoded(table.schema.field(name).type, cells)
        found = (seen.setdefault(self._cell(x, row), len(seen)) for row, x in enumerate(values))
        self.index = np.fromiter(found, np.int64, len(cells))  # of each row, in `cells`
        self.cells = list(seen)
        self.counts = np.bincount(self.index, minlength=len(seen)).tolist()

    def place(self, cell: int) -> str:
        return self.table.place(int(np.argmax(self.index == cell)))

    def lists(self, whole: set[str | None]) -> list[tuple[str, ...] | None]:
        """The labels in each cell, or None. A comma separates them where nothing else does."""
        strings = [x for x in self.cells if isinstance(x, str)]
        # Joining no labels gives an empty cell. A column of lists has [] for that.
        empty_is_none = len(strings) == len(self.cells) and any(strings)
        separator = "[;|\n]" if any(re.search("[;|\n]", x) for x in strings) else ","

        def labels(cell: _Cell) -> tuple[str, ...] | None:
            if isinstance(cell, str):
                if (key := label_key(cell)) is None:
                    return () if empty_is_none and not cell else None
                cell = (cell,) if key in whole else tuple(re.split(separator, cell))
            return tuple(x.strip() for x in cell if label_key(x) is not None)

        return list(map(labels, self.cells))

    def singles(self) -> list[str]:
        for i, cell in enumerate(self.cells):
            if isinstance(cell, tuple) and len(cell) > 1:
                raise DataError(
                    f"{self.place(i)} has the labels {shown(list(cell))} in {self.name!r}; "
                    "expected one. For several, train with --task labels"
                )
        return [x if isinstance(x, str) else "".join(x) for x in self.cells]

    def _cell(self, value: Any, row: int) -> _Cell:
        if isinstance(value, str) and (items := as_list(value.strip())) is not None:
            value = items
        if isinstance(value, list):
            return tuple(self._label(x, row) for x in value)
        return self._label(value, row)

    def _label(self, value: Any, row: int) -> str:
        if isinstance(value, list | dict | bytes):
            raise DataError(
                f"{self.table.place(row)} has the label {repr(value)[:60]}; "
                "expected a string, a number or a list of them"
            )
        if self.names and isinstance(value, int) and value < len(self.names):
            return self.names[value] if value >= 0 else ""
        return written(value)


def read_task(table: Table, column: str, cells: list[Any], kind: Kind | None) -> Task:
    """`cells` are the column's, from `to_pylist`. Names are in a ClassLabel's order, or sorted."""
    if not cells:
        raise DataError(f"{table.origin} has no rows; add some")
    found = _Column(table, column, cells)
    if kind is None and any(isinstance(cell, tuple) for cell in found.cells):
        kind = "labels"
    spellings: collections.Counter[str] = collections.Counter()
    rows = found.lists(set()) if kind == "labels" else [(x,) for x in found.singles()]
    for labels, count in zip(rows, found.counts, strict=True):
        for label in labels or ():
            spellings[label] += count
    groups = _groups(spellings)
    if not groups:
        raise DataError(f"{table.origin} has no labels in {column!r}; check --label-column")
    # Many numbers that count up from 0 or 1, under a name such as label, number the classes.
    counted = set(groups) in [{str(x + i) for i in range(len(groups))} for x in (0, 1)]
    numbered = found.names or (counted and likely("label", [column]))
    if kind is None and not numbered and _are_measures(list(groups)):
        _log.info("%r is taken for a number; --task class takes its values for classes", column)
        kind = "number"
    task = Task(column, kind or "class", [])
    _check(found, task, {key: sum(spellings[x] for x in group) for key, group in groups.items()})
    if task.kind == "number":
        _numbers(found)
        return task
    given = {label_key(name): i for i, name in enumerate(found.names)}

    def order(key: str) -> tuple[int, bool, float, str]:
        return given.get(key, len(given)), number(key) is None, number(key) or 0, key

    names = [groups[key][0] for key in sorted(groups, key=order)]
    for group in groups.values():
        if len(group) > 1:
            _log.warning("%s: the labels %s are one, %r", table.origin, shown(group), group[0])
    if len({number(key) is None for key in groups}) > 1 or NOT_APPLICABLE & groups.keys():
        _log.warning("%s: check that each of %s is meant as a label", table.origin, shown(names))
    pieces = (re.split("[;|,]", key) for key in groups)
    if kind is None and any(len(x) > 1 and set(map(label_key, x)) <= groups.keys() for x in pieces):
        _log.warning("each cell of %r is taken for one class; --task labels splits them", column)
    return task._replace(labels=names)


def targets(table: Table, column: str, task: Task, cells: list[Any]) -> np.ndarray:
    """(N, task.columns): a class's index, 0 or 1 for each label, or a number. NaN is no label."""
    found = _Column(table, column, cells)
    if task.kind == "number":
        return _numbers(found)[found.index]
    known = {label_key(name): i for i, name in enumerate(task.labels)}
    several = task.kind == "labels"
    rows = found.lists(set(known)) if several else [(x,) for x in found.singles()]
    if "" in found.cells and rows[at := found.cells.index("")] == ():
        _log.warning(
            "%r is empty in %d rows, which are taken to have none of its labels. Write #N/A in "
            "those that nobody has labelled",
            column,
            found.counts[at],
        )
    values = np.full((len(rows), task.columns), np.nan)
    for i, labels in enumerate(rows):
        keys = list(map(label_key, labels or ()))
        strange = [x for x, key in zip(labels or (), keys, strict=True) if key not in known]
        if labels is not None and not strange:
            values[i] = 0 if several else known[keys[0]]
            if several:
                values[i, [known[key] for key in keys]] = 1
        # -1 is how the hub marks the rows of a test split that has no labels.
        elif not set(keys) <= {None, "-1", *NOT_APPLICABLE}:
            raise DataError(
                f"{found.place(i)} has the label {strange[0][:60]!r} in {column!r}, which no "
                f"training row has: those have {shown(task.labels)}. Spell it as they do, or "
                "train on it too"
            )
    return values[found.index]


def _groups(spellings: collections.Counter[str]) -> dict[str, list[str]]:
    """The spellings of each label, the commonest first. NA can be a label, but only among words."""
    groups: dict[str, list[str]] = {}
    for label, _ in spellings.most_common():
        if (key := label_key(label)) is not None:
            groups.setdefault(key, []).append(label)
    rest = {key: group for key, group in groups.items() if key not in NOT_APPLICABLE}
    return rest if all(number(key) is not None for key in rest) else groups


def _are_measures(keys: list[str]) -> bool:
    """Numbers, unless they are few and whole, or are codes such as 007, or 3.10 beside 3.1."""
    values = [x for x in map(number, keys) if x is not None]
    # A few typing errors among numbers are named later. They do not make classes.
    if len(values) <= 0.75 * len(keys) or any(re.match(r"0\d", key) for key in keys):
        return False
    if len(values) > _MOST_NUMBERED_CLASSES:
        return True
    return len(set(values)) == len(values) and not all(x.is_integer() for x in values)


def _check(found: _Column, task: Task, counts: dict[str, int]) -> None:
    where, lone = found.table.origin, sum(count == 1 for count in counts.values())
    if len(counts) < 2 and task.kind != "labels":
        what = "class" if task.kind == "class" else "value"
        raise DataError(f"{where} has only the {what} {shown(list(counts))}; add rows of another")
    like_ids = lone >= max(_FEWEST_IDS, 0.9 * len(counts)) and lone > sum(counts.values()) / 2
    if like_ids and task.kind == "number":
        # Measures are distinct too, but they do not count up.
        whole = [int(key) for key in counts if key.isdecimal()]
        counts_up = len(whole) == len(counts) == max(whole) - min(whole) + 1
        like_ids = is_id(task.name) or (counts_up and found.cells == sorted(found.cells, key=_size))
    if like_ids:
        raise DataError(
            f"{task.name!r} in {where} looks like an id: {lone} of its {len(counts)} values have "
            "one row. Name the column of labels with --label-column, or their kind with --task"
        )


def _size(cell: _Cell) -> tuple[int, str]:
    return len(cell), str(cell)


def _numbers(found: _Column) -> np.ndarray:
    values = np.full((len(found.cells), 1), np.nan)
    for i, cell in enumerate(found.singles()):
        if (key := label_key(cell)) is None or key in NOT_APPLICABLE:
            continue
        if (value := number(key)) is not None:
            values[i] = value
        else:
            raise DataError(
                f"{found.place(i)} has {cell[:60]!r} in {found.name!r}; expected a number such as "
                "1234.5. If the values are classes, train with --task class"
            )
    return values
