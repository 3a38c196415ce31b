"""The ragged and gated benchmarks time the same problem on each side."""

import importlib.util

import pytest

from bayes_kernels._tools.bench import matching


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(matching, "RAGGED", (3, 4, 9))
    monkeypatch.setattr(matching, "GATED", (2, 20, 24))


@pytest.mark.parametrize("case", list(matching.cases("cpu")), ids=lambda case: case.name)
def test_each_baseline_finds_our_matching(case):
    pytest.importorskip("lap" if "Gated" in case.name else "scipy")
    work = case.prepare()
    assert work.check() < 1e-12 and work.baselines
    ours = [x[x >= 0].tolist() for x in work.ours()]
    for name, baseline in work.baselines.items():
        found = baseline()[1] if "batch" in name else [x["lapjv " not in name] for x in baseline()]
        assert [x[x >= 0].tolist() for x in found] == ours, name


def test_a_missing_baseline_is_noted(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for case in matching.cases("cpu"):
        work = case.prepare()
        assert not work.baselines and list(work.notes.values()) == ["not installed, so not timed"]
