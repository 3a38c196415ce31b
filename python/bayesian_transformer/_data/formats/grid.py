"""Rows of strings under a header, checked: what CSV and Excel have in common."""

import collections
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.part import Part, chunks
from bayesian_transformer._data.names import likely, shown

MOST_TITLE_LINES = 30
Rows = Iterator[tuple[int, list[str]]]  # each with its number in the file
_log = logging.getLogger(__name__)


def from_grid(path: Path, read: Callable[[], Rows], unit: str) -> Part:
    """Goes through the rows once, so that a fault in the last one is found before any work."""
    import pyarrow as pa

    top = list(itertools.islice((x for x in read() if _filled(x[1])), MOST_TITLE_LINES + 1))
    if not top:
        raise DataError(f"{path} is empty; export it again, or remove it")
    start, header = top[0][0], _bare(top[0][1])
    _refuse_a_title(f"{path}, {unit} {start}", header, top[1:], unit)
    width, odd = len(header), _Oddities()

    def body(odd: _Oddities) -> Rows:
        for number, cells in read():
            if number <= start:
                continue
            # A lone pair of quotes is how a file of one column writes an empty text.
            if not _filled(cells) and not (width == 1 and cells == [""]):
                odd.note("is empty, and is skipped", number)
            elif width > 1 and header[-1] in cells[-1] and _bare(cells) == header:
                odd.note("repeats the header, and is skipped", number)
            elif len(cells) > width and _filled(cells[width:]):
                raise _too_long(f"{path}, {unit} {number}", len(cells), header, number == top[1][0])
            elif len(cells) < width:
                odd.note("is short of cells, which are read as empty", number)
                yield number, cells + [""] * (width - len(cells))
            else:
                yield number, cells

    count, unused = 0, [i for i, name in enumerate(header) if not name]
    for _, cells in body(odd):
        count += 1
        unused = unused and [i for i in unused if not cells[i].strip()]
    for what, number in odd.first.items():
        _log.warning("%s, %s %d %s (%d in all)", path, unit, number, what, odd.counts[what])
    kept = [i for i in range(width) if i not in unused]
    schema = pa.schema([(name, pa.string()) for name in _distinct([header[i] for i in kept])])

    def batches() -> Iterator[pa.RecordBatch]:
        for chunk in chunks(cells for _, cells in body(_Oddities())):
            yield pa.record_batch([[cells[i] for cells in chunk] for i in kept], schema=schema)

    def place(row: int) -> str:
        return f"{unit} {next(itertools.islice(body(_Oddities()), row, None))[0]}"

    return Part(str(path), [path], schema, count, batches, place)


class _Oddities:
    def __init__(self) -> None:
        self.first: dict[str, int] = {}
        self.counts: collections.Counter[str] = collections.Counter()

    def note(self, what: str, number: int) -> None:
        self.first.setdefault(what, number)
        self.counts[what] += 1


def _filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _bare(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in cells]


def _distinct(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for name in header:
        spellings = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        names[next(x for x in spellings if x not in names)] = None
    return list(names)


def _refuse_a_title(
    where: str, header: list[str], below: list[tuple[int, list[str]]], unit: str
) -> None:
    """A spreadsheet pads a title to the width of the table, which makes it look like a header."""
    lone, named = not _filled(header[1:]), likely("text", header) and likely("label", header)
    for number, cells in below:
        text, label = likely("text", cells), likely("label", cells)
        if (lone and len(header) > 1 and text) or (text and label and not named):
            if not lone and likely("text", header):
                return
            raise DataError(
                f"{where} looks like a title, and {unit} {number} like the header. Delete the "
                f"{unit}s above the header"
            )
    if lone and len(header) > 1 and any(_filled(cells[1:]) for _, cells in below):
        raise DataError(
            f"{where} names only its first column, {shown(header[:1])}. If it is a title, delete "
            f"the {unit}s above the header; if it is the header, name the other columns"
        )


def _too_long(where: str, cells: int, header: list[str], is_first: bool) -> DataError:
    cure = "Put double quotes around a text that holds the delimiter"
    if is_first:
        cure += ", delete any title above the header, or name the column of R's row names"
    return DataError(
        f"{where} has {cells} cells, and the header {len(header)}: {shown(header)}. {cure}"
    )
