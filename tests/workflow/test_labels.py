"""Finding the columns, and reading labels."""

import json

import numpy as np
import pytest

from bayesian_transformer._data.columns import label_columns, text_column
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.labels import read_task, targets
from bayesian_transformer._data.tables import open_table
from bayesian_transformer._data.tasks import Task
from tests.workflow.files import cells, parquet, write

NAN = float("nan")


@pytest.fixture
def columns(tmp_path):
    def columns(content, text=None, labels=()):
        table = open_table(write(tmp_path, {"rows.csv": content}))
        text = text_column(table, text, labels)
        return [text, *label_columns(table, labels, text)]

    return columns


@pytest.mark.parametrize(
    ("content", "found"),
    [
        ("id,date,text,category\n1,2024-01-02,a b,x\n", ["text", "category"]),
        ("TicketID,Opened,Description,Team\n1,02/01/2024,a b,x\n", ["Description", "Team"]),
        (",Review,Sentiment,a\n0,a b,1,1\n", ["Review", "Sentiment"]),
        ("Kritik,date,label\na b,2024-01-02,1\n", ["Kritik", "label"]),
        ("text,body,label,topic\na,b,c,d\n", ["text", "label"]),
    ],
)
def test_columns_are_found(columns, content, found):
    assert columns(content) == found


def test_named_columns(columns):
    content = "Kritik,Note,Team\na b,1,x\n"
    assert columns(content, None, ["note", "Team"]) == ["Kritik", "Note", "Team"]
    with pytest.raises(DataError, match="none is 'stars'"):
        columns(content, "kritik", ["stars"])
    with pytest.raises(DataError, match="both the text and a label"):
        columns(content, "Kritik", ["Kritik"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("w1,0\nw2,1\n", "add a header row"),
        ("date,label\n2024-01-01,0\n", "none is clearly the text"),
        ("review,comment,label\na,b,0\n", r"\['review', 'comment'\] could be the text"),
        ("text,class,topic\nw1,0,1\n", r"\['class', 'topic'\] could be the label.*--label-column"),
        ("text,team,priority\nw1,a,b\n", r"\['team', 'priority'\] could be the label"),
        ("text,label,label\nw1,0,1\n", r"\['label', 'label \(2\)'\] could be the label"),
    ],
)
def test_columns_are_not_guessed(columns, content, message):
    with pytest.raises(DataError, match=message):
        columns(content)


@pytest.fixture
def read(tmp_path):
    def read(labels, kind=None, task=None):
        content = "".join(json.dumps({"y": label}) + "\n" for label in labels)
        table = open_table(write(tmp_path, {"rows.jsonl": content}))
        task = task or read_task(table, "y", cells(table, "y"), kind)
        return task, targets(table, "y", task, cells(table, "y"))

    return read


@pytest.mark.parametrize(
    ("labels", "names", "indices"),
    [
        ([10, 9, None], ["9", "10"], [1, 0, NAN]),
        ([1.0, 0.0, NAN], ["0", "1"], [1, 0, NAN]),
        (["-1", "1", "+1", "1.0", "1,0", "\uff11", "NA"], ["-1", "1"], [0, 1, 1, 1, 1, 1, NAN]),
        ([False, "FALSE", True], ["False", "True"], [0, 0, 1]),
        (["neg", " NEG", "neg", "Pos ", "#N/A"], ["neg", "Pos"], [0, 0, 0, 1, NAN]),
        (["NA", "EU", ""], ["EU", "NA"], [1, 0, NAN]),
        (["3.10", "3.1", "3.2"], ["3.1", "3.10", "3.2"], [1, 0, 2]),
        (["007", "7"], ["007", "7"], [0, 1]),
        (["mW", "MW"], ["mW", "MW"], [0, 1]),
        ([*range(77)] * 2, [str(x) for x in range(77)], [*range(77)] * 2),
        (["a;b", "[draft]"], ["[draft]", "a;b"], [1, 0]),
    ],
)
def test_classes(read, labels, names, indices):
    task, found = read(labels)
    assert task == Task("y", "class", names)
    np.testing.assert_array_equal(found, np.array(indices)[:, None])


