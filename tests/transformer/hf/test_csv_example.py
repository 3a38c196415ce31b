"""The path from a CSV file to flagged predictions."""

import importlib

import pytest

from examples import csv_to_predictions as example

ROWS = [('café, "fine"; ok', "good"), ("two\nlines", "bad")] * 10
CLEAN = "text,label\n" + '"café, ""fine""; ok",good\n"two\nlines",bad\n' * 10

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("pad_token", ["[PAD]", None])
def test_from_a_file_to_flagged_predictions(tmp_path, capsys, pad_token):
    toy = importlib.import_module("tests.transformer.hf.toy")
    rows = zip(*toy.make_rows(1200), strict=True)
    (tmp_path / "a.csv").write_text(
        "Body;Kind\n" + "".join(f"{x};{toy.CUES[y]}\n" for x, y in rows)
    )
    tokenizer = toy.make_tokenizer()
    tokenizer.pad_token = pad_token
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    options = ["--text-column", "body", "--label-column", "kind", "--max-error-rate", "0.15"]
    options += ["--epochs", "1", "--tokenizer", str(tmp_path / "tokenizer")]
    texts = ["w1 odd w2", "w3 bad w4 w5", *(" ".join(toy.FILLERS[i : i + 5]) for i in range(15))]
    example.main([str(tmp_path / "a.csv"), *texts, "--save", str(tmp_path / "model"), *options])
    odd, bad, *unsure = (line.split() for line in capsys.readouterr().out.splitlines()[-17:])
    assert (odd[:2], bad[:2]) == (["ok", "odd"], ["ok", "bad"])
    # The allowed error rate leaves room to answer some of the texts that have no cue.
    assert sum(line[0] == "REVIEW" for line in unsure) > len(unsure) / 2


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace('",', '"\t').replace("text,", "text\t").encode("utf-16"),
        ("Export of Monday\n\n" + CLEAN + ",\n\n").encode(),
        CLEAN.replace("text,label", " Text , LABEL").replace("good", "\uff27ood ", 3).encode(),
    ],
    ids=["clean", "windows", "utf-16 tabs", "title and blank rows", "spaces and case"],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    assert example.read_rows(tmp_path / "a.csv") == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.replace("text", "body").encode(), "--text-column"),
        ((CLEAN + "well, no,bad\n").encode(), "line 32: it has more cells"),
        ((CLEAN + "no label\n").encode(), "line 32: its text or label is empty"),
        ((CLEAN + '"cut off').encode(), "line 32: unexpected end"),
        ((CLEAN + "fine,godo\n").encode(), "'godo': 1"),
    ],
    ids=["encoding", "columns", "unquoted", "no label", "cut off", "misspelt"],
)
def test_other_files_are_refused_with_the_cause(tmp_path, data, message):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        example.main([str(tmp_path / "a.csv"), "text", "--save", str(tmp_path / "model")])
