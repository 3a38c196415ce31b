"""Writing tables."""

import csv
import datetime
import decimal
import json

import pytest

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import open_table
from bayesian_transformer._data.writing import check_suffix, write_table
from tests.workflow.files import TEXTS, cells, write

pa = pytest.importorskip("pyarrow")

SUFFIXES = ["csv", "tsv", "jsonl", "parquet"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_texts_read_back(tmp_path, suffix):
    strings, path = [*TEXTS, "", " a\tb;c|d ", "a\rb", "'"], tmp_path / f"new/rows.{suffix}"
    batch = pa.record_batch({"": list("abcdefghij"), "text; all": strings, "id": ["007"] * 10})
    write_table(path, [batch.slice(0, 0), batch, batch])
    assert next(open_table(str(path)).batches()).to_pylist() == batch.to_pylist() * 2


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_rows(tmp_path, suffix):
    write_table(tmp_path / f"rows.{suffix}", [pa.record_batch({"text": ["a"]}).slice(0, 0)])
    assert open_table(str(tmp_path / f"rows.{suffix}")).rows == 0


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_type(tmp_path, suffix):
    columns = {
        "list": [["é", "b"], None],
        "struct": [{"day": datetime.date(2024, 1, 2)}, None],
        "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
        "time": pa.array([1, None], pa.timestamp("ns", "UTC")),
        "span": [datetime.timedelta(1), None],
        "decimal": [decimal.Decimal("-1.50"), None],
        "bytes": [b"\xff", None],
        "float": pa.array([0.1, float("nan")], pa.float32()),
        "json": pa.array(['{"a": 1}', None], pa.json_()),
        "null": [None, None],
        "bool": [True, False],
    }
    write_table(tmp_path / f"rows.{suffix}", [pa.record_batch(columns)])
    table = open_table(str(tmp_path / f"rows.{suffix}"))
    assert (table.rows, table.schema.names) == (2, list(columns))
    if suffix == "csv":
        assert (cells(table, "list")[0], cells(table, "float")) == ('["é", "b"]', ["0.1", ""])


def test_json_lines_come_back_as_they_were(tmp_path):
    rows = [{"a": 1, "b": {"c": [1]}, "d": 2**70, "e": "=1"}, {"a": "x", "b": {}, "d": 0, "e": ""}]
    table = open_table(write(tmp_path, {"in.jsonl": "\n".join(map(json.dumps, rows))}))
    write_table(tmp_path / "out.jsonl", table.batches())
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == rows


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    formulas, plain = ["=1+1", "@a", "-a", "+1+1", " =a"], ["-1", "+1", 'é, "a"\nb', "a;=1"]
    path = tmp_path / "rows.csv"
    write_table(path, [pa.record_batch({"=name": formulas + plain, "p": [-0.25] * 9})])
    assert path.read_bytes().startswith(b"\xef\xbb\xbf") and b'"a;=1"' in path.read_bytes()
    with path.open(encoding="utf-8-sig", newline="") as file:
        names, values = zip(*csv.reader(file), strict=True)
    assert list(names) == [f"'{x}" for x in ["=name", *formulas]] + plain
    assert set(values) == {"p", "-0.25"}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_write_keeps_the_old_file(tmp_path, suffix):
    def batches():
        yield pa.record_batch({"a": [1]})
        raise OSError(28, "No space left on device")

    write(tmp_path, {f"rows.{suffix}": "old"})
    with pytest.raises(DataError, match=r"cannot write .*No space left"):
        write_table(tmp_path / f"rows.{suffix}", batches())
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"must end in one of \.csv"):
        check_suffix(tmp_path / "rows.xlsx")
