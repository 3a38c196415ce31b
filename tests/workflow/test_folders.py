"""Folders and hub names."""

import pytest

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import open_table, splits
from tests.workflow.files import (
    COLUMNS,
    CSV,
    LABELS,
    TEXTS,
    assert_clean,
    cells,
    delimited,
    parquet,
    write,
)

HALVES = [
    delimited(labels=LABELS[:2], texts=TEXTS[:2]),
    delimited(("label", "text"), TEXTS[2:], LABELS[2:]),
]
LAYOUTS = {
    "words": {"imdbTrain.csv": CSV, "contest.csv": "", "val.csv": ""},
    "shards": {"train-2.csv": HALVES[0], "train-10.csv": HALVES[1]},
    "folders": {"train/a.csv": HALVES[0], "train/b.csv": HALVES[1], "test/a.csv": CSV},
    "hub clone": {f"plain/{x}-00000-of-00001.csv": CSV for x in ("train", "test", "unsupervised")},
    "clutter": {"train.csv": CSV, "train.xlsx": "", "._train.csv": "", "out/train.json": ""},
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "reviews [é]"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(folder, layout):
    write(folder, LAYOUTS[layout])
    table = open_table(str(folder), split="train")
    assert_clean(table)
    assert table.name == "reviews [é]"


def test_shards_with_no_split(folder):
    write(folder, {"a.csv": HALVES[0], "b.csv": HALVES[1], "README.md": ""})
    table = open_table(str(folder))
    assert_clean(table)
    assert (splits(str(folder)), table.paths) == ([], [folder / "a.csv", folder / "b.csv"])
    assert table.place(2) == f"{folder / 'b.csv'}, line 2"


def test_a_split_is_named_unless_it_is_alone(folder):
    assert splits(write(folder, {"train.csv": CSV})) == []
    assert_clean(open_table(str(folder)))
    write(folder, {"dev.csv": CSV})
    with pytest.raises(DataError, match=r"has the splits \['train', 'validation'\]"):
        open_table(str(folder))


@pytest.mark.parametrize(
    ("prefix", "classes"), [("train/", ["neg", "pos"]), ("", [".NET", "training"])]
)
def test_class_folders(folder, prefix, classes):
    names = ["9.txt", "10.txt", ".txt"] * 2
    files = {f"{prefix}{classes[y]}/{x}": t for x, y, t in zip(names, LABELS, TEXTS, strict=True)}
    write(folder, files | {f"{prefix}unsup/0.txt": "w1", f"{prefix}urls.txt": "", ".git/a": ""})
    assert_clean(open_table(str(folder)), classes)


REFUSED = [
    ({"train.csv": CSV, "train (1).csv": CSV}, "several candidates for the train split"),
    ({"train_v1.csv": CSV, "train_v2.csv": CSV}, "several candidates for the train split"),
    ({"rows_v1.csv": CSV, "rows_v2.csv": CSV}, "several candidates"),
    ({"train-0-of-3.csv": CSV, "train-2-of-3.csv": CSV}, "2 of the 3 shards"),
    ({"train/a.csv": CSV, "train/a.jsonl": ""}, "train mixes the formats"),
    ({"a.csv": CSV, "b.csv": delimited(("text", "y"))}, "b.csv has the columns"),
    ({"a.csv": CSV, "old/b.csv": CSV}, "holds both the table a.csv and the folder old"),
    ({"train/pos/a.pdf": "w1"}, "a.pdf is not a .txt file"),
    ({}, "does not exist"),
]


@pytest.mark.parametrize(("files", "message"), REFUSED)
def test_refusals(folder, files, message):
    write(folder, files)
    with pytest.raises(DataError, match=message):
        open_table(str(folder))


def test_an_empty_folder_is_neither_a_class_nor_data(tmp_path):
    write(tmp_path, {"tickets.csv": CSV, "out/.keep": ""})
    assert_clean(open_table(str(tmp_path)))
    with pytest.raises(DataError, match="is an empty folder"):
        open_table(str(tmp_path / "out"))


def test_shards_number_their_classes_alike(folder):
    write(folder, {"1.parquet": parquet(names=["a", "b"]), "2.parquet": parquet(names=["b", "a"])})
    with pytest.raises(DataError, match="numbers its classes otherwise"):
        open_table(str(folder))


def test_shards_of_other_types(folder):
    write(folder, {"1.jsonl": '{"a": 1, "b": "x"}', "2.jsonl": '{"a": 0.5, "b": 2}'})
    table = open_table(str(folder))
    assert (cells(table, "a"), cells(table, "b")) == ([1, 0.5], ["x", "2"])


def test_a_saved_data_set(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict(COLUMNS)
    datasets.DatasetDict(train=rows, extra=rows).save_to_disk(tmp_path)
    assert splits(str(tmp_path)) == ["extra", "train"]
    assert_clean(open_table(str(tmp_path), split="extra"))
    assert_clean(open_table(str(tmp_path / "train")))


def test_the_hub(monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict(COLUMNS)
    found = {"train": rows.cast_column("label", datasets.ClassLabel(names=["z", "a"]))}

    def load(name, split):
        if name != "a/b":
            raise ConnectionError("no\nroute")
        return found if split is None else found[split]

    monkeypatch.setattr(datasets, "load_dataset", load)
    table = open_table("a/b")
    assert_clean(table, ["z", "a"])
    assert (table.name, table.paths, table.class_names) == ("a/b", [], {"label": ["z", "a"]})
    with pytest.raises(DataError, match=r"hub is unreachable.*no route"):
        splits("c/d")
