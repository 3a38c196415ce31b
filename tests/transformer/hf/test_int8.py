"""The int8 benchmark, end to end on the toy classifier."""

import json

import pytest

from tests.transformer.hf.toy import make_rows, make_tokenizer

datasets = pytest.importorskip("datasets")

from benchmarks import int8_inference  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz.*deprecated")

pytestmark = pytest.mark.slow


@pytest.fixture
def arguments(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(int8_inference, "LAYER_SHAPES", [(2, 16)])
    trained.save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    for classes in (2, 3):
        (tmp_path / str(classes)).mkdir()
        for seed, split in enumerate(("train", "test")):
            rows = zip(*make_rows(300, seed + 5, classes), strict=True)
            lines = "".join(f"{text},{label}\n" for text, label in rows)
            (tmp_path / f"{classes}/{split}.csv").write_text("text,label\n" + lines)
    monkeypatch.chdir(tmp_path)
    return ["--model", "model", "--data", "3", "--output", "out", "--seconds", "0"]


def test_int8_is_close_to_fp32(arguments, tmp_path):
    int8_inference.main([*arguments, "--rows", "240"])
    report = json.loads((tmp_path / "out/int8_inference.json").read_text())
    assert (report["format_version"], report["data"]["rows"]) == (1, 240)
    quality = report["quality"]
    assert min(quality["accuracy"].values()) > 0.75 and quality["agreement"] > 0.9
    assert 0 < quality["largest_probability_change"] < 0.1
    assert 0 < report["layer"][0]["relative_error"] < 0.03
    assert report["predict"]["milliseconds"].keys() == {"fp32", "int8"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "3"], "has no config.json"),
        (["--data", "2"], "--data has the classes"),
        (["--rows", "0"], "--rows is 0"),
    ],
)
def test_bad_flags_are_refused(arguments, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        int8_inference.main([*arguments, *flags])
    assert message in capsys.readouterr().err