def test_joined_spellings_are_listed(read, caplog):
    read(["neg", "NEG", "neg", "pos"])
    assert "['neg', 'NEG'] are one" in caplog.text


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        ([["b", "a"], ["b"], [], None], None),
        (['["b", "a"]', "b", "[]", ""], None),
        (["['b', 'a']", "['b']", "[]", ""], None),
        (["['b' 'a']", "['b']", "[]", ""], None),
        *[([f"b{mark}a", "b", "[]", ""], "labels") for mark in (";", " | ", ", ")],
        (["b;a", "b", "", "#N/A"], "labels"),
        (["b;a", "b", None, "#N/A"], "labels"),
    ],
)
def test_several_labels(read, labels, kind):
    task, found = read(labels, kind)
    assert task == Task("y", "labels", ["a", "b"])
    np.testing.assert_array_equal(found, [[1, 1], [0, 1], [0, 0], [NAN, NAN]])


def test_empty_cells_among_separated_labels_are_counted(read, caplog):
    task, _ = read(["a;b", "", ""], "labels")
    assert "'y' is empty in 2 rows" in caplog.text
    assert np.isnan(read(["", ""], task=task)[1]).all()


def test_classes_that_join_other_classes_get_a_hint(read, caplog):
    read(["food, drink", "b"])
    assert "--task labels" not in caplog.text
    read(["a", "b", "a; b"])
    assert "--task labels" in caplog.text


def test_a_comma_belongs_to_a_label_where_another_mark_separates_them(read):
    task, _ = read(["food, drink;a", "food, drink"], "labels")
    assert task.labels == ["a", "food, drink"]
    assert read(["food, drink"], task=task)[1].tolist() == [[0, 1]]


def test_lists_of_a_class_label(tmp_path):
    table = open_table(write(tmp_path, {"a.parquet": parquet([[0, 1], [1]] * 3, ["z", "a"])}))
    assert read_task(table, "label", cells(table, "label"), None).labels == ["z", "a"]


@pytest.mark.parametrize(
    ("labels", "kind", "values"),
    [
        (["1.5", "2,25", "-1", "NA", ""], None, [1.5, 2.25, -1, NAN, NAN]),
        (list(range(0, 90, 3)), None, range(0, 90, 3)),
        (["1,200.5", "1.200,5", "1\xa0200", "1,200,000"], "number", [1200.5, 1200.5, 1200, 1.2e6]),
        ([1, 2, 1], "number", [1, 2, 1]),
    ],
)
def test_numbers(read, labels, kind, values):
    task, found = read(labels, kind)
    assert task == Task("y", "number", [])
    np.testing.assert_array_equal(found[:, 0], values)


@pytest.mark.parametrize(
    ("labels", "kind", "message"),
    [
        ([f"T-{row}" for row in range(30)], None, "looks like an id"),
        (list(range(100, 130)), None, "looks like an id"),
        (["a", "A"], None, "only the class"),
        (["", None], None, "has no labels"),
        (["a", ["a", "b"]], "class", "line 2 has the labels.*--task labels"),
        (["a", {"b": 1}], None, "line 2 has the label {'b': 1}"),
        ([0.5, 1, 2, 3, "about 4"], None, "line 5 has 'about 4'.*--task class"),
        (["1", "1,234"], "number", "line 2 has '1,234'"),
        ([*range(0, 90, 3), "12 kg"], None, "line 31 has '12 kg'"),
    ],
)
def test_refused_labels(read, labels, kind, message):
    with pytest.raises(DataError, match=message):
        read(labels, kind)


@pytest.mark.parametrize("kind", ["class", "labels"])
def test_a_label_that_the_task_lacks(read, kind):
    task, labels = Task("y", kind, ["a", "b"]), ["B", "-1", "c"]
    with pytest.raises(DataError, match="line 3 has the label 'c'"):
        read(labels, task=task)
    found = read(labels[:2], task=task)[1]
    assert found[0, -1] == 1 and np.isnan(found[1:]).all()
