"""Which files of a folder make up a split."""

import os
import re
from pathlib import Path
from typing import Any

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.part import file_format
from bayesian_transformer._data.names import shown

DELIMITED = (".csv", ".tsv", ".tab", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_EXPORTS = (".parquet", *DELIMITED, *JSON)
_ORIGINALS = (*EXCEL, ".numbers", ".zip")
SUFFIXES = (*_EXPORTS, *_ORIGINALS)

_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing",
}
# Other names that start with a dot are data: .NET is a class.
_CLUTTER = re.compile(
    r"\._.*|\.?~.*|\.(DS_Store|git.*|keep|hg|svn|ipynb_checkpoints|cache|idea|vscode|venv)"
    r"|\..*\.(crc|swp)|__MACOSX|__pycache__|_SUCCESS|Thumbs\.db|desktop\.ini"
)
_VERSION = re.compile(r"((?<![a-z])(v|ver|version|rev|copy)[ _.-]?|\()\d+", re.I)


def entries(folder: Path) -> list[Path]:
    """In natural order: 2 before 10."""

    def key(name: str) -> tuple[list[Any], str]:
        return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))], name

    try:
        names = [name for name in os.listdir(folder) if not _CLUTTER.fullmatch(name)]
    except OSError as error:
        raise DataError(f"cannot read {folder} ({error.strerror})") from error
    return [folder / name for name in sorted(names, key=key)]


def folder_splits(folder: Path) -> list[str]:
    inner = [x for x in entries(folder) if x.is_dir()]
    if (folder / "dataset_dict.json").exists():
        return [x.name for x in inner]
    # Beside the classes billing/ and sales/, training/ is a class too.
    if any(not _splits_named(x, "train") for x in inner) and all(map(_holds_texts, inner)):
        return [split for split in _SPLITS if _named_after(split, _files(entries(folder)))]
    return [split for split in _SPLITS if _candidates(folder, split)]


def find_split(folder: Path, split: str) -> list[Path]:
    """The files or folders named after the split."""
    found = _candidates(folder, split)
    if not found:
        raise DataError(
            f"{folder} has no {split} split: it holds {shown([x.name for x in entries(folder)])}. "
            f"Add a file such as {split}.csv, {split}.jsonl or {split}.parquet, or a folder"
        )
    patterns = {(x.parent, re.sub(r"\d+(-of-[\w-]+)?", "0", x.name.lower())) for x in found}
    if len(patterns) > 1 or _has_versions(found):
        raise DataError(
            f"{folder} has several candidates for the {split} split: "
            f"{shown([str(x.relative_to(folder)) for x in found])}. Keep one, or number the parts "
            f"of one split, as in {split}-1.csv and {split}-2.csv"
        )
    return _complete(found)


def class_folders(folder: Path) -> list[Path]:
    # aclImdb keeps its unlabelled reviews beside the classes.
    classes = [x for x in entries(folder) if x.is_dir() and x.name != "unsup" and entries(x)]
    tables = [x for x in _table_files(entries(folder)) if x.suffix.lower() != ".txt"]
    if tables and (other := next((x for x in classes if not _holds_texts(x)), None)):
        raise DataError(
            f"{folder} holds both the table {tables[0].name} and the folder {other.name}, which is "
            "not one of texts. Name one file, or keep the tables in a folder of their own"
        )
    return classes


def shards(folder: Path) -> list[Path]:
    """The tables in a folder. Its .txt files are texts."""
    files = [x for x in _table_files(entries(folder)) if x.suffix.lower() != ".txt"]
    if len(formats := sorted(set(map(file_format, files)))) > 1:
        raise DataError(f"{folder} mixes the formats {formats}; name one file, or keep one format")
    if _has_versions(files):
        names = shown([x.name for x in files])
        raise DataError(f"{folder} has several candidates: {names}. Name one file, or keep one")
    return _complete(files)


def _has_versions(found: list[Path]) -> bool:
    """Whether the names differ in a version, where those of shards differ in a plain number."""
    return len({tuple(x[0] for x in _VERSION.finditer(path.name)) for path in found}) > 1


def _complete(found: list[Path]) -> list[Path]:
    totals = [int(total[1]) for x in found if (total := re.search(r"\d-of-(\d+)", x.name))]
    if totals and len(totals) < max(totals):
        raise DataError(
            f"{found[0].parent} has {len(totals)} of the {max(totals)} shards that their names "
            f"count, as in {found[0].name}. Fetch the others, or rename these"
        )
    return found


def _candidates(folder: Path, split: str) -> list[Path]:
    """In `folder`, or else one level down, where the texts of a class do not count."""
    top = entries(folder)
    if found := _named_after(split, top):
        return found
    inner = [x for x in top if x.is_dir() and not _splits_named(x, split)]
    inner = [x for x in inner if not (_holds_texts(x) and len(entries(x)) > len(_SPLITS))]
    return _named_after(split, [entry for x in inner for entry in entries(x)])


def _holds_texts(folder: Path) -> bool:
    return all(x.suffix.lower() in ("", ".txt") and not x.is_dir() for x in entries(folder))


def _named_after(split: str, paths: list[Path]) -> list[Path]:
    named = [x for x in paths if _splits_named(x, split) == [_SPLITS.get(split, re.escape(split))]]
    return [x for x in named if x.is_dir()] + _table_files(named)


def _splits_named(path: Path, split: str) -> list[str]:
    """The patterns of the splits that are a word of the name, as in imdb_train or imdbTrain."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path.name)
    wanted = _SPLITS.get(split, re.escape(split))
    rivals = [x for x in _SPLITS.values() if not re.search(x, split, re.I)]
    return [x for x in (wanted, *rivals) if re.search(f"(?<![a-z])({x})(?![a-z])", name, re.I)]


def _files(paths: list[Path]) -> list[Path]:
    return [x for x in paths if not x.is_dir()]


def _table_files(paths: list[Path]) -> list[Path]:
    """A workbook or an archive counts unless its export is beside it."""
    exported = {x.name.split(".")[0] for x in paths if x.is_dir() or file_format(x) in _EXPORTS}
    return [
        x
        for x in _files(paths)
        if file_format(x) in _EXPORTS
        or (file_format(x) in _ORIGINALS and x.name.split(".")[0] not in exported)
    ]
