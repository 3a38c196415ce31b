"""A task of texts and one of images, each with inputs of another kind to notice."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from bayesian_transformer._data.columns import text_column
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._workflow.rows import Source, read_labelled
from benchmarks._imdb.rows import open_split, read_texts

_KNOWN_DIGITS, _PIXELS = 7, 56


class Rows(NamedTuple):
    inputs: list[Tensor]
    labels: Tensor


class Task(NamedTuple):
    source: Callable[[], Any]  # the pretrained model, under a new head
    collate: Callable[[list[Tensor]], dict[str, Tensor]]
    train: Rows
    calibration: Rows
    test: Rows
    shifts: dict[str, tuple[list[Tensor], list[Tensor]]]  # the usual inputs, and the strange ones
    epochs: int
    lr: float
    with_dropout: Callable[[], Any] | None = None  # for MC dropout, if the source has none


def reviews(args: argparse.Namespace) -> Task:
    """A review's first pieces. Each strange text is set against a window of as many."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.text_model)
    rng, most = np.random.default_rng(0), args.length - 2

    def pieces(texts: list[str], count: int) -> tuple[list[list[int]], np.ndarray]:
        if len(texts) < count:
            raise DataError(f"a split has {len(texts)} texts; expected {count} or more")
        picked = rng.permutation(len(texts))[:count]
        options = {"add_special_tokens": False, "verbose": False}
        return tokenizer([texts[row] for row in picked], **options)["input_ids"], picked

    def marked(ids: list[int]) -> Tensor:
        return torch.tensor([tokenizer.cls_token_id, *ids[:most], tokenizer.sep_token_id])

    def labelled(split: str, count: int) -> tuple[list[list[int]], Tensor]:
        data = read_labelled(Source(args.data).open(split), "text", ["label"], ["class"])
        ids, picked = pieces(data.texts, count)
        return ids, torch.from_numpy(data.targets[picked, 0]).long()

    def window(ids: list[int], length: int) -> list[int]:
        start = rng.integers(max(len(ids) - length, 0) + 1)
        return ids[start : start + length]

    ids, labels = labelled("train", args.train + args.held_out)
    whole, test_labels = labelled("test", args.test)
    shifts = {}
    for source, split in args.shift:
        table = open_split(source, split, "--shift")
        texts = read_texts(table, text_column(table, None))
        strange = [x[:most] for x in pieces(texts, min(args.held_out, args.test))[0]]
        usual = [window(x, len(y)) for x, y in zip(whole, strange, strict=False)]
        shifts[table.name] = list(map(marked, usual)), list(map(marked, strange))
    auto = transformers.AutoModelForSequenceClassification
    return Task(
        lambda: auto.from_pretrained(args.text_model, num_labels=int(labels.max()) + 1),
        lambda rows: dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt")),
        Rows(list(map(marked, ids[: args.train])), labels[: args.train]),
        Rows(list(map(marked, ids[args.train :])), labels[args.train :]),
        Rows(list(map(marked, whole)), test_labels),
        shifts,
        epochs=1,
        lr=1e-4,
    )


def digits(args: argparse.Namespace) -> Task:
    """scikit-learn's, enlarged. Those from 7 up are never trained on."""
    from sklearn.datasets import load_digits

    values, classes = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(classes))
    small, labels = torch.tensor(values[order]).float() / 8 - 1, torch.tensor(classes[order])
    images = torch.nn.functional.interpolate(small.view(-1, 1, 8, 8), _PIXELS, mode="bilinear")
    images, known = images.expand(-1, 3, -1, -1), labels < _KNOWN_DIGITS
    sizes = [640, 200, int(known.sum()) - 840]
    train, calibration, test = (
        Rows(list(x[:most]), y[:most])
        for x, y, most in zip(
            images[known].split(sizes),
            labels[known].split(sizes),
            (args.train, args.held_out, args.test),
            strict=True,
        )
    )
    strange = list(images[~known][-min(args.held_out, args.test) :])
    auto = transformers.AutoModelForImageClassification
    source = functools.partial(auto.from_pretrained, args.image_model, num_labels=_KNOWN_DIGITS)
    return Task(
        source,
        lambda rows: {"pixel_values": torch.stack(rows)},
        train,
        calibration,
        test,
        {"digits 7 to 9": (test.inputs[: len(strange)], strange)},
        epochs=2,
        lr=5e-5,
        with_dropout=functools.partial(source, hidden_dropout_prob=0.1),
    )
