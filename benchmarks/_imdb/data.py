"""Labelled texts as token ids."""

import argparse
import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor


class DataError(ValueError):
    """Something that the user can cure, with a message that says how."""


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
        """Keeps the first quarter and the last three quarters: verdicts tend to come last."""
        head = length // 4
        ids = [
            x if len(x) <= length else torch.cat([x[:head], x[head - length :]]) for x in self.ids
        ]
        return Texts(ids, self.labels, self.strings)

    def split(self, share: float, seed: int) -> tuple["Texts", "Texts"]:
        """The rest, and a stratified `share`, both shuffled."""
        from sklearn.model_selection import train_test_split

        rows = np.arange(len(self.ids))
        try:
            rest, held = train_test_split(
                rows, test_size=share, stratify=self.labels.numpy(), random_state=seed
            )
        except ValueError as error:
            raise DataError(f"the data has too few rows to hold some out: {error}") from error
        return self.select(rest), self.select(held)

    def subset(self, count: int, seed: int) -> "Texts":
        """A stratified sample in file order, with every class if `count` allows it."""
        if count < 1:
            raise DataError(f"a subset needs at least one row, not {count}")
        if count >= len(self):
            return self
        return self.select(np.sort(_stratified_order(self.labels.numpy(), seed)[:count]))


@dataclasses.dataclass(frozen=True)
class Corpus:
    name: str
    train: Texts
    test: Texts
    classes: list[str]
    tokenizer: Any
    fingerprint: str


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", default="stanfordnlp/imdb", help="a hub name or a folder")
    add("--tokenizer", default="google-bert/bert-base-uncased", help="a hub name or a folder")
    add("--text-column", help="the column of texts, if it is not found by itself")
    add("--label-column", help="the column of labels, if it is not found by itself")
    add("--encoding", default="utf-8", help="of text files, such as cp1252")


def load_corpus(args: argparse.Namespace) -> Corpus:
    """Both splits of `--data`, in file order."""
    tokenizer, splits = load_tokenizer(args.tokenizer), []
    for split in ("train", "test"):
        table = load_split(args.data, split, "--data").data
        strings = _plain(table[args.text_column or "text"].to_pylist())
        labels = torch.tensor(table[args.label_column or "label"].to_pylist())
        splits.append(Texts(_token_ids(strings, tokenizer), labels, strings))
    train, test = splits
    classes = [str(label) for label in range(int(train.labels.max()) + 1)]
    name = Path(args.data).resolve().name if Path(args.data).exists() else args.data
    return Corpus(name, train, test, classes, tokenizer, _fingerprint(train, test))


def load_outside(source: str, split: str, tokenizer: Any, option: str = "--shift") -> list[Tensor]:
    """One split's texts in file order. It needs no labels."""
    return _token_ids(_plain(load_split(source, split, option).data["text"].to_pylist()), tokenizer)


def _stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A random order of the rows whose every prefix is stratified, led by a row of each class."""
    rng, places = np.random.default_rng(seed), np.empty(len(labels))
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        places[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
        places[rows[0]] -= 1
    return np.argsort(places, kind="stable")


def _fingerprint(*splits: Texts) -> str:
    digest = hashlib.sha256()
    for texts in splits:
        lengths = torch.tensor([len(texts), *map(len, texts.ids)])
        for part in (lengths, texts.labels, *texts.ids):
            digest.update(part.numpy().tobytes())
    return digest.hexdigest()[:12]


def _plain(texts: list[str]) -> list[str]:
    return [text.replace("<br />", " ") for text in texts]


def _token_ids(strings: list[str], tokenizer: Any) -> list[Tensor]:
    """Cached by content: paths and dates would miss a file that was edited in place."""
    import datasets
    from datasets.fingerprint import Hasher

    rules = getattr(tokenizer, "backend_tokenizer", None)
    digest = hashlib.sha256((rules.to_str() if rules else Hasher.hash(tokenizer)).encode())
    for text in strings:
        digest.update(f"{len(text)} {text}".encode())
    key = digest.hexdigest()[:32]
    cache = Path(datasets.config.HF_DATASETS_CACHE) / "bayes_kernels" / f"{key}.arrow"
    if cache.exists():
        data = datasets.Dataset.from_file(str(cache))
    else:
        cache.parent.mkdir(parents=True, exist_ok=True)
        data = datasets.Dataset.from_dict({"text": strings}).map(
            lambda texts: {"ids": tokenizer(texts, verbose=False)["input_ids"]},
            batched=True,
            input_columns="text",
            remove_columns="text",
            features=datasets.Features({"ids": [datasets.Value("int32")]}),
            cache_file_name=str(cache),
            new_fingerprint=key,
            desc="Tokenising",
        )
    return [torch.tensor(row, dtype=torch.int64) for row in data.data["ids"].to_numpy()]


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise DataError(
            f"cannot load the tokenizer {name!r} ({error}). Without the Hugging Face hub, pass "
            "--tokenizer with a folder that holds a saved one."
        ) from error


def load_texts(source: str, split: str, tokenizer: Any, option: str = "--data") -> Texts:
    """One split of a hub data set or a folder, in file order. `datasets` caches the ids."""
    data = load_split(source, split, option)
    if not {"text", "label"} <= set(data.column_names):
        raise DataError(f"{option} has the columns {data.column_names}; expected text and label")
    table = data.data
    if table["text"].null_count or table["label"].null_count:
        raise DataError(f"{option} has rows with no text or no label in its {split} split")
    labels = table["label"].to_numpy()
    if labels.dtype.kind != "i" or labels.min() < 0:
        raise DataError(f"{option} has the label {min(labels)!r}; expected integers from 0")
    strings = _plain(table["text"].to_pylist())
    return Texts(_token_ids(strings, tokenizer), torch.tensor(labels, dtype=torch.int64), strings)


def load_split(source: str, split: str, option: str) -> Any:
    from datasets import load_dataset

    try:
        return load_dataset(source, split=split)
    except Exception as error:  # The types depend on the file format and on the HTTP library.
        cause = f"{type(error).__name__}: {error}"
        if Path(source).exists():
            raise DataError(f"cannot read a {split} split from {source} ({cause})") from error
        raise DataError(
            f"{source!r} is not a folder, and the Hugging Face hub is unreachable or does not "
            f"have it ({cause}). Pass {option} with a folder that holds {split}.parquet."
        ) from error
