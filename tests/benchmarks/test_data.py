"""From the benchmarks' options to a corpus. tests/workflow has the forms of files."""

import argparse
import json

import pytest
import torch

from benchmarks._imdb import data
from tests.transformer.hf.toy import WORDS, make_tokenizer
from tests.workflow.files import CSV, LABELS, STRINGS, TEXTS, delimited, parquet, write

datasets = pytest.importorskip("datasets")


def both(suffix, content):
    return {f"train.{suffix}": content, f"test.{suffix}": content}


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


def test_splits_in_two_formats(load):
    corpus = load({"imdbTrain.csv": CSV, "imdb_test.parquet": parquet(), "val.csv": ""})
    assert_clean(corpus)
    assert corpus.name == "reviews [é]"


def test_acl_imdb_folder(load):
    files = {"README": "", "imdb.vocab": "", "train/unsup/0_0.txt": "w1", "train/urls_pos.txt": ""}
    for split in ("train", "test"):
        for row, (text, label) in enumerate(zip(TEXTS, LABELS, strict=True)):
            files[f"{split}/{['neg', 'pos'][label]}/{row + 8}_1.txt"] = text
    assert_clean(load(files), ["neg", "pos"])


def test_a_class_that_test_lacks_keeps_the_numbering(load):
    corpus = load(
        {
            "train.csv": delimited(labels="ccaabb"),
            "test.csv": delimited(labels="cb", texts=TEXTS[:2]),
        }
    )
    assert corpus.classes == ["a", "b", "c"]
    assert corpus.train.labels.tolist() == [2, 2, 0, 0, 1, 1]
    assert corpus.test.labels.tolist() == [2, 1]


@pytest.mark.parametrize("test", ["numbers", "names", "reversed"])
def test_class_label_names_keep_their_order(load, test):
    files = {
        "numbers": {"test.csv": CSV},
        "names": {"test.csv": delimited(labels=["World"] * 3 + ["Sports"] * 3)},
        "reversed": {"test.parquet": parquet(LABELS[::-1], ["Sports", "World"])},
    }[test]
    corpus = load({"train.parquet": parquet(names=["World", "Sports"]), **files})
    assert_clean(corpus, ["World", "Sports"])


def test_named_columns_and_encoding(load):
    content = delimited(("Kritik", "Note"))
    files = {"train.csv": content.encode("cp1252"), "test.csv": content.encode("cp1252")}
    options = ["--text-column", "kritik", "--label-column", "Note", "--encoding", "cp1252"]
    assert_clean(load(files, *options))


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
    ({"train.csv": "text,label\n"}, "train.csv has no rows"),
    ({"train.csv": "text,label\n,0\n,1\n"}, "train.csv has only empty texts"),
    ({"train.csv": CSV + "w1,NA\n"}, r"train.csv, line 9 has no label \('NA'\)"),
    ({"train.csv": CSV + "Total,3\n"}, "line 9 is the only training row with the label '3'"),
    ({"train.csv": delimited(labels="aaaaaa")}, r"train.csv has only the class \['a'\]"),
    (
        {"train.csv": delimited(labels="aaabbb")},
        "test.csv, line 2 has the label '0'.*no train",
    ),
    ({"train.csv": delimited(labels=[""] * 6)}, "train.csv has no labels"),
    ({"train.parquet": parquet([0, 0, -1, -1, 1, 1], ["a", "b"])}, "parquet, row 3 has no label"),
    ({"train.jsonl": '{"text": "w1", "label": [0, 1]}'}, "line 1 has the labels"),
    ({"all.csv": CSV}, r"no train split: it holds \['all.csv', 'test.csv'\]"),
]


@pytest.mark.parametrize(("files", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused_files(load, files, message):
    with pytest.raises(data.DataError, match=message):
        load({"test.csv": CSV, **files})


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--data", "stanfordnlp/imdb", "--data: .*hub is unreachable.*no route"),
        ("--data", "{}/absent", "--data: .*does not exist"),
        ("--data", "{}/train.csv", "is one file. Pass --data"),
        ("--label-column", "stars", "none is 'stars'"),
        ("--label-column", "text", "none is clearly the text"),
        ("--encoding", "ansi-ish", "--encoding 'ansi-ish' is unknown"),
        ("--test-split", "validation", "no validation split.*--test-split"),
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
    relabelled = load({"test.csv": delimited(labels=LABELS[::-1])})
    assert len({x.fingerprint for x in (first, edited, relabelled)}) == 3
    (folder / "test.csv").unlink()
    assert load({"test.parquet": parquet()}).fingerprint == first.fingerprint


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
    with pytest.raises(data.DataError, match="--shift: "):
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
