"""Checks token ids and labels, and makes batches of texts of like length."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bayesian_transformer._common import validate
from bayesian_transformer._layers.masks import real_tokens

IGNORED_LABEL = -100  # as in transformers
Rows = Tensor | Sequence[Any]  # what a tokenizer returns: padded or not, as tensors or lists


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


def check_labels(labels: Tensor, rows: int, classes: int) -> None:
    if labels.is_floating_point():
        raise TypeError(f"labels has dtype {labels.dtype}; expected integer classes")
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"labels has shape {tuple(labels.shape)}; expected ({rows},)")
    if validate.is_readable(labels):
        outside = labels[((labels < 0) | (labels >= classes)) & (labels != IGNORED_LABEL)]
        if len(outside):
            raise ValueError(
                f"labels holds {outside[0].item()}; expected 0 to {classes - 1}, as the config's "
                f"num_labels is {classes}"
            )


def unpadded(input_ids: Rows, attention_mask: Rows | None, vocab_size: int) -> list[Tensor]:
    """Each text's real tokens, on the CPU."""
    texts = [_row("input_ids", row) for row in input_ids]
    for text in texts:
        check_ids(text, vocab_size, dims=1)
    if attention_mask is None:
        return texts
    if len(attention_mask) != len(texts):
        raise ValueError(f"attention_mask has {len(attention_mask)} rows; expected {len(texts)}")
    masks = (_row("attention_mask", row) for row in attention_mask)
    pairs = zip(texts, masks, strict=True)
    return [text[real_tokens(mask[None], 1, len(text))[0]] for text, mask in pairs]


def _row(name: str, row: Any) -> Tensor:
    if isinstance(row, str):
        raise TypeError(
            f"{name} holds the text {row[:30]!r}; expected ids: pass **tokenizer(texts)"
        )
    tensor = torch.as_tensor(row).cpu()
    return tensor if tensor.numel() else tensor.long()


def length_batches(
    texts: list[Tensor], batch_tokens: int
) -> Iterator[tuple[list[int], Tensor, Tensor | None]]:
    """Row numbers, ids and mask, longest texts first. With no texts there is one empty batch."""
    if not texts:
        yield [], torch.zeros(0, 1, dtype=torch.int64), None
    order = sorted(range(len(texts)), key=lambda row: -len(texts[row]))
    start = 0
    while start < len(order):
        width = len(texts[order[start]])
        rows = order[start : start + max(batch_tokens // max(width, 1), 1)]
        lengths = torch.tensor([len(texts[row]) for row in rows])
        mask = None if lengths[-1] == width else torch.arange(width) < lengths.unsqueeze(1)
        yield rows, pad_sequence([texts[row].long() for row in rows], batch_first=True), mask
        start += len(rows)
