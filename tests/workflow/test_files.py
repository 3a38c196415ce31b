"""Each form of a file gives the clean file's result, or a message that names the cause."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import tracemalloc

import pytest

from bayesian_transformer._data.columns import texts
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import open_table
from tests.workflow.files import COLUMNS, CSV, assert_clean, cells, delimited, write

pd = pytest.importorskip("pandas")

FRAME = pd.DataFrame(COLUMNS)
JSONL = FRAME.to_json(orient="records", lines=True)
RECORDS = FRAME.to_dict("records")
MANY = "".join(f"w{row}; a; b,{row % 2}\n" for row in range(30_000))  # past DuckDB's sample


@pytest.fixture
def read(tmp_path):
    def read(suffix, content, **options):
        return open_table(write(tmp_path, {f"a=1/rows [é].{suffix}": content}), **options)

    return read


FORMS = {
    "parquet": ("parquet", FRAME.to_parquet()),
    "parquet with an index": ("parquet", FRAME.set_axis(list("abcdef")).to_parquet()),
    "categorical": ("parquet", FRAME.astype({"text": "category"}).to_parquet()),
    "csv": ("CSV", CSV),
    "gzip": ("csv.gz", gzip.compress(CSV.encode())),
    "bzip2": ("csv.bz2", bz2.compress(CSV.encode())),
    "xz": ("jsonl.xz", lzma.compress(JSONL.encode())),
    "tsv": ("tsv", delimited(delimiter="\t")),
    "pipes": ("txt", delimited(delimiter="|")),
    "bom and crlf": ("csv", "\ufeff" + CSV.replace("\n", "\r\n")),
    "mixed line ends": ("csv", CSV.replace("\n", "\r\n", 2)),
    "decomposed accent": ("csv", CSV.replace("é", "e\u0301")),
    "semicolons": ("csv", "sep=;\n" + delimited(delimiter=";", quoting=csv.QUOTE_ALL)),
    "title": ("csv", "Reviews\n\n" + CSV),
    "empty first line": ("csv", "\n" + delimited(("Kritik", "label"), delimiter=";")),
    "empty rows": ("csv", CSV.replace("NA,", "\n  \n,\nNA,") + ",\n,\n\n"),
    "empty columns": ("csv", delimited(lineterminator=",,\n")),
    "padding": ("csv", delimited((" Text ", "LABEL "), [f" {y} " for y in COLUMNS["label"]])),
    "wrapped header": ("csv", delimited(("Review\ntext", "label"))),
    "joined files": ("csv", CSV.replace("null,", "\ufefftext,label\nnull,")),
    "index": ("csv", FRAME.to_csv()),
    "jsonl": ("jsonl", "\ufeff" + JSONL + "\n"),
    "lines in json": ("json.gz", gzip.compress(JSONL.encode())),
    "lists": ("json", json.dumps(COLUMNS)),
    "under a key": ("json", json.dumps({"message": "ok", "tickets": RECORDS}, indent=1)),
    "named rows": ("json", FRAME.set_axis(list("abcdef")).to_json(orient="index")),
    **{x: ("json", FRAME.to_json(orient=x)) for x in ("records", "columns", "split", "table")},
    "index orient": ("json", FRAME.to_json(orient="index")),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(read, form):
    assert_clean(read(*FORMS[form]))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "UTF8"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_encodings(read, suffix, encoding):
    content = CSV if suffix == "csv" else JSONL.replace("\\u00e9", "é")
    assert_clean(read(suffix, content.encode(encoding), encoding=encoding))


@pytest.mark.parametrize(("encoding", "message"), [("ascii", "is not ascii"), ("x", "is unknown")])
def test_a_wrong_encoding(read, encoding, message):
    with pytest.raises(DataError, match=message):
        read("csv", CSV, encoding=encoding)


REFUSED = [
    ("csv", CSV.encode("cp1252"), "is not utf-8.*--encoding.*cp1252"),
    ("tsv", CSV.encode("utf-16"), "is not utf-8.*--encoding.*utf-16"),
    ("csv", b"PK\x03\x04\xff", "workbook needs its own suffix"),
    ("zip", b"PK\x03\x04", "is an archive"),
    ("csv", "\n", "is empty"),
    ("csv", "Reviews,\nCategory,Films\n,\n" + CSV, "line 1 looks like a title, and line 4"),
    ("csv", "Made on,Monday\n" + CSV, "line 1 looks like a title, and line 2"),
    ("csv", "Kritiken,\nKritik,Note\ngut,1\n", "line 1 names only its first column.*title"),
    ("csv", CSV + "w1, w2,1\n", "line 9 has 3 cells.*double quotes"),
    ("csv", "text,label\n" + MANY + "a,b,1\n", "line 30002 has 3 cells"),
    ("csv", "text\nw1, w2\nw3, w4\n", "line 2 has 2 cells"),
    ("csv", CSV + '"w1,1\nw2,0\n', "line 9 has a stray or unclosed quote"),
    ("tsv", 'text\tlabel\n"w1\t0\nw2"\t1\nw3\n', "line 2 has a stray or unclosed quote"),
    ("txt", '"text" "label"\n"1" "w1" 0\n', "R's write.table"),
    ("tsv", '"text"\t"label"\n"1"\t"w1"\t0\n', "R's row names"),
    ("jsonl", JSONL + "{oops}", "line 7 is not valid JSON"),
    ("jsonl", JSONL + "\n[1]", r"line 8 is \[1\]; expected an object"),
    ("json", json.dumps(RECORDS)[:-1], "is not valid JSON"),
    ("json", json.dumps({"train": RECORDS, "test": RECORDS}), "rows under each of"),
    ("json", '{"text": ["a"], "label": [0, 1]}', "unequal lengths"),
    ("csv.gz", gzip.compress(CSV.encode())[:-9], "cannot read .*csv.gz"),
    ("parquet", "version git-lfs", "as Parquet.*git lfs pull"),
]


@pytest.mark.parametrize(("suffix", "content", "message"), REFUSED, ids=[x[2] for x in REFUSED])
def test_refusals(read, suffix, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(suffix, content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("delimiter", "strings"),
    [
        ("\t", ['"bad w1', 'w2"', "w3"]),
        ("\t", ['"bad" w1', "w2", '"']),
        (",", ["'tis good", "the dogs'", "'a'"]),
        (",", ["#1", " # b", '5" nail']),
        (",", ["a; b; c", "d; e; f", "g|h|i"]),
    ],
)
def test_marks_in_a_text_are_text(read, delimiter, strings):
    content = "".join(f"{x}{delimiter}label\n" for x in ["text", *strings])
    assert cells(read("csv", content), "text") == strings


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ";"), ("tsv", "\t")])
def test_commas_in_a_header_are_text(read, suffix, delimiter):
    header = ["text", "Size, in cm, rounded"]
    assert read(suffix, delimited(header, delimiter=delimiter)).schema.names == header


def test_a_short_row_is_named_and_kept(read, caplog):
    table = read("tsv", "text\tlabel\na\t1\nb\nc\t0\n")
    assert (cells(table, "text"), cells(table, "label")) == (["a", "b", "c"], ["1", "", "0"])
    assert "line 3 is short of cells" in caplog.text


def test_lines_of_a_tsv_are_not_joined_in_silence(read, caplog):
    assert cells(read("tsv", 'text\tlabel\n"a\nb"\t1\n'), "text") == ["a\nb"]
    assert "line 2: lines within quotes are read as one row" in caplog.text


def test_skipped_lines_are_named(read, caplog):
    table = read("csv", "Reviews\n" + CSV.replace("null,", ",\ntext,label\nnull,"))
    for message in ("above the header, line 2", "line 8 is empty", "line 9 repeats the header"):
        assert message in caplog.text
    assert table.place(4).endswith(".csv, line 10")


def test_cells_come_back_as_typed(read):
    row = {"id": "007", "day": "2024-01-02", "at": "2024-01-02T03:04:05Z", "text": "1e3"}
    for suffix, content in [("jsonl", json.dumps(row)), ("csv", pd.DataFrame([row]).to_csv())]:
        assert next(read(suffix, content).batches()).to_pylist()[0].items() >= row.items()


def test_odd_json_texts_are_kept(read):
    content = "\n".join(json.dumps({"text": x}) for x in ["", None, 12, "w1 \ud83d"])
    assert texts(next(read("jsonl", content).batches()), "text") == ["", "", "12", "w1 ?"]


def test_a_key_in_the_last_row_counts(read):
    table = read("jsonl", '{"text": "a", "n": 1}\n' * 5000 + '{"text": "b", "n": 0.5, "x": [1]}')
    assert (cells(table, "n")[-2:], cells(table, "x")[-2:]) == ([1, 0.5], [None, [1]])


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_batches_are_even_ordered_and_small(read, suffix):
    frame = pd.DataFrame({"text": [f"{row} {'w' * 500}" for row in range(20_000)]})
    lines = frame.to_csv() if suffix == "csv" else frame.to_json(orient="records", lines=True)
    table = read(suffix, lines)
    tracemalloc.start()
    try:
        sizes = [len(batch) for batch in table.batches(3000)]
        assert tracemalloc.get_traced_memory()[1] < len(lines) / 2
    finally:
        tracemalloc.stop()
    assert (sizes, table.rows) == ([3000] * 6 + [2000], 20_000)
    assert cells(table, "text") == list(frame["text"])


@pytest.fixture
def workbook(tmp_path):
    pytest.importorskip("python_calamine")
    openpyxl = pytest.importorskip("openpyxl")

    def workbook(*sheets):
        book = openpyxl.Workbook()
        for rows in sheets:
            sheet = book.create_sheet()
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "rows.xlsx")
        return open_table(str(tmp_path / "rows.xlsx"))

    return workbook


def test_a_workbook(workbook, caplog):
    rows = [[None, *row] for row in [list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]]
    table = workbook([["notes"]], [[], *rows])
    assert_clean(table)
    assert table.place(0).endswith("rows.xlsx, row 3")
    assert "the sheet 'Sheet2' is read, and not ['Sheet1']" in caplog.text


def test_a_workbook_shows_its_cells(workbook):
    given = ["007", 7, 0.1 + 0.2, datetime.date(2024, 1, 2), None, 1234567890123450]
    [row] = next(workbook([list("abcdef"), given]).batches()).to_pylist()
    assert list(row.values()) == ["007", "7", "0.3", "2024-01-02", "", "1234567890123450"]


def test_refused_workbooks(workbook, read):
    with pytest.raises(DataError, match="row 1 looks like a title, and row 3"):
        workbook([["Reviews"], [], ["text", "label"], ["w1", 0]])
    with pytest.raises(DataError, match="as a workbook"):
        read("xlsx", b"PK\x03\x04")
