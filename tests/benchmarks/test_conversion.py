"""The conversion benchmark, end to end on tiny models."""

import json

import pytest

from tests.transformer.hf import families, toy

pytest.importorskip("duckdb")

from benchmarks import conversion


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:No temperature is best")
def test_both_tasks_and_reused_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    families.stock("bert", vocab_size=40, initializer_range=0.1).save_pretrained("text")
    tokenizer = toy.make_tokenizer()
    tokenizer.cls_token, tokenizer.sep_token = "[CLS]", "[SEP]"
    tokenizer.save_pretrained("text")
    families.stock("dinov2", image_size=56, patch_size=14, num_labels=7).save_pretrained("image")
    (tmp_path / "data").mkdir()
    for seed, split in enumerate(("train", "test")):
        rows = "".join(f"{x},{y}\n" for x, y in zip(*toy.make_rows(400, seed, 2), strict=True))
        (tmp_path / f"data/{split}.csv").write_text("text,label\n" + rows)
    (tmp_path / "odd.csv").write_text("text\n" + "x1 x2 x3 x4\nx5 x6 x7\n" * 20)
    flags = "--data data --shift odd.csv test --text-model text --image-model image --output out"
    flags += " --train 320 --held-out 30 --test 40 --seeds 0 --seconds 0.01 --reuse-runs"
    conversion.main(flags.split())
    report = json.loads((tmp_path / "out/conversion.json").read_text())
    for name in ("unconverted", "converted"):
        assert report["reviews"][name]["distance, odd.csv"]["mean"] > 0.95
    assert report["digits"]["converted"]["range_over_passes"]["mean"] > 0
    assert report["digits"]["time_over_source"]["source"] == 1

    monkeypatch.delattr(conversion.runs, "run")
    conversion.main(flags.split())
    again = json.loads((tmp_path / "out/conversion.json").read_text())
    assert again["reviews"]["converted"] == report["reviews"]["converted"]
