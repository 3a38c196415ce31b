"""Tables in 8 bits."""

import copy
import json

import pytest
import torch

from tests.transformer.hf import toy
from tests.transformer.hf.toy import hf, transformers

TEXTS, LABELS = toy.make_rows(600)
IDS = toy.make_tokenizer()(TEXTS)["input_ids"]
STRANGE = toy.make_tokenizer()([*TEXTS[:50], "x1 x2 good", ""])["input_ids"]


@pytest.fixture
def model(trained):
    """With every table, and with half of the pairs untouched."""
    model = copy.deepcopy(trained)
    model.fit_pairs(IDS)
    model.embeddings.pairs.weight.detach()[1::2].normal_(std=0.01)
    model.fit_ngrams(IDS, labels=LABELS)
    return model


def calibrated(model):
    model.calibrate(IDS[:300], labels=LABELS[:300])
    model.fit_review_threshold(IDS[300:], labels=LABELS[300:], max_error_rate=0.2)
    return model


def test_values_are_within_half_a_step(model):
    before = copy.deepcopy(model).state_dict()
    after = hf.decompress(hf.compress(model)).state_dict()
    for name in ("embeddings.words.weight", "ngrams.weight"):
        exact, largest = before[name].double(), before[name].abs().amax(0)
        step = (exact.abs() * largest).sqrt() / 127 + largest / 254**2
        assert ((after[name] - exact).abs() <= 1.001 * step).all()
        assert not torch.equal(after[name], before[name])
    small = before["token_counts.pairs"] < 20
    assert torch.equal(after["token_counts.pairs"][small], before["token_counts.pairs"][small])


def test_it_answers_as_before_without_the_untouched_rows(model):
    before, pairs = model.predict(IDS), model.config.n_pairs
    after = hf.compress(model, IDS).predict(IDS)
    assert model.config.compressed_words == len({x for row in IDS for x in row}) < len(toy.WORDS)
    assert model.config.n_pairs == (pairs + 1) // 2
    torch.testing.assert_close(after["probs"], before["probs"], atol=0.02, rtol=0)
    torch.testing.assert_close(after["unfamiliarity"], before["unfamiliarity"], atol=3e-3, rtol=0)
    assert not model.embeddings.words(torch.tensor([toy.WORDS.index("x1")])).any()


def test_a_threshold_ends_with_the_tables_that_it_was_fitted_for(model):
    assert hf.compress(calibrated(model)).review_threshold is None
    assert hf.decompress(calibrated(model)).review_threshold is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_saves_and_loads_in_8_bits(model, tmp_path, dtype):
    calibrated(hf.compress(model, IDS)).save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    loaded, model = auto.from_pretrained(tmp_path, dtype=dtype), model.to(dtype)
    assert loaded.review_threshold == model.review_threshold is not None
    state = loaded.state_dict()
    assert sum(x.dtype == torch.int8 for x in state.values()) == 3
    assert state["token_counts.pairs"].dtype == torch.uint8
    torch.testing.assert_close(loaded.predict(STRANGE), model.predict(STRANGE), atol=0, rtol=0)
    assert loaded(toy.random_ids(2, 5)).logits.isfinite().all()


def test_it_learns_again_from_the_same_values(model):
    before = hf.compress(model, IDS).predict(STRANGE)
    torch.testing.assert_close(hf.decompress(model).predict(STRANGE)["probs"], before["probs"])
    words = model.embeddings.words.weight.clone()
    model.train()(toy.random_ids(3, 5), labels=torch.arange(3)).loss.backward()
    model.make_optimizer().step()
    assert not torch.equal(model.embeddings.words.weight, words)


def test_a_model_with_words_alone_or_untrained_pairs():
    bare, fresh = toy.make_model().eval(), toy.make_model().eval()
    fresh.fit_pairs(IDS)
    for model in (bare, fresh):
        before = model.predict(STRANGE)["probs"]
        after = hf.compress(model).predict(STRANGE)
        torch.testing.assert_close(after["probs"], before, atol=0.02, rtol=0)
        assert model.embeddings.pairs is None and "unfamiliarity" not in after


@pytest.mark.parametrize(
    "action",
    [
        lambda model: model.fit_pairs(IDS),
        lambda model: model.fit_ngrams(IDS, labels=LABELS),
        lambda model: model.fit_unfamiliarity(IDS),
        lambda model: model.make_optimizer(),
        lambda model: model.resize_token_embeddings(50),
        hf.compress,
    ],
)
def test_what_needs_full_tables_is_refused(action):
    with pytest.raises(ValueError, match=r"hf\.decompress"):
        action(hf.compress(toy.make_model()))


def test_a_refused_model_is_left_whole(model):
    with pytest.raises(TypeError, match="model is a Linear"):
        hf.compress(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="no token"):
        hf.compress(model, [[]])
    model.ngrams.weight[3] = torch.nan
    with pytest.raises(ValueError, match="ngrams"):
        hf.compress(model)
    assert model.config.compressed_words is None and model.embeddings.words.weight.requires_grad


@pytest.mark.slow
def test_the_benchmark(model, tmp_path, monkeypatch, capsys):
    datasets = pytest.importorskip("datasets")
    pytest.importorskip("duckdb")
    from benchmarks import compression

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for seed, split in enumerate(("train", "test")):
        rows = zip(*toy.make_rows(300, seed), strict=True)
        lines = "".join(f"{text},LABEL_{label}\n" for text, label in rows)
        (tmp_path / f"data/{split}.csv").write_text("text,label\n" + lines)
    for part in (model, toy.make_tokenizer()):
        part.save_pretrained("model")
    compression.main(["--model", "model", "--data", "data", "--output", "out", "--seconds", "0"])
    report = json.loads((tmp_path / "out/compression.json").read_text())
    assert report["compressed"]["accuracy"] > 0.75 and report["agreement"] > 0.9
    for key in ("mb_on_disk", "mb_in_memory"):
        assert report["compressed"][key] < 0.3 * report["full"][key]
    with pytest.raises(SystemExit, match="2"):
        compression.main(["--model", "data", "--data", "data"])
    assert "has no config.json" in capsys.readouterr().err
