"""The IMDB and cost benchmarks, end to end on generated data."""

import json

import pytest
import torch

from tests.transformer.hf.toy import FOREIGN, make_rows, make_tokenizer

datasets = pytest.importorskip("datasets")
pytest.importorskip("matplotlib")

from benchmarks import predict_cost, train_imdb  # noqa: E402
from benchmarks._imdb.data import Texts  # noqa: E402
from benchmarks._imdb.shift import equal_length_controls  # noqa: E402


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    return ["--tokenizer", str(tmp_path / "tokenizer"), "--output", str(tmp_path / "out")]


def write(path, texts, labels):
    """Sorted by label, as IMDB is."""
    path.parent.mkdir(exist_ok=True)
    rows = sorted(zip(labels, texts, strict=True))
    datasets.Dataset.from_list([{"text": x, "label": y} for y, x in rows]).to_parquet(path)
    return str(path.parent)


@pytest.mark.filterwarnings("ignore:These .* rows cannot guarantee")
def test_train_imdb(tmp_path, arguments):
    data = write(tmp_path / "data/train.parquet", *make_rows(900, classes=2))
    write(tmp_path / "data/test.parquet", *make_rows(200, seed=1, classes=2))
    news = write(tmp_path / "news/test.parquet", [f"{x} w1 {x}" for x in FOREIGN], [0] * 10)
    arguments += ["--data", data, "--shift", news, "test"]
    train_imdb.main([*arguments, "--save", str(tmp_path / "model")])
    report = json.loads((tmp_path / "out/train_imdb.json").read_text())
    assert report["format_version"] == 1
    assert (report["training"]["rows"], report["test"]["rows"]) == (792, 200)
    assert report["test"]["predict"]["accuracy"] > 0.78
    assert report["shift"]["news/test"]["auroc_against_windows"]["unfamiliarity"] == 1
    for name in ("reliability", "risk_coverage"):
        assert (tmp_path / f"out/train_imdb_{name}.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "out/train_imdb.json").write_text(json.dumps(report | {"shift": {}}))
    train_imdb.main([*arguments, "--only-shift", str(tmp_path / "model")])
    assert json.loads((tmp_path / "out/train_imdb.json").read_text()) == report


def test_without_the_hub_it_says_to_pass_a_folder(arguments, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(SystemExit, match=r"hub is unreachable.*no route.*Pass --data"):
        train_imdb.main(arguments)


@pytest.mark.parametrize(
    ("labels", "message"), [([0, 1], "cannot read a test split"), (["a", "b"], "the label 'a'")]
)
def test_unusable_data_is_refused(tmp_path, arguments, labels, message):
    data = write(tmp_path / "data/train.parquet", ["w1", "w2"], labels)
    with pytest.raises(SystemExit, match=message):
        train_imdb.main([*arguments, "--data", data])


def test_truncation_keeps_both_ends():
    texts = Texts([torch.arange(20), torch.arange(3)], torch.arange(2)).truncated(8)
    assert [x.tolist() for x in texts.ids] == [[0, 1, 14, 15, 16, 17, 18, 19], [0, 1, 2]]


@pytest.mark.parametrize("openings", [True, False])
def test_shift_controls_have_the_outside_lengths(openings):
    outside = [torch.zeros(n) for n in range(2, 31)]
    controls = equal_length_controls([torch.arange(5), torch.arange(30)], outside, openings, 0)
    assert [len(x) for x in controls] == [len(x) for x in outside]
    assert all(x.diff().min() > 0 for x in controls)
    assert all(x[1] == 1 for x in controls[1:]) == openings


def test_predict_cost(tmp_path, monkeypatch):
    monkeypatch.setattr(predict_cost, "SHAPES", [(2, 8)])
    predict_cost.main(["--seconds", "0", "--output", str(tmp_path)])
    (case,) = json.loads((tmp_path / "predict_cost.json").read_text())["cases"]
    assert set(case["milliseconds"]) == {"predict", *case["predict_over"]}
