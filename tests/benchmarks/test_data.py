"""Reading the benchmarks' data: each form gives the clean result, or a message with the cure."""

import argparse
import csv
import gzip
import io
import json

import numpy as np
import pytest
import torch

from tests.transformer.hf.toy import WORDS, make_tokenizer

datasets = pytest.importorskip("datasets")

import pandas as pd  # noqa: E402

from benchmarks._imdb import data  # noqa: E402
from benchmarks._imdb.predictions import write_predictions  # noqa: E402

TEXTS = ['"bad" w1, café; w2', "NA", "007", "good\nw3", "null", "good<br />w4"]
STRINGS = [*TEXTS[:5], "good w4"]
LABELS = [0, 0, 0, 1, 1, 1]
COLUMNS = {"text": TEXTS, "label": LABELS}
FRAME = pd.DataFrame(COLUMNS)


def table(header=("text", "label"), labels=LABELS, texts=TEXTS, **dialect):
    file = io.StringIO()
    rows = [header, *zip(texts, labels, strict=True)]
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


def parquet(labels=LABELS, names=None):
    rows, file = datasets.Dataset.from_dict({"text": TEXTS, "label": labels}), io.BytesIO()
    if names:
        rows = rows.cast_column("label", datasets.ClassLabel(names=names))
    rows.to_parquet(file)
    return file.getvalue()


def both(suffix, content):
    return {f"train.{suffix}": content, f"test.{suffix}": content}


CSV = table()
JSONL = FRAME.to_json(orient="records", lines=True)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    make_tokenizer().save_pretrained(folder / "tokenizer")
    return folder


@pytest.fixture(autouse=True)
def offline(shared, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", shared / "cache")
    monkeypatch.setattr(datasets, "load_dataset", unreachable)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "reviews [é]"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture
def load(shared, folder):
    def load(files, *options):
        write(folder, files)
        parser = argparse.ArgumentParser()
        data.add_data_arguments(parser)
        usual = ["--data", str(folder), "--tokenizer", str(shared / "tokenizer")]
        return data.load_corpus(parser.parse_args([*usual, *options]))

    return load


def assert_clean(corpus, classes=("0", "1")):
    assert corpus.classes == list(classes)
    for texts in (corpus.train, corpus.test):
        assert (texts.strings, texts.labels.tolist()) == (STRINGS, LABELS)
        assert [WORDS[i] for i in texts.ids[5]] == ["[CLS]", "good", "w4", "[SEP]"]


FORMS = {
    "parquet": ("parquet", FRAME.to_parquet()),
    "parquet with an index": ("parquet", FRAME.set_axis(list("abcdef")).to_parquet()),
    "categorical": ("parquet", FRAME.astype({"text": "category"}).to_parquet()),
    "csv": ("CSV", CSV),
    "gzip": ("csv.gz", gzip.compress(CSV.encode())),
    "tsv": ("tsv", table(delimiter="\t")),
    "bom and crlf": ("csv", "\ufeff" + CSV.replace("\n", "\r\n")),
    "utf-16": ("txt", table(delimiter="\t").encode("utf-16")),
    "decomposed accent": ("csv", CSV.replace("é", "e\u0301")),
    "semicolons": ("csv", "sep=;\n" + table(delimiter=";", quoting=csv.QUOTE_ALL)),
    "titles": ("csv", "Reviews,\nCategory,Films\n,\n" + CSV),
    "empty rows": ("csv", CSV.replace("NA,", "\n  \n,\nNA,") + ",\n,\n\n"),
    "padding": ("csv", table((" Text ", "LABEL "), [f" {y} " for y in LABELS])),
    "joined files": ("csv", CSV.replace("null,", "\ufefftext,label\nnull,")),
    "index": ("csv", FRAME.to_csv()),
    "known names": ("csv", FRAME.set_axis(["Review", "Sentiment"], axis=1).assign(a=1).to_csv()),
    "the other column": ("csv", FRAME.rename(columns={"text": "Kritik"}).to_csv()),
    "jsonl": ("jsonl", JSONL),
    "lines in json": ("json.gz", gzip.compress(JSONL.encode())),
    "lists": ("json", json.dumps(COLUMNS)),
    **{x: ("json", FRAME.to_json(orient=x)) for x in ("records", "columns", "split", "table")},
}


@pytest.mark.parametrize("form", FORMS)
def test_file_forms(load, form):
    assert_clean(load(both(*FORMS[form])))


HALVES = [FRAME[:2].to_csv(), FRAME[2:].to_csv()]
LAYOUTS = {
    "words": {"imdbTrain.csv": CSV, "imdb_test.jsonl": JSONL, "contest.csv": "", "val.csv": ""},
    "shards": {"train-2.csv": HALVES[0], "train-10.csv": HALVES[1], "test.csv": CSV},
    "folders": {"train/a.csv": HALVES[0], "train/b.csv": HALVES[1], "test/a.csv": CSV},
    "hub clone": {f"plain/{x}-00000-of-00001.csv": CSV for x in ("train", "test", "unsupervised")},
    "clutter": both("csv", CSV) | {"train.xlsx": "", "._train.csv": "", "out/train.json": ""},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(load, layout):
    corpus = load(LAYOUTS[layout])
    assert_clean(corpus)
    assert corpus.name == "reviews [é]"


def test_acl_imdb_folder(load):
    files = {"README": "", "imdb.vocab": "", "train/unsup/0_0.txt": "w1", "train/urls_pos.txt": ""}
    for split in ("train", "test"):
        for row, (text, label) in enumerate(zip(TEXTS, LABELS, strict=True)):
            files[f"{split}/{['neg', 'pos'][label]}/{row + 8}_1.txt"] = text
    assert_clean(load(files), ["neg", "pos"])


def test_saved_dataset(load, folder):
    rows = datasets.Dataset.from_dict(COLUMNS)
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(folder.with_name("saved"))
    assert_clean(load({}, "--data", str(folder.with_name("saved"))))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([1, 1, 1, 2, 2, 2], ["1", "2"]),
        ([9, 9, 9, 10, 10, 10], ["9", "10"]),
        (["-1", "-1", "-1", "+1", "1", "+1"], ["-1", "1"]),
        (["0.0", "0", "0,0", "1.0", "1e0", "\uff11"], ["0", "1"]),
        ([False, "FALSE", False, True, True, "true"], ["False", "True"]),
        (["neg", " NEG", "neg", "Pos ", "Pos", "pos"], ["neg", "Pos"]),
        (["EU"] * 3 + ["NA"] * 3, ["EU", "NA"]),
    ],
)
def test_label_forms(load, labels, classes):
    assert_clean(load(both("csv", table(labels=labels))), classes)


