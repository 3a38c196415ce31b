"""Labelled texts as token ids, and ways to cut and split them."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesian_transformer._data.errors import DataError


@dataclasses.dataclass(frozen=True)
class Texts:
    ids: list[Tensor]
    labels: Tensor
    strings: list[str]

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, rows: Any) -> "Texts":
        """The given row numbers, in the given order."""
        rows = rows.tolist() if hasattr(rows, "tolist") else list(rows)
        ids, strings = [self.ids[row] for row in rows], [self.strings[row] for row in rows]
        return Texts(ids, self.labels[torch.tensor(rows, dtype=torch.int64)], strings)

    def truncated(self, length: int) -> "Texts":
        return Texts(truncated(self.ids, length), self.labels, self.strings)

    def windows(self, length: int) -> "Texts":
        """A run of so many tokens from each longer text, placed by torch's generator."""
        spare = torch.tensor([max(len(x) - length, 0) for x in self.ids])
        starts = (torch.rand(len(spare), dtype=torch.float64) * (spare + 1)).long().tolist()
        ids = [x[start : start + length] for x, start in zip(self.ids, starts, strict=True)]
        return Texts(ids, self.labels, self.strings)

    def split(self, share: float) -> tuple["Texts", "Texts"]:
        """The rest, and the first `share` of each class, both in file order.

        Neighbouring rows tend to share a subject, as IMDB's share a film. Random rows would reward
        memorising it, which is no help on a test set about other subjects.
        """
        if not 0 < share < 1:
            raise DataError(f"the share of rows to hold out must be between 0 and 1, not {share}")
        labels, held = self.labels.numpy(), np.zeros(len(self), dtype=bool)
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            held[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = True
        if not held.any():
            raise DataError(f"{len(self)} rows of as many classes are too few to hold some out")
        return self.select(np.flatnonzero(~held)), self.select(np.flatnonzero(held))

    def subset(self, count: int, seed: int) -> "Texts":
        return self.select(self.sample_rows(count, seed))

    def sample_rows(self, count: int, seed: int) -> list[int]:
        """A stratified sample in file order, with every class if `count` allows it."""
        if count < 1:
            raise DataError(f"a subset needs at least one row, not {count}")
        return sorted(_stratified_order(self.labels.numpy(), seed)[:count].tolist())


def truncated(ids: list[Tensor], length: int) -> list[Tensor]:
    """Keeps the first quarter and the last three quarters: verdicts tend to come last."""
    head = length // 4
    return [x if x.shape[0] <= length else torch.cat([x[:head], x[head - length :]]) for x in ids]


def _stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A random order of the rows whose every prefix is stratified, led by a row of each class."""
    rng, places = np.random.default_rng(seed), np.empty(len(labels))
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        places[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
        places[rows[0]] -= 1
    return np.argsort(places, kind="stable")
