"""Predictions as a CSV file that spreadsheets open correctly."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bayes_kernels._runtime.files import atomic_path

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def write_predictions(path: Path, columns: Mapping[str, Any]) -> None:
    """Columns are sequences, arrays or tensors of one length. Text never becomes a formula."""
    cells = [x.tolist() if hasattr(x, "tolist") else x for x in columns.values()]
    lengths = dict(zip(columns, map(len, cells), strict=True))
    if len(set(lengths.values())) > 1:
        raise ValueError(f"expected columns of one length, got {lengths}")
    # Without the byte order mark, Excel takes the file for the system's legacy encoding.
    with (
        atomic_path(Path(path)) as temporary,
        temporary.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        rows = [columns, *zip(*cells, strict=True)]
        csv.writer(file).writerows(map(_inert, row) for row in rows)


def _inert(cell: Any) -> Any:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
