"""Which column holds the texts, and which hold labels."""

import logging
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.part import decoded
from bayesian_transformer._data.names import fold, is_id, key, likely, shown
from bayesian_transformer._data.tables import Table

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLE = 1000  # rows
_DATE = re.compile(r"\s*\d{1,4}([-/.])\d{1,2}\1\d{1,4}([T ].*)?")
_log = logging.getLogger(__name__)


def text_column(table: Table, named: str | None, exclude: Collection[str] = ()) -> str:
    """By its name, or else the only column of words. `exclude` are the columns of labels."""
    if named is not None:
        return _find(table, named, "text")
    header = [x for x in table.schema.names if key(x) not in set(map(key, exclude))]
    found = likely("text", header)
    # With no name that is known, the first row may be data, which must not be lost.
    if not found and (exclude or likely("label", header) or any(x and is_id(x) for x in header)):
        others = [x for x in header if not is_id(x) and x not in likely("label", header)]
        found = [x for x, cells in _sample(table, others).items() if _holds_words(cells)]
    return _only(table, found, "text")


def label_columns(table: Table, named: Sequence[str], text: str) -> list[str]:
    """Those named. Or one: by its name, or else the only one that is not an id or a date."""
    if named:
        found = list(dict.fromkeys(_find(table, name, "label") for name in named))
        if text in found:
            raise DataError(f"{text!r} in {table.origin} cannot be both the text and a label")
        return found
    header = [x for x in table.schema.names if x != text]
    found = likely("label", header) or [x for x in header if x in table.class_names]
    if not found:
        others = _sample(table, [x for x in header if not is_id(x)])
        found = [x for x, cells in others.items() if not all(map(_DATE.fullmatch, cells))]
    return [_only(table, found, "label")]


def texts(batch: "pa.RecordBatch", column: str) -> list[str]:
    """The same strings from every format. A missing cell is empty."""
    cells = batch.column(column)
    return [cleaned(cell, column) for cell in decoded(cells.type, cells.to_pylist())]


def cleaned(cell: Any, column: str) -> str:
    if not isinstance(cell, str):
        if isinstance(cell, list | dict | bytes):
            raise DataError(
                f"the column {column!r} holds {repr(cell)[:60]}, which is not a text. Convert it, "
                "or name another with --text-column"
            )
        cell = "" if cell is None or cell != cell else str(cell)  # NaN is not itself.
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", cell).strip(" \t\n").replace("<br />", " ")


def matching(table: Table, name: str) -> list[str]:
    """The column of that name, or else those that spell it otherwise."""
    if name in table.schema.names:
        return [name]
    return [x for x in table.schema.names if fold(x) == fold(name) or key(x) == key(name)]


def _find(table: Table, name: str, role: str) -> str:
    header, found = table.schema.names, matching(table, name)
    if len(found) != 1:
        raise DataError(
            f"{table.origin} has the columns {shown(header)}, and none is {name!r}. Name the "
            f"column of {role}s with --{role}-column"
        )
    return found[0]


def _only(table: Table, found: list[str], role: str) -> str:
    header, cure = table.schema.names, f"Name the column of {role}s with --{role}-column"
    if not header:
        raise DataError(f"{table.origin} has no rows; add some")
    if len(found) > 1:
        raise DataError(f"in {table.origin}, each of {shown(found)} could be the {role}. {cure}")
    if not found:
        known = likely("text", header) or likely("label", header)
        raise DataError(
            f"{table.origin} has the columns {shown(header)}, and none is clearly the {role}. "
            + cure
            + ("" if known else ", add a header row if there is none, or delete a title above it")
        )
    if key(found[0]) != role:
        _log.warning("%s: the %ss are taken from the column %r", table.origin, role, found[0])
    return found[0]


def _sample(table: Table, columns: list[str]) -> dict[str, list[str]]:
    """The first cells of each column, without the empty ones."""
    batch = next(table.batches(_SAMPLE), None)
    if batch is None:
        return {}
    cells: dict[str, list[Any]] = {name: batch.column(name).to_pylist() for name in columns}
    return {name: [str(x) for x in found if x not in (None, "")] for name, found in cells.items()}


def _holds_words(cells: list[str]) -> bool:
    return sum(any(map(str.isalpha, x)) and not _DATE.fullmatch(x) for x in cells) > len(cells) / 2
