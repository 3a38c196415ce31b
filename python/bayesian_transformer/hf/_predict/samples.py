"""Reads a processor's output for images or audio, and makes batches of it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_VALUES_PER_TOKEN = 768  # as in a ViT's patch


class Samples:
    """As `Inputs`, without tokens. Nothing is padded: samples of unlike shapes go apart."""

    def __init__(self, inputs: Mapping[str, Any], main: str, dtype: torch.dtype) -> None:
        given = {name: x for name, x in inputs.items() if x is not None}
        if main not in given:
            raise TypeError(f"{main} is None; expected a processor's output")
        kinds = (Tensor, np.ndarray, list, tuple)
        self._rows = {name: x for name, x in given.items() if isinstance(x, kinds) or name == main}
        self._options = {name: x for name, x in given.items() if name not in self._rows}
        self._main, self._dtype = main, dtype
        try:
            self._shapes = [tuple(np.shape(x)) for x in self._rows[main]]
        except TypeError:
            raise TypeError(f"{main} is a {type(given[main]).__name__}; expected a batch") from None
        if not self._shapes or not all(self._shapes):
            raise ValueError(f"{main} holds no array; expected one for each image or sound")
        for name, rows in self._rows.items():
            if len(rows) != len(self):
                raise ValueError(f"{name} has {len(rows)} rows; expected {len(self)}")

    def __len__(self) -> int:
        return len(self._shapes)

    def markers(self) -> list[int]:
        return []

    def blank(self, markers: list[int]) -> Tensor:
        return torch.zeros(len(self), dtype=torch.bool)

    def batches(self, batch_tokens: int) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        for shape, rows in self._by_shape(range(len(self))).items():
            size = max(batch_tokens * _VALUES_PER_TOKEN // max(int(np.prod(shape)), 1), 1)
            # Tiny samples have far more tokens than their values suggest.
            for part in torch.tensor(rows).split(min(size, max(batch_tokens // 16, 1))):
                yield part, self._batch(part.tolist())

    def at(self, rows: Tensor) -> Iterator[dict[str, Any]]:
        """Those rows, in as few batches as they can go."""
        return map(self._batch, self._by_shape(rows.tolist()).values())

    def _by_shape(self, rows: Any) -> dict[tuple[int, ...], list[int]]:
        groups: dict[tuple[int, ...], list[int]] = {}
        for row in rows:
            groups.setdefault(self._shapes[row], []).append(row)
        return groups

    def _batch(self, rows: list[int]) -> dict[str, Any]:
        batch = {
            name: torch.stack([torch.as_tensor(x[row]) for row in rows])
            for name, x in self._rows.items()
        }
        return batch | {self._main: batch[self._main].to(self._dtype)} | self._options
