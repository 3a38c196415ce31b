"""Parquet through pyarrow, and the data sets of `datasets`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.part import ROWS, Part, one_line, opened

if TYPE_CHECKING:
    import pyarrow as pa


def read_parquet(path: Path) -> Part:
    def batches() -> Iterator["pa.RecordBatch"]:
        with _parquet(path) as file:
            yield from file.iter_batches(ROWS, use_threads=False)

    with _parquet(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
    return Part(str(path), [path], schema, count, batches, class_names=_class_names(schema))


def read_saved(folder: Path) -> Part:
    from datasets import load_from_disk

    try:
        data = load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        cause = one_line(error)
        raise DataError(f"cannot load {folder} ({cause}); run save_to_disk again") from error
    return from_dataset(data, str(folder), sorted(folder.iterdir()))


def from_dataset(data: Any, origin: str, paths: list[Path]) -> Part:
    def batches() -> Iterator["pa.RecordBatch"]:
        for table in data.with_format("arrow").iter(ROWS):
            yield from table.to_batches()

    schema = data.features.arrow_schema
    return Part(origin, paths, schema, len(data), batches, class_names=_class_names(schema))


@contextlib.contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with opened(path) as file:
        try:
            # Without a buffer, a row group is read whole, and it may be the whole file.
            yield ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            file.seek(0)
            is_pointer = b"git-lfs" in file.read(50)
            cure = "run `git lfs pull`" if is_pointer else "export or download it again"
            raise DataError(f"cannot read {path} as Parquet ({one_line(error)}); {cure}") from error


def _class_names(schema: "pa.Schema") -> dict[str, list[str]]:
    """Of each ClassLabel, or list of them, from the note that `datasets` leaves in a schema."""
    note = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    found = {}
    for column, feature in note.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            found[column] = [str(name) for name in feature.get("names") or []]
    return {column: names for column, names in found.items() if names}
