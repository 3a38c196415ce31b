"""The texts and the raw labels of one file."""

import bz2
import codecs
import dataclasses
import gzip
import json
import logging
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bayesian_transformer._data.errors import DataError
from benchmarks._imdb import delimited
from benchmarks._imdb.columns import Request, choose, fold, named

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
_JSON = (".json", ".jsonl", ".ndjson")
_PACKERS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_GAP = re.compile(r"[\s\ufeff]*")
_log = logging.getLogger(__name__)

READABLE = (".parquet", *_DELIMITERS, *_JSON)
UNREADABLE = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".zip")


@dataclasses.dataclass(frozen=True)
class Table:
    origin: str
    places: list[str]  # of each row in the origin, such as "line 7"
    texts: list[str]
    labels: list[str | None]
    names: list[str] | None = None  # what a ClassLabel's numbers stand for


def file_format(path: Path) -> str:
    """The suffix, beneath that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in _PACKERS else path).suffix.lower()


def read_file(path: Path, request: Request) -> Table:
    kind, origin = file_format(path), str(path)
    if kind not in READABLE:
        raise _unreadable(path)
    if kind == ".parquet":
        return _read_parquet(path, request)
    content = read_text(path, request)
    if not content.strip():
        raise DataError(f"{path} is empty; export it again, or remove it")
    if kind in _JSON:
        records = _json_records(content, origin)
        keys = list(dict.fromkeys(key for record in records.values() for key in record))
        return _table(
            origin,
            keys,
            list(records),
            lambda i: [x.get(keys[i]) for x in records.values()],
            request,
        )
    header, rows = delimited.parse(content, _DELIMITERS[kind], request, origin)
    places = [f"line {number}" for number in rows]
    return _table(origin, header, places, lambda i: [row[i] for row in rows.values()], request)


def from_arrow(arrow: Any, features: Any, origin: str, request: Request) -> Table:
    header, places = arrow.column_names, [f"row {row + 1}" for row in range(len(arrow))]
    table = _table(origin, header, places, lambda i: arrow.column(i).to_pylist(), request)
    _, label = choose(header, request, origin)
    names = None if label is None else getattr(features[header[label]], "names", None)
    return dataclasses.replace(table, names=names)


def read_text(path: Path, request: Request) -> str:
    """`--encoding` is for files that are not Unicode: often only one split was saved that way."""
    data = _read_bytes(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise _unreadable(path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    else:
        encodings = ["utf-8", request.encoding]
    for encoding in encodings:
        try:
            content = data.decode(encoding)
        except UnicodeError as error:
            cause = str(error)
            continue
        if "\0" not in content[:2]:
            return content.removeprefix("\ufeff")
        cause = "it starts with zero bytes, as UTF-16 does"
    cure = ", or pass --encoding, such as cp1252 or utf-16-le" if request.labelled else ""
    raise DataError(f"{path} is not {encoding} text ({cause}). Save it as UTF-8{cure}")


def clean(text: str) -> str:
    """The same string from every format. JSON can hold half of a surrogate pair."""
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text).strip(" \t\n").replace("<br />", " ")


def _table(
    origin: str,
    header: list[str],
    places: list[str],
    column: Callable[[int], Any],
    request: Request,
) -> Table:
    if not places:
        return Table(origin, [], [], [])
    text, label = choose(header, request, origin)
    for kind, i, given in (
        ("text", text, request.text_column),
        ("label", label, request.label_column),
    ):
        if i is not None and given is None and fold(header[i]) != kind:
            _log.warning("%s: the %ss are taken from the column %r", origin, kind, header[i])
    texts = [clean(x or "") for x in _strings(column(text), "text", origin, places)]
    if not named(header, request)["text"]:
        worded = sum(any(map(str.isalpha, x)) for x in texts)
        if worded < len(texts) / 2:
            raise DataError(
                f"{origin} has the columns {header}, and {header[text]!r} holds no words. Add a "
                "column 'text', or name one with --text-column"
            )
    labels = [None] * len(texts) if label is None else column(label)
    return Table(origin, places, texts, _strings(labels, "label", origin, places))


def _strings(cells: Sequence[Any], kind: str, origin: str, places: list[str]) -> list[str | None]:
    strings: list[str | None] = []
    for cell, place in zip(cells, places, strict=True):
        if isinstance(cell, list | dict | bytes):
            raise DataError(
                f"{origin}, {place} has the {kind} {repr(cell)[:60]}; expected one string or "
                "number. Convert that column, or use another"
            )
        strings.append(None if cell is None or cell != cell else str(cell))  # NaN is not itself.
    return strings


def _read_bytes(path: Path) -> bytes:
    try:
        data, packer = path.read_bytes(), _PACKERS.get(path.suffix.lower())
        return packer.decompress(data) if packer else data
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"cannot read {path} ({error}); check or replace the file") from error


def _read_parquet(path: Path, request: Request) -> Table:
    import pyarrow
    from datasets import Features
    from pyarrow.parquet import ParquetFile

    data = _read_bytes(path)
    try:
        arrow = ParquetFile(pyarrow.BufferReader(data)).read()
        features = Features.from_arrow_schema(arrow.schema)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cure = "run `git lfs pull`" if b"git-lfs" in data[:50] else "export or download it again"
        raise DataError(f"cannot read {path} as Parquet ({error}); {cure}") from error
    return from_arrow(arrow, features, str(path), request)


def _json_records(content: str, origin: str) -> dict[str, dict[str, Any]]:
    """By place. From one object a line, an array of them, or an object of columns."""
    values = _json_values(content, origin)
    if len(values) == 1 and (rows := _json_rows(next(iter(values.values())), origin)) is not None:
        values = {f"record {number}": row for number, row in enumerate(rows, 1)}
    for place, value in values.items():
        if not isinstance(value, dict):
            raise DataError(
                f"{origin}, {place} is {json.dumps(value)[:60]}; expected an object such as "
                '{"text": "Fine.", "label": 1}'
            )
    return values


def _json_values(content: str, origin: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (following := _GAP.match(content, end).end()) < len(content):  # type: ignore[union-attr]
        line, start = line + content.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise DataError(f"{origin} is not valid JSON ({error}); correct that line") from error
        place = f"line {line}"
        values[f"record {len(values) + 1}" if place in values else place] = value
    return values


def _json_rows(value: Any, origin: str) -> list[Any] | None:
    """The rows of a whole-file value, in the layouts that pandas and `datasets` write."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if isinstance(data := value.get("data"), list):
        if "columns" not in value:
            return data
        return [dict(zip(map(str, value["columns"]), row, strict=False)) for row in data]
    if not value or not all(isinstance(x, list | dict) for x in value.values()):
        return None
    columns = {k: x if isinstance(x, dict) else dict(enumerate(x)) for k, x in value.items()}
    rows = next(iter(columns.values())).keys()
    if any(column.keys() != rows for column in columns.values()):
        raise DataError(f"{origin} has columns of unequal lengths; write one object for each row")
    return [{name: column[row] for name, column in columns.items()} for row in rows]


def _unreadable(path: Path) -> DataError:
    return DataError(
        f"{path} is a workbook, an archive or in an unknown format. Unpack it, or save it as "
        "CSV UTF-8, TSV, JSON Lines or Parquet"
    )
