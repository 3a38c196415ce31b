"""Workbooks, through calamine."""

import logging
from pathlib import Path
from typing import Any

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.grid import MOST_TITLE_LINES, Rows, from_grid
from bayesian_transformer._data.formats.part import Part, one_line, opened
from bayesian_transformer._data.names import likely, shown

_log = logging.getLogger(__name__)


def read_excel(path: Path) -> Part:
    """One visible sheet, with its cells as strings: the first with a column of texts, if any."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with opened(path) as file, CalamineWorkbook.from_filelike(file) as book:
            names = [x.name for x in book.sheets_metadata if x.visible == SheetVisibleEnum.Visible]
            sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
            sheets.sort(key=lambda sheet: not _names_a_text(sheet))
            cells = sheets[0].to_python(skip_empty_area=False) if sheets else []
    except CalamineError as error:
        raise DataError(
            f"cannot read {path} as a workbook ({one_line(error)}); save it again, with no password"
        ) from error
    if len(sheets) > 1:
        others = shown([sheet.name for sheet in sheets[1:]])
        _log.warning("%s: the sheet %r is read, and not %s", path, sheets[0].name, others)
    left = sheets[0].start[1] if sheets and sheets[0].start else 0

    def rows() -> Rows:
        return enumerate((list(map(_typed, row[left:])) for row in cells), 1)

    return from_grid(path, rows, "row")


def _names_a_text(sheet: Any) -> bool:
    top = sheet.to_python(nrows=MOST_TITLE_LINES + 1)
    return any(likely("text", list(map(str, row))) for row in top)


def _typed(cell: Any) -> str:
    # A workbook stores 7 as 7.0, and shows 15 digits.
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.15g}" if abs(cell) < 1e15 else str(cell).removesuffix(".0")
