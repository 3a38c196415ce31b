import itertools
import json

import numpy as np
import pytest

from bayes_kernels._runtime.files import atomic_path, write_json
from benchmarks import _order_statistics as stats


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "new" / "result.json"
    write_json(path, {"a": 1})
    with pytest.raises(RuntimeError), atomic_path(path) as temporary:
        temporary.write_text("{")
        raise RuntimeError
    assert json.loads(path.read_text()) == {"a": 1}
    assert list(path.parent.iterdir()) == [path]


def test_spread_follows_sampling_theory_and_balance_cancels_slot_effects():
    effects = np.random.default_rng(0).random((2, 5, 5))  # (queries, slots, items)
    table = effects[:, range(5), list(itertools.permutations(range(5)))].mean(-1)
    result = stats.spread(table + np.linspace(0, 1e-4, 120), shots=5, seeds=150)
    assert result["random"]["rms"][0] == pytest.approx(table.var(1).mean() ** 0.5, rel=0.1)
    expected = result["exponent_expected_of_distinct_orders"]
    assert result["random"]["exponent"][0] == pytest.approx(expected, abs=0.05)
    assert result["balanced_over_random"][5][0] < 0.01


def test_sentiment_metrics_of_a_table_that_ignores_order():
    table = np.repeat([[0.1], [0.9], [0.9], [0.9]], 24, axis=1)
    result = stats.sentiment(table, np.array([0, 1, 0, 1]), shots=4, seeds=1)
    expected = {"accuracy": 0.75, "nll": -np.log(0.9**3 * 0.1) / 4, "ece": 0.15}
    for name, value in expected.items():
        assert [v[0] for v in result[name]["value"]] == pytest.approx([value] * 3, abs=1e-4)
    assert result["share_whose_answer_depends_on_order"] == [0, 0, 0]


def test_tasks_from_a_sorted_file_are_balanced_and_hold_their_queries_out(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    from benchmarks.order_averaging import load_reviews, make_tasks

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    path = tmp_path / "reviews.csv"
    path.write_text("text,label\n" + "".join(f"{'ab'[i // 9]}{i},{i // 9}\n" for i in range(18)))
    tasks = make_tasks(load_reviews(str(path)), count=6, shots=4)
    queries = [task["query"].split()[1] for task in tasks]
    assert [query[0] for query in queries] == list("ababab")
    for task in tasks:
        shown = {item.split()[1]: item.split()[-1] for item in task["items"]}
        assert not set(shown) & set(queries)
        assert [shown[text] for text in sorted(shown)] == ["negative"] * 2 + ["positive"] * 2
