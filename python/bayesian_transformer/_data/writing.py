"""Batches to a file, in the format of its suffix."""

import base64
import csv
import datetime
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayes_kernels._private import atomic_path
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.part import decoded, one_line

if TYPE_CHECKING:
    import pyarrow as pa

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise DataError(f"cannot write {path}: its name must end in one of {', '.join(_SUFFIXES)}")


def write_table(path: Path, batches: Iterable["pa.RecordBatch"]) -> None:
    """There is at least one batch, and all have one schema. `path` changes only at the end."""
    check_suffix(path)
    suffix, batches = path.suffix.lower(), iter(batches)
    first = next(batches)
    batches = itertools.chain([first], batches)
    try:
        with atomic_path(path) as temporary:
            if suffix == ".parquet":
                _write_parquet(temporary, first.schema, batches)
            elif suffix == ".jsonl":
                _write_lines(temporary, batches)
            else:
                _write_delimited(
                    temporary, first.schema, batches, "," if suffix == ".csv" else "\t"
                )
    except OSError as error:
        raise DataError(f"cannot write {path} ({error.strerror or one_line(error)})") from error


def _write_parquet(path: Path, schema: "pa.Schema", batches: Iterator["pa.RecordBatch"]) -> None:
    from pyarrow.parquet import ParquetWriter

    with path.open("wb") as file, ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_lines(path: Path, batches: Iterator["pa.RecordBatch"]) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    with path.open("w", encoding="utf-8", newline="") as file:
        for batch in batches:
            names, rows = batch.schema.names, zip(*map(_cells, batch.columns), strict=True)
            file.writelines(encode(dict(zip(names, row, strict=True))) + "\n" for row in rows)


def _write_delimited(
    path: Path, schema: "pa.Schema", batches: Iterator["pa.RecordBatch"], delimiter: str
) -> None:
    # Without the byte order mark, Excel takes the file for the system's legacy encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        # Where the comma is the decimal mark, a spreadsheet starts a cell at each bare semicolon.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        plain = csv.writer(file, delimiter=delimiter)
        parts = ([list(map(_inert, _cells(x))) for x in batch.columns] for batch in batches)
        rows = (row for columns in parts for row in zip(*columns, strict=True))
        for row in itertools.chain([tuple(map(_inert, schema.names))], rows):
            has_mark = any(isinstance(x, str) and (";" in x or "\t" in x) for x in row)
            (writer if has_mark else plain).writerow(row)


def _cells(column: "pa.Array") -> list[Any]:
    """As values that JSON has."""
    import pyarrow as pa

    kind = column.type
    if kind in (pa.string(), pa.large_string(), pa.bool_()) or pa.types.is_integer(kind):
        return column.to_pylist()
    if kind == pa.float32():  # Its own shortest digits: 0.1, and not 0.10000000149011612.
        column = column.cast(pa.string()).cast(pa.float64())
    return list(map(_plain, decoded(kind, column.to_pylist())))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(x) for name, x in value.items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _inert(cell: Any) -> Any:
    """What a spreadsheet shows as it is, and does not run."""
    if isinstance(cell, str):
        return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell
