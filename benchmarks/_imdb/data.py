"""Labelled texts as token ids."""

import dataclasses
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

    def select(self, rows: Any) -> "Texts":
        return Texts([self.ids[row] for row in rows], self.labels[rows])

    def truncated(self, length: int) -> "Texts":
        """Keeps the first quarter and the last three quarters: verdicts tend to come last."""
        head = length // 4
        ids = [
            x if len(x) <= length else torch.cat([x[:head], x[head - length :]]) for x in self.ids
        ]
        return Texts(ids, self.labels)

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
    data = data.map(
        _tokenize,
        batched=True,
        input_columns="text",
        remove_columns=data.column_names,
        fn_kwargs={"tokenizer": tokenizer},
        desc=f"Tokenising {split}",
    )
    ids = [torch.tensor(row, dtype=torch.int64) for row in data.data["ids"].to_numpy()]
    return Texts(ids, torch.tensor(labels, dtype=torch.int64))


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


def _tokenize(texts: list[str], tokenizer: Any) -> dict[str, Any]:
    cleaned = [text.replace("<br />", " ") for text in texts]
    return {"ids": tokenizer(cleaned, verbose=False)["input_ids"]}
