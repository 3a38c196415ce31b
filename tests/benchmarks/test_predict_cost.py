import json

import pytest

pytest.importorskip("transformers")

from benchmarks import predict_cost


def test_it_reports_each_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr(predict_cost, "SHAPES", [(2, 8)])
    predict_cost.main(["--seconds", "0", "--output", str(tmp_path)])
    (case,) = json.loads((tmp_path / "predict_cost.json").read_text())["cases"]
    assert set(case["milliseconds"]) == {"predict", *case["predict_over"]}
