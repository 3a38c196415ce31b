"""Rows of unequal length in one tensor, so that no step takes Python's time for each row."""

import array
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Ragged:
    """`values` (tokens, ...) holds the rows one after the other."""

    def __init__(self, values: Tensor, lengths: Tensor) -> None:
        self.values, self.lengths = values, lengths
        self.starts = lengths.cumsum(0) - lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def tolist(self) -> list[Tensor]:
        return list(self.values.split(self.lengths.tolist())) if len(self) else []

    def with_values(self, values: Tensor) -> "Ragged":
        return Ragged(values, self.lengths)

    def counts(self, flags: Tensor) -> Tensor:
        """(N,): how many of each row's entries are flagged."""
        before = torch.nn.functional.pad(flags.cumsum(0), (1, 0))
        return before[self.starts + self.lengths] - before[self.starts]

    def where(self, flags: Tensor) -> "Ragged":
        return self if flags.all() else Ragged(self.values[flags], self.counts(flags))

    def padded(self, rows: Tensor | None = None, width: int | None = None) -> Tensor:
        """Those rows, or all, cut or filled with zeros to `width`, or to the longest."""
        lengths = self.lengths if rows is None else self.lengths[rows]
        starts = self.starts if rows is None else self.starts[rows]
        places = torch.arange(_longest(lengths) if width is None else width)
        if not len(self.values):
            return self.values.new_zeros(len(lengths), len(places), *self.values.shape[1:])
        batch = self.values[(starts.unsqueeze(1) + places).clamp_(max=len(self.values) - 1)]
        batch[places >= lengths.unsqueeze(1)] = 0
        return batch


def read_rows(name: str, rows: Any) -> Ragged:
    """From a padded tensor, or from lists, arrays or tensors. Only embeddings stay on a GPU."""
    dims = 2 if name == "inputs_embeds" else 1
    if isinstance(rows, np.ndarray) and rows.dtype != object and rows.dtype.kind != "U":
        rows = torch.as_tensor(np.array(rows))
    if isinstance(rows, Tensor) and rows.dim() == dims + 1:
        values = rows.flatten(0, 1) if dims == 2 else rows.cpu().flatten()
        lengths = torch.full((len(rows),), rows.shape[1])
        return Ragged(values if values.numel() or dims == 2 else values.long(), lengths)
    rows = list(rows)
    types = set(map(type, rows))
    if types <= {list, tuple} and dims == 1:
        with contextlib.suppress(TypeError, OverflowError):  # It takes nothing but integers.
            return Ragged(_integers(itertools.chain.from_iterable(rows)), _integers(map(len, rows)))
    if types != {Tensor}:
        rows = [_read_row(name, row) for row in rows]
    shapes = [row.shape for row in rows]
    if odd := [shape for shape in set(shapes) if len(shape) != dims and shape != (0,)]:
        raise ValueError(
            f"a row of {name} has shape {tuple(odd[0])}; expected a row for each text, with an "
            "entry for each token"
        )
    lengths = _integers(shape[0] for shape in shapes)
    filled = list(itertools.compress(rows, lengths.tolist()))  # An empty row may have any dtype.
    return Ragged(torch.cat(filled).cpu() if filled else _integers(()), lengths)


def length_groups(lengths: Tensor, batch_tokens: int) -> Iterator[tuple[Tensor, int]]:
    """Row numbers, longest rows first, and the longest length among them."""
    ordered, order = lengths.sort(descending=True, stable=True)
    start = 0
    while start < len(order):
        longest = int(ordered[start])
        size = max(batch_tokens // max(longest, 1), 1)
        yield order[start : start + size], longest
        start += size


def length_mask(lengths: Tensor, width: int) -> Tensor | None:
    """None if there is no padding."""
    return None if lengths.min() == width else torch.arange(width) < lengths.unsqueeze(1)


def _longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


def _integers(values: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.asarray(array.array("q", values), dtype=np.int64))


def _read_row(name: str, row: Any) -> Tensor:
    if isinstance(row, str):
        raise TypeError(
            f"{name} holds the text {row[:30]!r}; expected ids: pass **tokenizer(texts)"
        )
    return torch.as_tensor(row)
