"""JSON and JSON Lines, through Python's `json`: Arrow and DuckDB turn strings into dates."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.part import Part, chunks, file_format, is_json, opened_text
from bayesian_transformer._data.names import likely, shown

if TYPE_CHECKING:
    import pyarrow as pa

_Values = Iterator[tuple[int, Any]]  # each with its number in the file
_EXPECTED = 'expected an object for each row, such as {"text": "Fine.", "label": 1}'


def read_json(path: Path, encoding: str | None) -> Part:
    if file_format(path) == ".json":
        with opened_text(path, encoding) as file:
            try:
                rows = _rows(json.load(file), path)
                return _part(path, lambda: enumerate(rows, 1), "record")
            except json.JSONDecodeError as error:
                if error.msg != "Extra data":  # `datasets` writes JSON Lines under this suffix.
                    raise DataError(f"{path} is not valid JSON ({error}); correct it") from error
    return _part(path, lambda: _lines(path, encoding), "line")


def _lines(path: Path, encoding: str | None) -> _Values:
    with opened_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            try:
                if line := line.lstrip("\ufeff").strip():
                    yield number, json.loads(line)
            except json.JSONDecodeError as error:
                raise DataError(
                    f"{path}, line {number} is not valid JSON ({error.msg}: column {error.colno}). "
                    "JSON Lines has a whole object on each line; one document goes in a .json file"
                ) from error


def _rows(value: Any, path: Path) -> list[Any]:
    """The rows of a document: in a list, under one key, or as pandas lays them out."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if isinstance(data := value.get("data"), list) and isinstance(value.get("columns"), list):
        if all(isinstance(row, list) and len(row) == len(value["columns"]) for row in data):
            return [dict(zip(map(str, value["columns"]), row, strict=True)) for row in data]
        return data
    lists = [k for k, x in value.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
    # Beside the rows, a lone "message" or "description" is a note on them.
    columnar = [k for k, x in value.items() if isinstance(x, list) and k not in lists]
    if lists and "text" not in value.keys() - lists and not likely("text", columnar):
        if len(lists) > 1:
            raise DataError(f"{path} has rows under each of {shown(lists)}; give each its own file")
        return value[lists[0]]
    if not value or not all(isinstance(x, list | dict) for x in value.values()):
        return [value]
    first = next(iter(value.values()))
    by_index = all(map(str.isdecimal, value)) or (
        isinstance(first, dict) and likely("text", list(first))
    )
    if by_index:
        return list(value.values())
    columns = {k: x if isinstance(x, dict) else dict(enumerate(x)) for k, x in value.items()}
    rows = next(iter(columns.values())).keys()
    if any(column.keys() != rows for column in columns.values()):
        raise DataError(f"{path} has columns of unequal lengths; {_EXPECTED}")
    return [{name: column[row] for name, column in columns.items()} for row in rows]


def _part(path: Path, read: Callable[[], _Values], unit: str) -> Part:
    """Goes through the rows once: a key, or a cell of another type, may come in the last one."""
    import pyarrow as pa

    count, types = 0, dict[str, set[Any]]()
    for chunk in chunks(read()):
        count += len(chunk)
        for number, row in chunk:
            if not isinstance(row, dict):
                raise DataError(f"{path}, {unit} {number} is {json.dumps(row)[:60]}; {_EXPECTED}")
        for name in dict.fromkeys(name for _, row in chunk for name in row):
            types.setdefault(name, set()).update(_type(row.get(name)) for _, row in chunk)
    schema = pa.schema([(_whole(name), _arrow_type(seen)) for name, seen in types.items()])

    def batches() -> Iterator[pa.RecordBatch]:
        for chunk in chunks(row for _, row in read()):
            pairs = zip(types, schema.types, strict=True)
            columns = [_array([row.get(name) for row in chunk], kind) for name, kind in pairs]
            yield pa.record_batch(columns, schema=schema)

    def place(row: int) -> str:
        return f"{unit} {next(itertools.islice(read(), row, None))[0]}"

    return Part(str(path), [path], schema, count, batches, place)


def _type(cell: Any) -> Any:
    kind = type(cell)
    if kind is int and abs(cell) > 2**53:
        return "long" if abs(cell) < 2**63 else "huge"  # A float would lose its last digits.
    return frozenset(map(_type, cell)) if kind is list else kind


def _arrow_type(seen: set[Any]) -> "pa.DataType":
    """Cells that fit no one type stay JSON, so that they are written back as they came."""
    import pyarrow as pa

    seen = seen - {type(None)}
    if seen and all(isinstance(x, frozenset) for x in seen):
        item = _arrow_type(set().union(*seen))
        return item if is_json(item) else pa.list_(item)
    plain = (
        ({str}, pa.string()),
        ({bool}, pa.bool_()),
        ({int, "long"}, pa.int64()),
        ({int, float}, pa.float64()),
    )
    return next((kind for types, kind in plain if seen <= types), pa.json_())


def _array(cells: list[Any], kind: "pa.DataType") -> "pa.Array":
    import pyarrow as pa

    if is_json(kind):
        cells = [None if x is None else json.dumps(x, ensure_ascii=False) for x in cells]
    try:
        return pa.array(cells, kind)
    except UnicodeError:
        return pa.array(_whole(cells), kind)


def _whole(value: Any) -> Any:
    """JSON can hold half of a surrogate pair, and Arrow cannot."""
    if isinstance(value, list):
        return list(map(_whole, value))
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
