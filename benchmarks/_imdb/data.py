"""From the options of a script to a corpus of token ids."""

import argparse
import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bayesian_transformer._data.columns import text_column
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import source_name
from bayesian_transformer._data.texts import Texts
from benchmarks._imdb.rows import number_classes, open_split, read_split, read_texts


@dataclasses.dataclass(frozen=True)
class Corpus:
    name: str
    train: Texts
    test: Texts
    classes: list[str]
    tokenizer: Any
    fingerprint: str
    test_rows: list[int]  # their numbers in the file, where unlabelled rows count too


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", default="stanfordnlp/imdb", help="a hub name or a folder")
    add("--tokenizer", default="google-bert/bert-base-uncased", help="a hub name or a folder")
    add("--text-column", help="the column of texts, if it is not found by itself")
    add("--label-column", help="the column of labels, if it is not found by itself")
    add("--encoding", default="utf-8", help="of files that are not UTF-8, such as cp1252")
    add("--test-split", default="test", help="the split to score, such as validation")
    add("--drop-unlabelled", action="store_true", help="leave out the rows that have no label")


def load_corpus(args: argparse.Namespace) -> Corpus:
    """Both splits of `--data`, in file order."""
    options = args.text_column, args.label_column, args.encoding
    splits = [read_split(args.data, split, *options) for split in ("train", args.test_split)]
    classes, *rows = number_classes(splits[0], splits[1], args.drop_unlabelled)
    tokenizer = load_tokenizer(args.tokenizer)
    train, test = (
        Texts(_token_ids(x.texts, tokenizer), torch.tensor(x.labels), x.texts) for x in rows
    )
    name = source_name(args.data)
    return Corpus(name, train, test, classes, tokenizer, _fingerprint(train, test), rows[1].rows)


def load_outside(source: str, split: str, tokenizer: Any, option: str = "--shift") -> list[Tensor]:
    """The texts of one split, or of one file, in order. They need no labels."""
    table = open_split(source, split, option)
    try:
        column = text_column(table, None)
    except DataError as error:  # --text-column is for --data alone.
        cause = str(error).split(". Name the column")[0]
        raise DataError(f"{cause}. Name the column of texts 'text' for {option}") from error
    return _token_ids(read_texts(table, column), tokenizer)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise DataError(
            f"cannot load the tokenizer {name!r} ({error}). Without the Hugging Face hub, pass "
            "--tokenizer with a folder that holds a saved one."
        ) from error


def _fingerprint(*splits: Texts) -> str:
    digest = hashlib.sha256()
    for texts in splits:
        lengths = torch.tensor([len(texts), *map(len, texts.ids)])
        for part in (lengths, texts.labels, *texts.ids):
            digest.update(part.numpy().tobytes())
    return digest.hexdigest()[:12]


def _token_ids(strings: list[str], tokenizer: Any) -> list[Tensor]:
    """Cached by content: paths and dates would miss a file that was edited in place."""
    import datasets
    from datasets.fingerprint import Hasher
    from pyarrow import ArrowException

    rules = getattr(tokenizer, "backend_tokenizer", None)
    digest = hashlib.sha256((rules.to_str() if rules else Hasher.hash(tokenizer)).encode())
    for text in strings:
        digest.update(f"{len(text)} {text}".encode())
    key = digest.hexdigest()[:32]
    cache = Path(datasets.config.HF_DATASETS_CACHE) / "bayes_kernels" / f"{key}.arrow"
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.parent.chmod(0o700)  # The ids spell out texts that may be private.
        if cache.exists():
            data = datasets.Dataset.from_file(str(cache))
        else:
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
            cache.chmod(0o600)
    except (OSError, ArrowException) as error:
        raise DataError(
            f"cannot use the cache file {cache} ({error}). Delete it, or set HF_DATASETS_CACHE to "
            "a writable folder"
        ) from error
    return [torch.tensor(row, dtype=torch.int64) for row in data.data["ids"].to_numpy()]
