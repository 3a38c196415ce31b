"""The `predict` command: a file's rows with the model's answers, in bounded memory."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from bayesian_transformer._data import columns, writing
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._workflow import outputs, processes
from bayesian_transformer._workflow.model import TextModel, load
from bayesian_transformer._workflow.rows import Source

log = logging.getLogger(__name__)
_TYPES = {str: pa.string(), float: pa.float64(), bool: pa.bool_(), list[str]: pa.list_(pa.string())}


def predict(
    name: str, source: Source, output: Path, *, prefix: str, overwrite: bool, device: str | None
) -> None:
    writing.check_suffix(output)
    table = source.open("test")
    outputs.check_file(output, [*table.paths, name], overwrite)
    model = load(name, device)
    text = source.text_of(table, model.text_column)
    added = [pa.field(prefix + field, _TYPES[kind]) for field, kind in model.fields.items()]
    taken = {column.casefold() for column in table.schema.names}
    for field in added:
        if field.name.casefold() in taken:
            raise DataError(
                f"{table.name} has a column {field.name!r} already; pass --prefix to name the new "
                "ones otherwise"
            )
    scoring = _Scoring(model, text, pa.schema([*table.schema, *added]))
    with processes.joined(model.model.device):
        if processes.rank():
            for _ in scoring.batches(table):
                pass
            return
        writing.write_table(output, scoring.batches(table))
    model.report_cut(scoring.texts_cut)
    log.info("wrote %d rows to %s", scoring.rows, output)


class _Scoring:
    def __init__(self, model: TextModel, text: str, schema: Any) -> None:
        self._model, self._text, self._schema = model, text, schema
        self.rows = self.texts_cut = 0

    def batches(self, table: Any) -> Iterator[Any]:
        """Processes take the batches in turn, and the first yields them all, in order."""
        source, rank = iter(table.batches()), processes.rank()
        with tqdm(unit=" rows", leave=False, disable=True if rank else None) as progress:
            while turn := list(itertools.islice(source, processes.count())):
                found = processes.gathered(self._answers(turn[rank]) if rank < len(turn) else None)
                for batch, (answers, cut) in zip(turn, filter(None, found), strict=False):
                    self.rows, self.texts_cut = self.rows + len(batch), self.texts_cut + cut
                    progress.update(len(batch))
                    yield pa.record_batch([*batch.columns, *answers], schema=self._schema)
        if not self.rows:
            yield pa.RecordBatch.from_pylist([], self._schema)

    def _answers(self, batch: Any) -> tuple[list[Any], int]:
        """The new columns, and how many texts were cut."""
        model, before = self._model, self._model.texts_cut
        found = model.columns(columns.texts(batch, self._text))
        arrays = [pa.array(found[field], _TYPES[kind]) for field, kind in model.fields.items()]
        return arrays, model.texts_cut - before
