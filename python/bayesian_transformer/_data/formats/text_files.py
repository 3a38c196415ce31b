"""A folder with a text in each file."""

from collections.abc import Iterator
from pathlib import Path

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.formats.part import Part, chunks, opened_text


def read_texts(folder: Path, files: list[Path], label: str | None, encoding: str | None) -> Part:
    """The columns are `file`, `text` and, in a class's folder, `label`."""
    import pyarrow as pa

    for file in files:
        if file.is_dir() or file.suffix.lower() not in ("", ".txt"):
            raise DataError(f"{file} is not a .txt file; move it out, or save it as one")
    names = ["file", "text"] + ["label"] * (label is not None)
    schema = pa.schema([(name, pa.string()) for name in names])

    def text(path: Path) -> str:
        with opened_text(path, encoding) as file:
            return file.read()

    def batches() -> Iterator[pa.RecordBatch]:
        for chunk in chunks(files):
            own = [x.name.encode(errors="replace").decode() for x in chunk]
            columns = [own, list(map(text, chunk)), [label] * len(chunk)]
            yield pa.record_batch(columns[: len(names)], schema=schema)

    return Part(str(folder), files, schema, len(files), batches, lambda row: files[row].name)
