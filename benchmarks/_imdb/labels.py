"""From labels as people write them to class numbers."""

import collections
import dataclasses
import functools
import logging
import re
from decimal import Decimal

from bayesian_transformer._data.errors import DataError
from benchmarks._imdb.columns import fold
from benchmarks._imdb.tables import Table

Key = Decimal | str  # Equal for all spellings of one class.

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,2})?")
_MISSING = re.compile(r"|nan|<na>|#n/a|#name\?|#(div/0|value|ref|num|null)!")
_MISSING_AMONG_NUMBERS = ("na", "n/a", "null", "none", "?", "-")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Row:
    table: Table
    index: int
    label: str

    @property
    def key(self) -> Key | None:
        return _key(self.label)

    def __str__(self) -> str:
        return f"{self.table.origin}, {self.table.places[self.index]}"


def number_classes(
    train: list[Table], test: list[Table], drop_unlabelled: bool
) -> tuple[list[str], list[tuple[list[str], list[int]]], list[int]]:
    """The names of the classes, each split's texts and class numbers, and the test rows kept.

    Classes are in a ClassLabel's order, or else sorted: numbers by value, words ignoring case.
    """
    names = next((table.names for table in train + test if table.names), [])
    splits = [[row for table in split for row in _rows(table, names)] for split in (train, test)]
    missing = _missing_keys({row.key for row in splits[0]})
    kept = [number for number, row in enumerate(splits[1]) if row.key not in missing]
    splits = [
        _labelled(rows, missing, drop_unlabelled, is_test)
        for rows, is_test in zip(splits, (False, True), strict=True)
    ]
    classes = _classes(splits[0], names)
    _check(splits[0], splits[1], classes)
    numbers = {key: number for number, key in enumerate(classes)}
    numbered = [
        ([row.table.texts[row.index] for row in rows], [numbers[row.key] for row in rows])
        for rows in splits
    ]
    return list(classes.values()), numbered, kept


@functools.lru_cache(maxsize=4096)
def _key(label: str) -> Key | None:
    folded = fold(label).replace("\N{MINUS SIGN}", "-")
    number = re.sub(r",00?$", "", folded)  # 1,0 where the comma is the decimal mark
    if _NUMBER.fullmatch(number):
        return Decimal(number)
    return None if _MISSING.fullmatch(folded) else folded


def _rows(table: Table, names: list[str]) -> list[_Row]:
    """A ClassLabel's numbers become its names, also in a file that lacks the names."""
    meanings: dict[Key | None, str] = {
        Decimal(number): name for number, name in enumerate(table.names or names)
    }
    if table.names:
        meanings[Decimal(-1)] = ""
    else:
        meanings |= {_key(name): name for name in names}
    labels = [label or "" for label in table.labels]
    return [_Row(table, i, meanings.get(_key(x), x).strip()) for i, x in enumerate(labels)]


def _missing_keys(of_train: set[Key | None]) -> set[Key | None]:
    """NA can be a class among words. -1 marks an unlabelled test row unless training has it."""
    missing: set[Key | None] = {None, *_MISSING_AMONG_NUMBERS}
    if all(isinstance(key, Decimal) for key in of_train - missing):
        return missing | ({Decimal(-1)} - of_train)
    return {None} | ((missing | {Decimal(-1)}) - of_train)


def _labelled(rows: list[_Row], missing: set[Key | None], drop: bool, is_test: bool) -> list[_Row]:
    without = [row for row in rows if row.key in missing]
    if len(without) == len(rows):
        cure = "name a labelled split with --test-split" if is_test else "check --label-column"
        raise DataError(f"{rows[0].table.origin} has no labels. Add them, or {cure}")
    if without:
        written = f" ({without[0].label!r})" if without[0].label else ""
        cause = f"{without[0]} has no label{written}; {len(without)} of {len(rows)} rows have none"
        if not drop:
            raise DataError(f"{cause}. Label or remove them, or pass --drop-unlabelled")
        _log.warning("%s, and are left out", cause)
    return [row for row in rows if row.key not in missing]


def _classes(train: list[_Row], names: list[str]) -> dict[Key | None, str]:
    """Each class in order, with its commonest spelling."""
    spellings: dict[Key | None, list[str]] = {}
    for label, _ in collections.Counter(row.label for row in train).most_common():
        spellings.setdefault(_key(label), []).append(label)
    given = {_key(name): number for number, name in enumerate(names)}
    classes = {}
    for key in sorted(spellings, key=lambda x: (given.get(x, len(names)), isinstance(x, str), x)):
        if len(spellings[key]) > 1:
            _log.warning("%s: the labels %s are one class", train[0].table.origin, spellings[key])
        classes[key] = f"{key.normalize() + 0:f}" if isinstance(key, Decimal) else spellings[key][0]
    return classes


def _check(train: list[_Row], test: list[_Row], classes: dict[Key | None, str]) -> None:
    origin, counts = train[0].table.origin, collections.Counter(row.key for row in train)
    shown = str(list(classes.values())[:10]) + (" and more" if len(classes) > 10 else "")
    if len(classes) < 2:
        raise DataError(f"{origin} has only the class {shown}; add rows of another")
    if lone := [row for row in train if counts[row.key] == 1]:
        raise DataError(
            f"{lone[0]} is the only training row with the label {lone[0].label[:60]!r} "
            f"({len(lone)} of {len(classes)} classes have one row, and each needs two). Correct "
            "or remove such rows, or name the column of labels with --label-column"
        )
    if unseen := [row for row in test if row.key not in classes]:
        raise DataError(
            f"{unseen[0]} has the label {unseen[0].label[:60]!r}, which no training row has: "
            f"{origin} has {shown}. Spell labels alike in both splits, or train on that class too"
        )
    if len(set(map(type, classes))) > 1 or any(key in _MISSING_AMONG_NUMBERS for key in classes):
        _log.warning("%s: check that each of %s is meant as a class", origin, shown)
    if len({row.key for row in test}) == 1:
        _log.warning("%s: every test row has the label %r", test[0].table.origin, test[0].label)