def test_a_class_that_test_lacks_keeps_the_numbering(load):
    corpus = load(
        {"train.csv": table(labels="ccaabb"), "test.csv": table(labels="cb", texts=TEXTS[:2])}
    )
    assert corpus.classes == ["a", "b", "c"]
    assert corpus.train.labels.tolist() == [2, 2, 0, 0, 1, 1]
    assert corpus.test.labels.tolist() == [2, 1]


@pytest.mark.parametrize("test", ["numbers", "names", "reversed"])
def test_class_label_names_keep_their_order(load, test):
    files = {
        "numbers": {"test.csv": CSV},
        "names": {"test.csv": table(labels=["World"] * 3 + ["Sports"] * 3)},
        "reversed": {"test.parquet": parquet(LABELS[::-1], ["Sports", "World"])},
    }[test]
    corpus = load({"train.parquet": parquet(names=["World", "Sports"]), **files})
    assert_clean(corpus, ["World", "Sports"])


def test_named_columns_and_encoding(load):
    content = table(("Kritik", "Note"))
    files = {"train.csv": content.encode("cp1252"), "test.csv": content}
    options = ["--text-column", "kritik", "--label-column", "Note", "--encoding", "cp1252"]
    assert_clean(load(files, *options))


@pytest.mark.parametrize("texts", [['"bad w1', 'w2"', "w3", "w4"], ['"bad" w1', "w2", '"', "w4"]])
def test_quotes_in_an_unquoted_tsv_are_text(load, texts):
    content = "text\tlabel\n" + "".join(f"{x}\t{row % 2}\n" for row, x in enumerate(texts))
    assert load(both("tsv", content)).train.strings == texts


def test_odd_json_texts_are_kept(load, caplog):
    texts = ["", None, 12, "w1 \ud83d"]
    content = "\n".join(json.dumps({"text": x, "label": i > 1}) for i, x in enumerate(texts))
    assert load(both("jsonl", content)).test.strings == ["", "", "12", "w1 ?"]
    assert "line 1 has an empty text (2 in all)" in caplog.text


def test_unlabelled_rows_are_left_out_only_on_request(load, caplog):
    files = {"train.csv": CSV, "test.csv": CSV + "w1,-1\nw2,\n"}
    with pytest.raises(data.DataError, match=r"test.csv, line 9 .* 2 of 8 .*--drop-unlabelled"):
        load(files)
    assert_clean(load(files, "--drop-unlabelled"))
    assert "2 of 8 rows have none, and are left out" in caplog.text


