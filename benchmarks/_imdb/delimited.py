"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import io
import logging
from collections.abc import Iterator

from bayesian_transformer._data.errors import DataError
from benchmarks._imdb.columns import Request, choose, fold, named

_MOST_TITLE_LINES = 30
_log = logging.getLogger(__name__)
Rows = dict[int, list[str]]  # by the line on which each starts


def parse(content: str, usual: str, request: Request, origin: str) -> tuple[list[str], Rows]:
    """The header, and rows of its width. `usual` is the delimiter that the file's name implies."""
    csv.field_size_limit(2**31 - 1)
    lines = list(io.StringIO(content, newline=None))
    start, delimiter, header = _find_header(lines, usual, request, origin)
    if any(line.strip() and not line.startswith("sep=") for line in lines[:start]):
        _log.warning("%s: the header is on line %d; the lines above are skipped", origin, start + 1)
    text, _ = choose(header, request, origin)
    folded, rows = list(map(fold, header)), {}
    for number, cells in _rows(lines, start + 1, delimiter, len(header), origin).items():
        if len(cells) <= text or any(cell.strip() for cell in cells[len(header) :]):
            raise DataError(
                f"{origin}, line {number} has {len(cells)} cell(s), and the header {len(header)}. "
                f"Put double quotes around a text that holds {delimiter!r} or a line break, and "
                "remove lines that are not rows"
            )
        cells = (cells + [""] * len(header))[: len(header)]
        pairs = zip(cells, folded, strict=True)
        # Files that were joined repeat their header.
        if len(header) == 1 or any(fold(x.lstrip("\ufeff")) != name for x, name in pairs):
            rows[number] = cells
    return header, rows


def _find_header(
    lines: list[str], usual: str, request: Request, origin: str
) -> tuple[int, str, list[str]]:
    """The first line that names the most of the wanted columns: titles may come before it."""

    def candidates() -> Iterator[tuple[int, str, list[str]]]:
        for number, line in enumerate(lines[: _MOST_TITLE_LINES + 1]):
            for delimiter in (usual, *",;\t|"):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                if any(cell.strip() for cell in cells) and not line.startswith("sep="):
                    yield number, delimiter, [cell.strip() for cell in cells]

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool]:
        found = named(candidate[2], request)
        return sum(map(bool, found.values())), len(candidate[2]) > 1

    best = max(candidates(), key=merit, default=None)
    if best is None:
        raise DataError(f"{origin} starts with no header; expected one such as text{usual}label")
    return best


def _rows(lines: list[str], start: int, delimiter: str, width: int, origin: str) -> Rows:
    """Many TSV files use no quoting, so a text's own quotes must not join their lines."""
    if delimiter == "\t":
        numbered = enumerate(lines[start:], start + 1)
        plain = {n: line.rstrip("\n").split("\t") for n, line in numbered if line.strip()}
        if all(len(cells) == width for cells in plain.values()):
            try:
                quoted = _quoted_rows(lines, start, delimiter, origin)
            except DataError:
                return plain
            return quoted if len(quoted) == len(plain) or width == 1 else plain
    return _quoted_rows(lines, start, delimiter, origin)


def _quoted_rows(lines: list[str], start: int, delimiter: str, origin: str) -> Rows:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, number = {}, start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows[number] = cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{origin}, line {number} has a stray or unclosed quote ({error}). Put double quotes "
            "around the whole text, and double those inside it"
        ) from error
    return rows
