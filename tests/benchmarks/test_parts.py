"""The comparison's arithmetic, against values worked out another way."""

import json

import pytest
import torch

from tests.transformer.hf.toy import hf

stats = pytest.importorskip("scipy.stats")

from bayesian_transformer._data.errors import DataError  # noqa: E402
from benchmarks._imdb import metrics, report, summary  # noqa: E402
from benchmarks._imdb.recipe import make_recipes  # noqa: E402
from benchmarks._imdb.shift import equal_length_controls, sample  # noqa: E402
from benchmarks._imdb.standard import StandardClassifier  # noqa: E402


def test_interval_and_paired_test():
    ours, theirs = [0.91, 0.90, 0.93, 0.92], [0.90, 0.90, 0.91, 0.89]
    found, expected = summary.paired(ours, theirs), stats.ttest_rel(ours, theirs)
    assert found["p"] == pytest.approx(expected.pvalue)
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected.confidence_interval()))
    assert summary.paired([0.9], [0.8]) == pytest.approx(
        {"mean": 0.1, "low": None, "high": None, "p": None}
    )
    assert list(summary.summarise([{"a": 1, "b": None}, {"a": 2, "b": 3}])) == ["a"]


def test_abstention_shares_out_ties():
    errors = torch.tensor([0, 0, 1, 0, 1]).bool()
    assert metrics.accuracy_at_coverage(torch.arange(5.0), errors) == 0.75
    assert metrics.accuracy_at_coverage(torch.zeros(5), errors) == pytest.approx(0.6)


def test_figures_without_errors_are_undefined():
    logits = torch.randn(10, 2, 3)
    found = metrics.figures(metrics.predict(logits, logits.softmax(2).mean(1).argmax(1)))
    assert (found["accuracy"], found["error_auroc"], found["error_correlation"]) == (1, None, None)


def test_the_baseline_is_the_bayesian_model_without_its_bias():
    config = hf.BayesianTransformerConfig(vocab_size=20, d_model=8, n_heads=2)
    bayesian = hf.BayesianTransformerForSequenceClassification(config).eval()
    standard, (layer,) = StandardClassifier(config, sinusoids=False).eval(), bayesian.layers
    torch.nn.init.zeros_(layer.self_attn.averaging.position_bias)
    standard.embeddings, standard.classifier = bayesian.embeddings, bayesian.classifier
    standard.in_proj, standard.out_proj = layer.self_attn.in_proj, layer.self_attn.out_proj
    standard.norm, standard.linear1 = layer.norm1, layer.linear1
    ids, real = torch.randint(20, (2, 70)), torch.arange(70) < torch.tensor([[70], [9]])
    for standard.fused in (True, False):
        torch.testing.assert_close(standard(ids, real).logits, bayesian(ids, real).logits)


def test_shift_controls_have_the_outside_lengths():
    outside = [torch.zeros(n) for n in range(2, 31)]
    controls = equal_length_controls([torch.arange(5), torch.arange(30)], outside, 0)
    assert [len(x) for x in controls] == [len(x) for x in outside]
    assert all(x.diff().min() > 0 for x in controls)


def test_a_sweep_is_a_recipe(tmp_path):
    path = tmp_path / "sweep.json"
    path.write_text(json.dumps({"format_version": 1, "best": {"standard": {"lr": 0.5}}}))
    recipes = make_recipes({"epochs": 7}, path)
    assert recipes["standard"].lr == 0.5 != recipes["bayesian"].lr
    assert {x.epochs for x in recipes.values()} == {7}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot read"),
        ("[]", "expected a JSON object"),
        ('{"epoch": 1}', "no 'epoch'"),
        ('{"epochs": 0}', "epochs is 0"),
        ('{"lr": "fast"}', "lr is 'fast'"),
        ('{"dropout": 1}', "under 1"),
        ('{"n_heads": 3}', "multiple of 3"),
        ('{"standard": {"test_rows": 5}}', "top level"),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (tmp_path / "recipe.json").write_text(text)
    with pytest.raises(DataError, match=message):
        make_recipes({}, tmp_path / "recipe.json")


def test_users_text_is_not_markup():
    assert report._plain("<b>a|b</b>\n[x](y)") == r"\<b\>a\|b\<\/b\> \[x\]\(y\)"


def test_one_outside_text_is_too_few():
    with pytest.raises(DataError, match="has one text"):
        sample("news", [torch.arange(9)], [torch.arange(5)])
