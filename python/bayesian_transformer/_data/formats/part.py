"""What the readers of all formats share."""

import bz2
import contextlib
import dataclasses
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from bayesian_transformer._data.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa

ROWS = 2048  # that a reader holds at once
_PACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Part:
    """The rows of one file, or of one split of the hub."""

    origin: str
    paths: list[Path]
    schema: "pa.Schema"
    rows: int
    read: Callable[[], Iterator["pa.RecordBatch"]]
    place: Callable[[int], str] = lambda row: f"row {row + 1}"
    class_names: dict[str, list[str]] = dataclasses.field(default_factory=dict)


def file_format(path: Path) -> str:
    """The suffix, beneath that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in _PACKERS else path).suffix.lower()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with _PACKERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise DataError(f"cannot read {path} ({cause}); check or replace the file") from error


@contextlib.contextmanager
def opened_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """With the line ends as they are."""
    with opened(path) as file:
        try:
            yield io.TextIOWrapper(file, encoding or "utf-8-sig", newline="")
        except UnicodeError as error:
            raise DataError(
                f"{path} is not {encoding or 'utf-8'} text. Save it as UTF-8, or name its encoding "
                "with --encoding, such as cp1252 or utf-16. A workbook needs its own suffix"
            ) from error


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def chunks(items: Iterable[_T]) -> Iterator[list[_T]]:
    items = iter(items)
    while chunk := list(itertools.islice(items, ROWS)):
        yield chunk


def is_json(kind: "pa.DataType") -> bool:
    """Whether the cells are JSON source, as those of a column that mixes types are."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def decoded(kind: "pa.DataType", cells: list[Any]) -> list[Any]:
    """The values that the cells of `to_pylist` stand for."""
    return [x and json.loads(x) for x in cells] if is_json(kind) else cells
