"""A user's file, folder or hub data set, as a stream of Arrow batches."""

import codecs
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayesian_transformer._data import folders
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.arrow import read_parquet, read_saved
from bayesian_transformer._data.formats.delimited import read_delimited
from bayesian_transformer._data.formats.excel import read_excel
from bayesian_transformer._data.formats.json_rows import read_json
from bayesian_transformer._data.formats.part import Part, file_format, one_line
from bayesian_transformer._data.formats.text_files import read_texts
from bayesian_transformer._data.hub import hub_splits, read_hub
from bayesian_transformer._data.names import shown

if TYPE_CHECKING:
    import pyarrow as pa

_log = logging.getLogger(__name__)


class Table:
    """The rows of one or more parts, in order."""

    def __init__(self, name: str, origin: str, parts: list[Part]) -> None:
        self.name = name  # for reports: it holds no local path
        self.origin = parts[0].origin if len(parts) == 1 else origin  # for messages
        self.paths = [path for part in parts for path in part.paths]
        self.rows = sum(part.rows for part in parts)
        self._parts = [part for part in parts if part.rows] or parts[:1]
        self.schema = _common_schema(self._parts)
        self.class_names = self._parts[0].class_names  # what each ClassLabel's numbers stand for

    def batches(self, rows: int = 8192) -> Iterator["pa.RecordBatch"]:
        """All but the last have so many rows. A table without rows gives none."""
        import pyarrow as pa

        held: list[Any] = []
        count = 0
        for batch in self._pieces():
            while count + len(batch) >= rows:
                yield pa.concat_batches([*held, batch.slice(0, rows - count)])
                held, count, batch = [], 0, batch.slice(rows - count)
            held.append(batch)
            count += len(batch)
        if count:
            yield pa.concat_batches(held)

    def place(self, row: int) -> str:
        """Where a user finds a row, counted from 0. It may read the file again."""
        for part in self._parts:
            if row < part.rows:
                return f"{part.origin}, {part.place(row)}"
            row -= part.rows
        raise IndexError(f"{self.origin} has only {self.rows} rows")

    def _pieces(self) -> Iterator["pa.RecordBatch"]:
        import pyarrow as pa

        for part in self._parts:
            for batch in part.read():
                if batch.schema.names != self.schema.names:
                    batch = batch.select(self.schema.names)
                try:
                    yield batch.cast(self.schema)
                except pa.ArrowException as error:
                    raise DataError(
                        f"{part.origin} has other types than the files beside it "
                        f"({one_line(error)}); write them all in one way"
                    ) from error


def open_table(source: str, *, split: str | None = None, encoding: str | None = None) -> Table:
    """A file is its own only split. CSV, JSON and Excel are checked to their last row here."""
    path, encoding = _local(source), _codec(encoding)
    if path is not None and not path.is_dir():
        return Table(source_name(source), source, [_read_file(path, encoding)])
    if split is None and (found := splits(source)):
        if len(found) > 1:
            raise DataError(f"{source} has the splits {shown(found)}; name one of them")
        split = found[0]
    if path is None:
        parts = [read_hub(source, split or "train")]
    else:
        entries = [path] if split is None else folders.find_split(path, split)
        parts = [part for entry in entries for part in _read_entry(entry, encoding)]
    origin = source if split is None else f"{source} ({split} split)"
    if path is not None:
        _log.info("%s is read from %s", origin, shown([Path(x.origin).name for x in parts]))
    return Table(source_name(source), origin, parts)


def splits(source: str) -> list[str]:
    path = _local(source)
    if path is None:
        return hub_splits(source)
    return folders.folder_splits(path) if path.is_dir() else []


def source_name(source: str) -> str:
    """For reports, which must hold no local path."""
    path = os.path.expanduser(source)
    return os.path.basename(os.path.abspath(path)) if os.path.exists(path) else source


def _local(source: str) -> Path | None:
    """None for a name on the hub."""
    path = Path(os.path.expanduser(source))
    if source and os.path.exists(path):
        return path
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and file_format(path) not in folders.SUFFIXES:
        return None
    raise DataError(f"{source!r} does not exist; expected a file, a folder or a hub name")


def _codec(encoding: str | None) -> str | None:
    """None for UTF-8, whose byte order mark the readers skip."""
    if encoding is None:
        return None
    try:
        "text".encode(encoding)
    except (LookupError, ValueError) as error:
        raise DataError(f"--encoding {encoding!r} is unknown; try cp1252 or utf-16") from error
    return None if codecs.lookup(encoding).name.startswith("utf-8") else encoding


def _read_entry(path: Path, encoding: str | None) -> list[Part]:
    if not path.is_dir():
        return [_read_file(path, encoding)]
    if (path / "state.json").exists():
        return [read_saved(path)]
    if classes := folders.class_folders(path):
        return [read_texts(x, folders.entries(x), x.name, encoding) for x in classes]
    parts = [_read_file(file, encoding) for file in folders.shards(path)]
    if not (files := folders.entries(path)):
        raise DataError(f"{path} is an empty folder; put the data in it")
    return parts or [read_texts(path, files, None, encoding)]


def _read_file(path: Path, encoding: str | None) -> Part:
    suffix = file_format(path)
    if not path.is_file():
        raise DataError(f"{path} is not a regular file, and is read twice; save it to one first")
    if suffix in folders.DELIMITED:
        return read_delimited(path, encoding)
    if suffix in folders.JSON:
        return read_json(path, encoding)
    if suffix in folders.EXCEL:
        return read_excel(path)
    if suffix == ".parquet":
        return read_parquet(path)
    raise DataError(
        f"{path} is an archive or in an unknown format. Unpack it, or save it as .csv, .tsv, "
        ".json, .jsonl, .parquet or .xlsx"
    )


def _common_schema(parts: list[Part]) -> "pa.Schema":
    """Without the notes of pandas and `datasets`, which would be wrong for an output."""
    import pyarrow as pa

    first = parts[0]
    if len(set(first.schema.names)) < len(first.schema):
        raise DataError(f"{first.origin} repeats a name among {shown(first.schema.names)}")
    for part in parts:
        if sorted(part.schema.names) != sorted(first.schema.names):
            raise DataError(
                f"{part.origin} has the columns {shown(part.schema.names)}, and {first.origin} "
                f"{shown(first.schema.names)}; the files of one table need the same"
            )
        if part.class_names != first.class_names:
            raise DataError(f"{part.origin} numbers its classes otherwise than {first.origin}")

    def common(name: str) -> pa.DataType:
        schemas = [pa.schema([(name, part.schema.field(name).type)]) for part in parts]
        try:
            kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except pa.ArrowException:
            return pa.string()
        return kind.value_type if pa.types.is_dictionary(kind) else kind

    return pa.schema([(name, common(name)) for name in first.schema.names])