REFUSED = [
    ({"train.csv": CSV.encode("cp1252")}, "train.csv is not utf-8.*--encoding"),
    ({"train.csv": "text,label".encode("utf-16-le")}, "train.csv is not utf-8.*utf-16-le"),
    ({"train.xlsx": b"PK\x03\x04"}, "train.xlsx is a workbook.*CSV"),
    ({"train.csv": b"PK\x03\x04\xff"}, "train.csv is a workbook"),
    ({"train.csv": "\n"}, "train.csv is empty"),
    ({"train.csv": "text,label\n"}, "train.csv has no rows"),
    ({"train.csv": "text,label\n,0\n,1\n"}, "train.csv has only empty texts"),
    ({"train.csv": table(("a", "b"))}, r"train.csv has the columns \['a', 'b'\].*--text-column"),
    ({"train.csv": "w1,0\nw2,1\n"}, "add a header row"),
    ({"train.csv": "date,label\n2024-01-01,0\n"}, "'date' holds no words"),
    ({"train.csv": "text,class,topic\nw1,0,1\n"}, "clearly the label.*--label-column"),
    ({"train.csv": "text,label,label\nw1,0,1\n"}, "several columns named 'label'"),
    ({"train.csv": CSV + "w1, w2,1\n"}, "train.csv, line 9 has 3 cell.*double quotes"),
    ({"train.csv": CSV + '"w1,1\nw2,0\n'}, "train.csv, line 9 has a stray or unclosed quote"),
    ({"train.csv": CSV + "w1,NA\n"}, r"train.csv, line 9 has no label \('NA'\)"),
    ({"train.csv": CSV + "Total,3\n"}, "line 9 is the only training row with the label '3'"),
    ({"train.csv": table(labels="aaaaaa")}, r"train.csv has only the class \['a'\]"),
    ({"train.csv": table(labels="aaabbb")}, "test.csv, line 2 has the label '0', which no train"),
    ({"train.csv": table(labels=[""] * 6)}, "train.csv has no labels"),
    ({"train.parquet": parquet([0, 0, -1, -1, 1, 1], ["a", "b"])}, "parquet, row 3 has no label"),
    ({"train.jsonl": JSONL + "{oops}"}, "train.jsonl is not valid JSON.*line 7"),
    ({"train.jsonl": JSONL + "\n[1]"}, r"train.jsonl, line 8 is \[1\]; expected an object"),
    ({"train.jsonl": '{"text": "w1", "label": [0, 1]}'}, r"line 1 has the label \[0, 1\]"),
    ({"train.csv.gz": gzip.compress(CSV.encode())[:-9]}, "cannot read .*train.csv.gz"),
    ({"train.parquet": "version git-lfs"}, "train.parquet as Parquet.*git lfs pull"),
    ({"train.csv": CSV, "train (1).csv": CSV}, "several candidates for the train split"),
    ({"train/a.csv": CSV, "train/a.jsonl": JSONL}, "train mixes the formats"),
    ({"train/pos/a.pdf": "w1"}, "a.pdf is not a .txt file"),
    ({"all.csv": CSV}, r"no train split: it holds \['all.csv', 'test.csv'\]"),
]


@pytest.mark.parametrize(("files", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused_files(load, files, message):
    with pytest.raises(data.DataError, match=message):
        load({"test.csv": CSV, **files})


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--data", "stanfordnlp/imdb", "hub is unreachable.*no route.*Pass --data"),
        ("--data", "{}/absent", "does not exist. Pass --data"),
        ("--data", "{}/train.csv", "is one file. Pass --data"),
        ("--label-column", "stars", "none is 'stars'"),
        ("--label-column", "text", "holds no words"),
        ("--encoding", "ansi-ish", "--encoding 'ansi-ish' is unknown"),
        ("--test-split", "validation", "no validation split"),
        ("--tokenizer", "{}", "cannot load the tokenizer"),
    ],
)
def test_refused_options(load, folder, option, value, message):
    with pytest.raises(data.DataError, match=message):
        load(both("csv", CSV), option, value.format(folder))


def test_hub_set_with_an_unlabelled_test_split(load, monkeypatch):
    def hub(name, split):
        columns = {"sentence": TEXTS, "label": [-1] * 6 if split == "test" else LABELS}
        rows = datasets.Dataset.from_dict(columns)
        return rows.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))

    monkeypatch.setattr(datasets, "load_dataset", hub)
    with pytest.raises(data.DataError, match=r"a/b \(test split\) has no labels.*--test-split"):
        load({}, "--data", "a/b")
    corpus = load({}, "--data", "a/b", "--test-split", "validation")
    assert_clean(corpus, ["neg", "pos"])
    assert corpus.name == "a/b"


