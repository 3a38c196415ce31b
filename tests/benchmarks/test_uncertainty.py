"""The benchmarks of the layer's scores."""

import json

import pytest
import torch

from benchmarks import uncertainty_cost, uncertainty_tasks
from benchmarks._uncertainty import models, tasks

pytest.importorskip("sklearn")


@pytest.mark.slow
def test_every_method_is_scored_on_every_finding(tmp_path, capsys):
    uncertainty_tasks.main(["--seeds", "1", "--steps", "1", "--json", str(tmp_path / "out.json")])
    found = json.loads((tmp_path / "out.json").read_text())["tasks"]
    assert [len(runs[0]) for runs in found.values()] == [4, 5, 4]
    assert found["sine"][0]["offset"].keys() == uncertainty_tasks.LABELS.keys()
    assert "| tagging | unseen words | 0." in capsys.readouterr().out


def test_a_forecasters_score_rises_with_its_error_after_plain_training():
    task = tasks.sine()
    model, (rows, shifted) = models.trained(task, "bayesian", 100), task.findings["offset"]
    with torch.no_grad():
        score = model.scores(rows[0])["score"]
    assert uncertainty_tasks.error_auroc(score, shifted) > 0.95


def test_the_cost_is_a_share(monkeypatch):
    def interleaved(works, *_):
        for work in works.values():
            work()
        return {"step": [11], "state": [1], "plain": [4], "scored": [6], "score": [1]}

    monkeypatch.setattr(uncertainty_cost, "interleaved", interleaved)
    assert uncertainty_cost.measure(2, 8, 8, 0) == [0.1, 0.2, 0.5]
