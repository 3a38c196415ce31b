"""Reads a tokenizer's output, and makes batches of texts of like length."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bayesian_transformer._common import validate
from bayesian_transformer._layers.masks import real_tokens

_MARKED_SHARE, _FEWEST_MARKED = 0.8, 5
Rows = Tensor | Sequence[Any]  # what a tokenizer returns: padded or not, as tensors or lists
_BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids", "attention_mask")


def check_ids(ids: Any, vocab_size: int, dims: int) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        got = f"has dtype {ids.dtype}" if isinstance(ids, Tensor) else f"is a {type(ids).__name__}"
        raise TypeError(f"input_ids {got}; expected a tensor of int64 or int32 token ids")
    if ids.dim() != dims:
        got = "input_ids" if dims == 2 else "a row of input_ids"
        raise ValueError(
            f"{got} has shape {tuple(ids.shape)}; expected one row of ids for each text"
        )
    if validate.is_readable(ids) and len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise ValueError(
            f"input_ids holds {outside[0].item()}; expected 0 to {vocab_size - 1}. "
            "Does the config's vocab_size match the tokenizer?"
        )


class Inputs:
    """A model's inputs, with a row for each text."""

    def __init__(self, inputs: Mapping[str, Any], vocab_size: int, pad_id: int | None) -> None:
        given = {name: x for name, x in inputs.items() if x is not None}
        mask = given.get("attention_mask")
        by_pairs = isinstance(mask, Tensor) and mask.dim() > 2
        self._pairs = given.pop("attention_mask") if by_pairs else None
        self._rows = {name: _rows(name, given.pop(name)) for name in _BY_TOKEN if name in given}
        self._options = given
        self._main = "inputs_embeds" if "input_ids" not in self._rows else "input_ids"
        if self._main not in self._rows:
            raise TypeError("input_ids is None; expected a tokenizer's output")
        for ids in self._rows.get("input_ids", ()):
            check_ids(ids, vocab_size, dims=1)
        self.lengths = [len(row) for row in self._rows[self._main]]  # as given, with any padding
        for name in ("position_ids", "token_type_ids"):  # as `forward` broadcasts them
            if len(self._rows.get(name, ())) == 1:
                self._rows[name] *= len(self)
        for name, rows in self._rows.items():
            check_rows(name, rows, self.lengths)
        if masks := self._rows.get("attention_mask"):
            self._rows["attention_mask"] = [real_tokens(x[None], 1, len(x))[0] for x in masks]
        elif self._main == "input_ids" and self._pairs is None and pad_id is not None:
            masks = [ids != pad_id for ids in self._rows["input_ids"]]
            if masks and not torch.cat(masks).all():
                self._rows["attention_mask"] = masks

    def __len__(self) -> int:
        return len(self.lengths)

    def ids(self) -> list[Tensor]:
        """Each text's real tokens."""
        if self._main != "input_ids":
            raise TypeError("input_ids is None; expected token ids, which unfamiliarity counts")
        ids, masks = self._rows["input_ids"], self._rows.get("attention_mask")
        return (
            [x.long() for x in ids]
            if masks is None
            else [x[real].long() for x, real in zip(ids, masks, strict=True)]
        )

    def markers(self) -> list[int]:
        """The token that starts nearly all of the texts, and the one that ends them."""
        texts = [x for x in self.ids() if len(x)] if self._main == "input_ids" else []
        ends = (Counter(int(text[end]) for text in texts) for end in (0, -1))
        least = max(_MARKED_SHARE * len(texts), _FEWEST_MARKED)
        return [token for counts in ends for token, count in counts.items() if count >= least]

    def blank(self, markers: list[int]) -> Tensor:
        """(N,) booleans: whether a text has no real token apart from `markers`."""
        if self._main != "input_ids":
            return ~self.real().any(1)
        found = [set(x.tolist()) <= set(markers) for x in self.ids()]
        return torch.tensor(found, dtype=torch.bool)

    def without_padding(self) -> "Inputs":
        """Keeps the real tokens' ids, and nothing else."""
        ids = self.ids()
        self._rows, self.lengths = {"input_ids": ids}, [len(text) for text in ids]
        return self

    def real(self) -> Tensor:
        """(N, the longest row as given) booleans."""
        masks = self._rows.get("attention_mask") or [
            torch.ones(n, dtype=torch.bool) for n in self.lengths
        ]
        return (
            pad_sequence(masks, batch_first=True) if masks else torch.ones(0, 0, dtype=torch.bool)
        )

    def batches(self, batch_tokens: int) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """Row numbers and inputs. Every token keeps its place: only padding at the end is cut."""
        ends = self.lengths
        if masks := self._rows.get("attention_mask"):
            ends = [
                int(real.nonzero()[-1]) + 1 if real.any() else min(len(real), 1) for real in masks
            ]
        for rows in _length_groups(ends, batch_tokens):
            width = max(ends[rows[0]], 1)
            batch = {
                name: _stacked([x[row][:width] for row in rows], width)
                for name, x in self._rows.items()
            }
            if self._pairs is not None:
                batch["attention_mask"] = (
                    self._pairs if len(self._pairs) == 1 else self._pairs[rows]
                )
            elif (
                not masks and (real := _length_mask([ends[row] for row in rows], width)) is not None
            ):
                batch["attention_mask"] = real
            yield rows, batch | self._options


def _rows(name: str, rows: Any) -> list[Tensor]:
    if isinstance(rows, Tensor):
        rows = rows[None] if name == "position_ids" and rows.dim() == 1 else rows
        return list(rows if name == "inputs_embeds" else rows.cpu())
    return [read_row(name, row) for row in rows]


def read_row(name: str, row: Any) -> Tensor:
    if isinstance(row, str):
        raise TypeError(
            f"{name} holds the text {row[:30]!r}; expected ids: pass **tokenizer(texts)"
        )
    tensor = torch.as_tensor(row).cpu()
    return tensor if tensor.numel() else tensor.long()


def check_rows(name: str, rows: list[Tensor], lengths: list[int]) -> None:
    if len(rows) != len(lengths):
        raise ValueError(f"{name} has {len(rows)} rows; expected {len(lengths)}")
    for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        if row.shape[:1] != (length,):
            raise ValueError(
                f"row {number} of {name} has shape {tuple(row.shape)}; expected one entry for each "
                f"of the text's {length} tokens"
            )


def _stacked(rows: list[Tensor], width: int) -> Tensor:
    batch = pad_sequence(rows, batch_first=True)
    return batch if batch.shape[1] else batch.new_zeros(len(rows), width, *batch.shape[2:])


def _length_groups(lengths: list[int], batch_tokens: int) -> Iterator[list[int]]:
    order, start = sorted(range(len(lengths)), key=lambda row: -lengths[row]), 0
    while start < len(order):
        rows = order[start : start + max(batch_tokens // max(lengths[order[start]], 1), 1)]
        yield rows
        start += len(rows)


def length_batches(
    texts: list[Tensor], batch_tokens: int
) -> Iterator[tuple[list[int], Tensor, Tensor | None]]:
    """Row numbers, ids and mask, longest texts first."""
    for rows in _length_groups([len(text) for text in texts], batch_tokens):
        yield rows, *padded([texts[row] for row in rows])


def padded(texts: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """One batch's ids, padded on the right, and its mask."""
    ids = pad_sequence(texts, batch_first=True)
    return ids, _length_mask([len(text) for text in texts], ids.shape[1])


def _length_mask(lengths: list[int], width: int) -> Tensor | None:
    """None if there is no padding."""
    return None if min(lengths) == width else torch.arange(width) < torch.tensor(lengths)[:, None]
