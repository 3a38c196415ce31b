"""Reads a tokenizer's output, and makes batches of texts of like length."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bayesian_transformer._common import validate
from bayesian_transformer._layers.masks import real_tokens
from bayesian_transformer.hf._predict.ragged import Ragged, length_groups, length_mask, read_rows

_MARKED_SHARE, _FEWEST_MARKED = 0.8, 5
Rows = Tensor | Sequence[Any]  # what a tokenizer returns: padded or not, as tensors or lists
_BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "position_ids", "attention_mask")


def check_ids(ids: Any, vocab_size: int) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
        got = f"has dtype {ids.dtype}" if isinstance(ids, Tensor) else f"is a {type(ids).__name__}"
        raise TypeError(f"input_ids {got}; expected a tensor of int64 or int32 token ids")
    if ids.dim() != 2:
        raise ValueError(
            f"input_ids has shape {tuple(ids.shape)}; expected one row of ids for each text"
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
        main = self._rows[self._main]
        if self._main == "input_ids":
            check_ids(main.values[None], vocab_size)
        self.lengths = main.lengths  # as given, with any padding
        for name in ("position_ids", "token_type_ids"):  # as `forward` broadcasts them
            if name in self._rows and len(one := self._rows[name]) == 1:
                self._rows[name] = Ragged(
                    one.values.repeat(len(self)), one.lengths.repeat(len(self))
                )
        for name, rows in self._rows.items():
            check_rows(name, rows, self.lengths)
        if "attention_mask" in self._rows:
            flags = self._rows["attention_mask"].values[None]
            self._rows["attention_mask"] = main.with_values(real_tokens(flags, *flags.shape)[0])
        elif self._main == "input_ids" and self._pairs is None and pad_id is not None:
            real = main.values != pad_id
            if not real.all():
                self._rows["attention_mask"] = main.with_values(real)

    def __len__(self) -> int:
        return len(self.lengths)

    def ids(self) -> Ragged:
        """Each text's real tokens."""
        if self._main != "input_ids":
            raise TypeError("input_ids is None; expected token ids, which unfamiliarity counts")
        ids, mask = self._rows["input_ids"], self._rows.get("attention_mask")
        ids = ids if mask is None else ids.where(mask.values)
        return ids.with_values(ids.values.long())

    def markers(self) -> list[int]:
        """The token that starts nearly all of the texts, and the one that ends them."""
        if self._main != "input_ids":
            return []
        ids, found = self.ids(), []
        first, lengths = ids.starts[ids.lengths > 0], ids.lengths[ids.lengths > 0]
        for places in (first, first + lengths - 1):
            tokens, counts = ids.values[places].unique(return_counts=True)
            found += tokens[counts >= max(_MARKED_SHARE * len(first), _FEWEST_MARKED)].tolist()
        return found

    def blank(self, markers: list[int]) -> Tensor:
        """(N,) booleans: whether a text has no real token apart from `markers`."""
        if self._main != "input_ids":
            return ~self.real().any(1)
        ids = self.ids()
        return ids.counts(torch.isin(ids.values, ids.values.new_tensor(markers))) == ids.lengths

    def without_padding(self) -> "Inputs":
        """Keeps the real tokens' ids, and nothing else."""
        ids = self.ids()
        self._rows, self.lengths = {"input_ids": ids}, ids.lengths
        return self

    def real(self) -> Tensor:
        """(N, the longest row as given) booleans."""
        every = Ragged(torch.ones(int(self.lengths.sum()), dtype=torch.bool), self.lengths)
        return self._rows.get("attention_mask", every).padded()

    def batches(self, batch_tokens: int) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Row numbers and inputs. Every token keeps its place: only padding at the end is cut."""
        for rows, _ in length_groups(self._ends, batch_tokens):
            yield from ((rows, batch) for batch in self.at(rows))

    def at(self, rows: Tensor) -> Iterator[dict[str, Any]]:
        """Those rows, as one batch."""
        ends = self._ends[rows]
        width = max(int(ends.max()), 1)
        batch = {name: x.padded(rows, width) for name, x in self._rows.items()}
        if self._pairs is not None:
            batch["attention_mask"] = self._pairs if len(self._pairs) == 1 else self._pairs[rows]
        elif "attention_mask" not in batch and (real := length_mask(ends, width)) is not None:
            batch["attention_mask"] = real
        yield batch | self._options

    @functools.cached_property
    def _ends(self) -> Tensor:
        mask = self._rows.get("attention_mask")
        return self.lengths if mask is None else _ends(mask)


def _rows(name: str, rows: Any) -> Ragged:
    shared = name == "position_ids" and isinstance(rows, Tensor) and rows.dim() == 1
    return read_rows(name, rows[None] if shared else rows)


def _ends(mask: Ragged) -> Tensor:
    """The place after each row's last real token. A row with none keeps one token."""
    counts, ends = mask.counts(mask.values), mask.lengths.clamp(max=1)
    some = counts > 0
    ends[some] = mask.values.nonzero()[counts.cumsum(0)[some] - 1, 0] + 1 - mask.starts[some]
    return ends


def check_rows(name: str, rows: Ragged, lengths: Tensor) -> None:
    if len(rows) != len(lengths):
        raise ValueError(f"{name} has {len(rows)} rows; expected {len(lengths)}")
    for number in (rows.lengths != lengths).nonzero()[:1, 0].tolist():
        shape = (int(rows.lengths[number]), *rows.values.shape[1:])
        raise ValueError(
            f"row {number} of {name} has shape {shape}; expected one entry for each of the text's "
            f"{int(lengths[number])} tokens"
        )


def length_batches(
    texts: Ragged | list[Tensor], batch_tokens: int
) -> Iterator[tuple[list[int], Tensor, Tensor | None]]:
    """Row numbers, ids and mask, longest texts first."""
    texts = texts if isinstance(texts, Ragged) else read_rows("input_ids", texts)
    for rows, width in length_groups(texts.lengths, batch_tokens):
        yield rows.tolist(), texts.padded(rows, width), length_mask(texts.lengths[rows], width)


def padded(texts: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """One batch's ids, padded on the right, and its mask."""
    ids = pad_sequence(texts, batch_first=True)
    return ids, length_mask(torch.tensor([len(text) for text in texts]), ids.shape[1])
