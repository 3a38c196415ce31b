"""Finding a split: on the Hugging Face hub, in files, or in a folder for each class."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from bayesian_transformer._data.errors import DataError
from benchmarks._imdb.columns import Request
from benchmarks._imdb.tables import (
    READABLE,
    UNREADABLE,
    Table,
    clean,
    file_format,
    from_arrow,
    read_file,
    read_text,
)

_SPLITS = {
    "train": "train|training",
    "test": "test|testing",
    "validation": "validation|valid|val|dev",
}
_CLUTTER = re.compile(r"[.~].*|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini")
_log = logging.getLogger(__name__)


def source_name(source: str) -> str:
    """For reports, which must hold no local path."""
    path = os.path.expanduser(source)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else source


def read_split(source: str, split: str, request: Request) -> list[Table]:
    """A table for each file, in order. At least one row has a text."""
    try:
        tables = _read(source, split, request)
    except OSError as error:
        raise DataError(f"cannot read {request.option} {source} ({error})") from error
    empty = [(t, i) for t in tables for i, text in enumerate(t.texts) if not text]
    if len(empty) == sum(len(table.texts) for table in tables):
        cause = "only empty texts; check its column of texts" if empty else "no rows; add some"
        raise DataError(f"{tables[0].origin} has {cause}")
    if empty:
        table, row = empty[0]
        _log.warning(
            "%s, %s has an empty text (%d in all)", table.origin, table.places[row], len(empty)
        )
    return tables


def load_split(source: str, split: str, option: str) -> Any:
    """A split as `datasets` finds it."""
    from datasets import load_dataset

    try:
        return load_dataset(source, split=split)
    except Exception as error:  # The types depend on the file format and on the HTTP library.
        cause = f"{type(error).__name__}: {error}"
        if Path(source).exists() or re.search("(Unknown|Bad) split", cause):
            raise DataError(
                f"cannot read a {split} split from {source} ({cause}){_other_split(split, option)}"
            ) from error
        raise DataError(
            f"{source!r} is not a folder, and the Hugging Face hub is unreachable or cannot "
            f"supply it ({cause}). Pass {option} with a folder that holds {split}.parquet or "
            f"{split}.csv"
        ) from error


def _read(source: str, split: str, request: Request) -> list[Table]:
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return [x for entry in _find(path, split, request) for x in _read_entry(entry, request)]
    if path.exists() and not request.labelled:
        return [read_file(path, request)]
    if path.exists():
        raise DataError(
            f"{source} is one file. Pass {request.option} with a folder that holds both splits, "
            "such as train.csv and test.csv; an archive must be unpacked"
        )
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) or file_format(path) in READABLE:
        raise DataError(
            f"{source!r} does not exist. Pass {request.option} with a folder or a hub name"
        )
    data = load_split(source, split, request.option)
    return [_from_dataset(data, f"{source} ({split} split)", request)]


def _find(folder: Path, split: str, request: Request) -> list[Path]:
    """The files or folders named after the split, in `folder` or else one level down."""
    entries = _entries(folder)
    found = _named_after(split, entries)
    if not found:
        unnamed = [x for x in entries if x.is_dir() and not _splits_named(x, split)]
        found = _named_after(split, [entry for x in unnamed for entry in _entries(x)])
    if not found:
        raise DataError(
            f"{folder} has no {split} split: it holds {[x.name for x in entries[:10]]}. Add a file "
            f"such as {split}.csv, {split}.jsonl or {split}.parquet, or a folder {split}/"
            + _other_split(split, request.option)
        )
    patterns = {(x.parent, re.sub(r"\d+(-of-[\w-]+)?", "0", x.name.lower())) for x in found}
    if len(patterns) > 1:
        raise DataError(
            f"{folder} has several candidates for the {split} split: "
            f"{[str(x.relative_to(folder)) for x in found]}. Keep one, or number the parts of "
            f"one split, as in {split}-1.csv and {split}-2.csv"
        )
    return found


def _named_after(split: str, entries: list[Path]) -> list[Path]:
    named = [
        x for x in entries if _splits_named(x, split) == [_SPLITS.get(split, re.escape(split))]
    ]
    return [x for x in named if x.is_dir()] + _table_files(named)


def _splits_named(path: Path, split: str) -> list[str]:
    """The patterns of the splits that are a word of the name, as in imdb_train or imdbTrain."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path.name)
    wanted = _SPLITS.get(split, re.escape(split))
    rivals = [x for x in _SPLITS.values() if not re.search(x, split, re.I)]
    return [x for x in (wanted, *rivals) if re.search(f"(?<![a-z])({x})(?![a-z])", name, re.I)]


def _table_files(entries: list[Path]) -> list[Path]:
    """A workbook or an archive counts, and is refused later, unless its export is beside it."""
    files = [x for x in entries if not x.is_dir()]
    exported = {x.name.split(".")[0] for x in entries if x.is_dir() or file_format(x) in READABLE}
    return [
        x
        for x in files
        if file_format(x) in READABLE
        or (file_format(x) in UNREADABLE and x.name.split(".")[0] not in exported)
    ]


def _read_entry(path: Path, request: Request) -> list[Table]:
    if not path.is_dir():
        return [read_file(path, request)]
    if (path / "state.json").exists():
        return [_read_saved(path, request)]
    entries = _entries(path)
    # aclImdb keeps its unlabelled reviews beside the classes.
    if classes := [x for x in entries if x.is_dir() and x.name != "unsup"]:
        return [_read_texts(folder, folder.name, request) for folder in classes]
    files = [x for x in _table_files(entries) if x.suffix.lower() != ".txt"]
    if len(formats := sorted(set(map(file_format, files)))) > 1:
        raise DataError(f"{path} mixes the formats {formats}; keep the files of one")
    return [read_file(x, request) for x in files] or [_read_texts(path, None, request)]


def _read_texts(folder: Path, label: str | None, request: Request) -> Table:
    files = _entries(folder)
    for file in files:
        if file.is_dir() or file.suffix.lower() not in ("", ".txt"):
            raise DataError(f"{file} is not a .txt file; move it out, or save it as one")
    texts = [clean(read_text(file, request)) for file in files]
    return Table(str(folder), [file.name for file in files], texts, [label] * len(files))


def _read_saved(folder: Path, request: Request) -> Table:
    from datasets import load_from_disk

    try:
        data = load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise DataError(f"cannot load {folder} ({error}); run save_to_disk again") from error
    return _from_dataset(data, str(folder), request)


def _from_dataset(data: Any, origin: str, request: Request) -> Table:
    return from_arrow(data.with_format("arrow")[:], data.features, origin, request)


def _entries(folder: Path) -> list[Path]:
    """In natural order: 2 before 10."""

    def key(name: str) -> tuple[list[Any], str]:
        return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))], name

    names = [name for name in os.listdir(folder) if not _CLUTTER.fullmatch(name)]
    return [folder / name for name in sorted(names, key=key)]


def _other_split(split: str, option: str) -> str:
    return ". --test-split names another" if option == "--data" and split != "train" else ""