def test_the_fingerprint_follows_content_and_edits_in_place(load, folder):
    first = load(both("csv", CSV))
    edited = load({"test.csv": CSV.replace("w4", "w5")})
    assert WORDS[edited.test.ids[5][2]] == "w5"
    relabelled = load({"test.csv": table(labels=LABELS[::-1])})
    assert len({x.fingerprint for x in (first, edited, relabelled)}) == 3
    (folder / "test.csv").unlink()
    assert load({"test.jsonl": JSONL}).fingerprint == first.fingerprint


def test_ids_are_cached_for_each_tokenizer(folder, monkeypatch):
    write(folder, {"test.csv": "text\nw7 new\n"})
    plain, extended = make_tokenizer(), make_tokenizer()
    extended.add_tokens(["new"])
    for _ in range(2):
        ids = [data.load_outside(str(folder), "test", x)[0][2] for x in (plain, extended)]
        assert ids == [WORDS.index("[UNK]"), len(WORDS)]
        monkeypatch.setattr(type(plain), "__call__", None)


@pytest.mark.parametrize(
    ("files", "source"),
    [
        ({"dev.csv": "id,Content\n1,w1\n2,w2\n"}, "."),
        ({"validation/1.txt": "w1", "validation/2.txt": "w2"}, "."),
        ({"news.jsonl": '{"text": "w1", "label": [0]}\n{"text": "w2"}'}, "news.jsonl"),
    ],
)
def test_outside_text_needs_no_labels(folder, files, source):
    write(folder, files)
    ids = data.load_outside(str(folder / source), "validation", make_tokenizer())
    assert [WORDS[x[1]] for x in ids] == ["w1", "w2"]


def test_outside_errors_name_their_option():
    with pytest.raises(data.DataError, match="Pass --shift"):
        data.load_outside("a/b", "test", make_tokenizer())


def numbered(*counts):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    rows = range(len(labels))
    return data.Texts([torch.tensor([row]) for row in rows], labels, list(map(str, rows)))


def rows_of(texts):
    rows = [int(x) for x in texts.ids]
    assert texts.strings == list(map(str, rows))
    return rows


def test_split_holds_out_the_first_rows_of_each_class():
    assert rows_of(numbered(60, 30, 10).split(0.1)[1]) == [0, 1, 2, 3, 4, 5, 60, 61, 62, 90]


@pytest.mark.parametrize(("counts", "size"), [((2, 2), 2), ((19, 20, 1), 4), ((1, 1, 2), 1)])
def test_a_tiny_split_keeps_every_class_for_training(counts, size):
    rest, held = numbered(*counts).split(0.1)
    assert (len(held), len(rest.labels.unique())) == (size, len(counts))
    assert sorted(rows_of(rest) + rows_of(held)) == list(range(sum(counts)))


def test_too_few_rows_to_split():
    with pytest.raises(data.DataError, match="2 rows of as many classes are too few"):
        numbered(1, 1).split(0.1)


def test_subsets_are_stratified_and_in_file_order():
    texts = numbered(600, 300, 100)
    subset = texts.subset(50, 0)
    assert subset.labels.bincount().tolist() == [30, 15, 5]
    assert rows_of(subset) == sorted(rows_of(texts.subset(50, 0))) != rows_of(texts.subset(50, 1))
    assert numbered(999, 1).subset(10, 0).labels.bincount().tolist() == [9, 1]
    assert rows_of(texts.subset(2000, 0)) == list(range(1000))


def test_truncation_keeps_both_ends():
    texts = data.Texts([torch.arange(20), torch.arange(3)], torch.arange(2), ["a", "b"])
    ids = [x.tolist() for x in texts.truncated(8).ids]
    assert ids == [[0, 1, 14, 15, 16, 17, 18, 19], [0, 1, 2]]


def test_predictions_keep_text_as_text(tmp_path):
    formulas, plain = ["=1+1", "@a", "-a", "+1+1", " =a"], ["-1", "+1", 'é, "a"\nb']
    path = tmp_path / "out/predictions.csv"
    write_predictions(path, {"=name": formulas + plain, "p": -np.arange(1, 9) / 4})
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    with path.open(encoding="utf-8-sig", newline="") as file:
        names, values = zip(*csv.reader(file), strict=True)
    assert list(names) == [f"'{x}" for x in ["=name", *formulas]] + plain
    assert values[:3] == ("p", "-0.25", "-0.5")


def test_a_failed_write_keeps_the_old_predictions(tmp_path):
    path = tmp_path / "predictions.csv"
    write_predictions(path, {"a": torch.tensor([1])})
    with pytest.raises(ValueError, match="one length"):
        write_predictions(path, {"a": [1], "b": [1, 2]})
    with pytest.raises(UnicodeError):
        write_predictions(path, {"a": ["\ud83d"]})
    assert [x.read_text(encoding="utf-8-sig") for x in tmp_path.iterdir()] == ["a\n1\n"]
