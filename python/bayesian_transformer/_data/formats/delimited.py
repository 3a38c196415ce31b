"""CSV and TSV. DuckDB finds the dialect, and Python's `csv` reads the rows.

DuckDB's own reader drops all the rows above one with a cell too many, as if they were a title.
"""

import csv
import glob
import itertools
import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.grid import MOST_TITLE_LINES, Rows, from_grid
from bayesian_transformer._data.formats.part import Part, file_format, opened_text
from bayesian_transformer._data.names import likely

_SAMPLE = 1 << 18  # characters
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_log = logging.getLogger(__name__)


class _Dialect(NamedTuple):
    delimiter: str
    skip: int  # lines above the header
    header: list[str]


class _QuoteError(DataError):
    pass


def read_delimited(path: Path, encoding: str | None) -> Part:
    csv.field_size_limit(2**31 - 1)
    with opened_text(path, encoding) as file:
        sample = file.readlines(_SAMPLE)
    delimiter, skip, _ = _dialect(path, sample)
    spaced = f"{delimiter} " in "".join(sample[skip : skip + 1])
    wrapped: list[int] = []  # the first row of a TSV file that takes several lines

    def rows(quoted: bool = True) -> Rows:
        with opened_text(path, encoding) as file:
            reader = csv.reader(
                itertools.islice(file, skip, None),
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=spaced,
                strict=True,
            )
            number = skip + 1
            try:
                for cells in reader:
                    following = skip + reader.line_num + 1
                    if delimiter == "\t" and following > number + 1:
                        _refuse_joined_lines(cells, following - number)
                        wrapped[:] = wrapped or [number]
                    yield number, cells
                    number = following
            except csv.Error as error:
                if number == 1 and '" "' in sample[0]:
                    raise DataError(
                        f"{path} has spaces between its cells, as from R's write.table. Save it "
                        "with write.csv"
                    ) from error
                raise _QuoteError(
                    f"{path}, line {number} has a stray or unclosed quote. Put double quotes "
                    "around the whole text, and double those inside it"
                ) from error

    try:
        part = from_grid(path, rows, "line")
    except _QuoteError:
        # The TSV standard has no quoting: each line is a row, and its quotes are text.
        if delimiter != "\t" or len({len(cells) for _, cells in rows(False) if cells}) > 1:
            raise
        _log.warning("%s: each line is read as a row, and its quotes as text", path)
        return from_grid(path, lambda: rows(False), "line")
    if wrapped:
        _log.warning("%s, line %d: lines within quotes are read as one row", path, wrapped[0])
    return part


def _refuse_joined_lines(cells: list[str], lines: int) -> None:
    """Lines that each have a whole row's tabs are rows, whatever their quotes say."""
    if len(cells) > 1 and sum(x.count("\t") for x in cells) == (lines - 1) * (len(cells) - 1):
        raise csv.Error


def _dialect(path: Path, sample: list[str]) -> _Dialect:
    usual = _Dialect("," if file_format(path) == ".csv" else "\t", 0, [])
    # Ignoring errors, DuckDB goes by the first line. A strict look goes by all, and finds a title.
    first = _sniff(list(itertools.dropwhile(str.isspace, sample)), "ignore_errors = true") or usual
    if first.header[:1] == ["sep="]:
        return first._replace(skip=1)
    strict = _sniff(sample, """quote = '"', escape = '"'""") or usual
    if len(strict.header) > 1 and not strict.skip:
        return strict
    if len(first.header) > 1:
        return first._replace(skip=0)
    if 0 < strict.skip <= MOST_TITLE_LINES and likely("text", strict.header):
        _log.warning("%s: the lines above the header, line %d, are skipped", path, strict.skip + 1)
        return strict
    return usual


def _sniff(sample: list[str], options: str) -> _Dialect | None:
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={**_OFFLINE}) as database:
        copy = Path(folder, "sample.csv")
        copy.write_bytes("".join(line.rstrip("\r\n") + "\n" for line in sample).encode())
        query = (
            "SELECT Delimiter, SkipRows, Columns FROM "
            f"sniff_csv(?, header = true, all_varchar = true, comment = '', {options})"
        )
        try:
            [(delimiter, skip, columns)] = database.execute(
                query, [glob.escape(str(copy))]
            ).fetchall()
        except duckdb.Error:
            return None  # Reading the rows will name the line at fault.
    return _Dialect(delimiter, skip, [column["name"] for column in columns])
