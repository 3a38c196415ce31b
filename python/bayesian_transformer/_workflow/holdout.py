"""Divides the rows between training and its three checks."""

import unicodedata
from typing import NamedTuple

import numpy as np

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._workflow.rows import Labelled

_FEWEST_TEXTS = 50
# Each held-out part's share of the distinct texts, and the most that it takes.
_PARTS = ((0.06, 2000), (0.06, 3000), (0.12, 5000))
_COMMON_SHARE = 0.01


class Holdout(NamedTuple):
    """Row numbers, in file order. Each row is in one of these."""

    training: np.ndarray
    stopping: np.ndarray
    calibration: np.ndarray
    review: np.ndarray
    copies: np.ndarray  # further copies of held-out texts: they would be no independent evidence
    blank: np.ndarray
    unlabelled: np.ndarray


def hold_out(data: Labelled, seed: int) -> Holdout:
    """At random, with all copies of a text on one side, and every class and label in training."""
    blank = np.array([not text.strip() for text in data.texts])
    unlabelled = np.isnan(data.targets).all(1) & ~blank
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.flatnonzero(~blank & ~unlabelled))
    numbers: dict[int, int] = {}  # by hash, to spare a copy of each text
    keys = (hash(_key(data.texts[row])) for row in rows.tolist())
    groups = np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)
    if len(numbers) < _FEWEST_TEXTS:
        raise DataError(
            f"{len(numbers)} distinct texts have a label; expected {_FEWEST_TEXTS} or more"
        )

    sizes = np.bincount(groups)
    needed = sizes > max(_COMMON_SHARE * len(rows), 4 * np.median(sizes))
    needed[groups[_one_of_each_label(data, rows)]] = True
    free = rng.permutation(np.flatnonzero(~needed))
    ends = np.cumsum([min(round(share * len(free)), most) for share, most in _PARTS])
    if not ends[0]:
        raise DataError("nearly every class has a single text, which leaves none to hold out")
    firsts = np.unique(groups, return_index=True)[1]
    held = [np.sort(rows[firsts[part]]) for part in np.split(free, ends)[:-1]]
    outside = np.isin(groups, free[: ends[-1]])
    copies = np.setdiff1d(rows[outside], np.concatenate(held))
    return Holdout._make(
        [np.sort(rows[~outside]), *held, copies, np.flatnonzero(blank), np.flatnonzero(unlabelled)]
    )


def _key(text: str) -> str:
    """Texts that differ only in case or spacing are copies."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _one_of_each_label(data: Labelled, rows: np.ndarray) -> np.ndarray:
    """Indices into `rows`."""
    found = []
    for task, targets in zip(data.tasks, data.by_task(), strict=True):
        if task.kind == "class":
            found.append(np.unique(targets[rows, 0], return_index=True)[1])
        else:
            own = targets[rows]
            found.append((own == 1 if task.kind == "labels" else ~np.isnan(own)).argmax(0))
    return np.concatenate(found)
