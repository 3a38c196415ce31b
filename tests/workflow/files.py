"""Small files for the tests of the readers."""

import csv
import io

import pytest

for _library in ("duckdb", "pyarrow", "pandas"):
    pytest.importorskip(_library)

from bayesian_transformer._data.columns import label_columns, text_column, texts  # noqa: E402
from bayesian_transformer._data.labels import read_task, targets  # noqa: E402

TEXTS = ['"bad" w1, café; w2', "NA", "007", "good\nw3", "null", "good<br />w4"]
STRINGS = [*TEXTS[:5], "good w4"]
LABELS = [0, 0, 0, 1, 1, 1]
COLUMNS = {"text": TEXTS, "label": LABELS}


def delimited(header=("text", "label"), labels=LABELS, texts=TEXTS, **dialect):
    file = io.StringIO()
    rows = [header, *zip(texts, labels, strict=True)]
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


CSV = delimited()


def parquet(labels=LABELS, names=None):
    datasets = pytest.importorskip("datasets")
    rows, file = datasets.Dataset.from_dict({"text": TEXTS, "label": labels}), io.BytesIO()
    if names:
        kind = datasets.ClassLabel(names=names)
        rows = rows.cast_column("label", [kind] if isinstance(labels[0], list) else kind)
    rows.to_parquet(file)
    return file.getvalue()


def write(folder, files):
    """The last of the files."""
    path = folder
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def cells(table, column):
    return [cell for batch in table.batches() for cell in batch.column(column).to_pylist()]


def assert_clean(table, classes=("0", "1")):
    text = text_column(table, None)
    [label] = label_columns(table, [], text)
    task = read_task(table, label, cells(table, label), None)
    assert [x for batch in table.batches() for x in texts(batch, text)] == STRINGS
    assert task.labels == list(classes)
    assert targets(table, label, task, cells(table, label))[:, 0].tolist() == LABELS
