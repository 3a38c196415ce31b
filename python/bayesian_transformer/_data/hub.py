"""Data sets of the Hugging Face hub."""

import re
from typing import Any

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.arrow import from_dataset
from bayesian_transformer._data.formats.part import Part, one_line


def hub_splits(name: str) -> list[str]:
    return list(map(str, _load(name, None)))


def read_hub(name: str, split: str) -> Part:
    return from_dataset(_load(name, split), f"{name} ({split} split)", [])


def _load(name: str, split: str | None) -> Any:
    from datasets import load_dataset

    try:
        return load_dataset(name, split=split)
    except Exception as error:  # The types depend on the file format and on the HTTP library.
        cause = f"{type(error).__name__}: {one_line(error)}"
        if re.search("(Unknown|Bad) split", cause):
            raise DataError(f"{name} has no {split} split ({cause})") from error
        raise DataError(
            f"{name!r} is not a file or a folder, and the Hugging Face hub is unreachable or "
            f"cannot supply it ({cause})"
        ) from error
