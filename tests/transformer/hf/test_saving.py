"""`save_pretrained`, `from_pretrained` and `pipeline`."""

import math

import pytest
import torch

from tests import processes
from tests.transformer.hf.toy import make_model, make_rows, make_tokenizer, random_ids, transformers

load = transformers.AutoModelForSequenceClassification.from_pretrained

PREDICT = """
import sys, torch, transformers, bayesian_transformer.hf
model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
torch.save(model.predict(torch.load(sys.argv[2], weights_only=True)), sys.argv[2])
"""


def assert_newly_made(layer):
    averaging = layer.self_attn.averaging
    assert averaging.scaled_bias().amax(1).tolist() == [6, 6]
    assert averaging.generator.scores()[0, 0, :3].tolist() == [0, -2.5, -5]
    assert averaging.generator.temperature == 1 and layer.format_version == 2
    assert layer.norm1.weight.eq(1).all()


def test_construction_keeps_the_layers_own_start():
    model = transformers.AutoModelForSequenceClassification.from_config(make_model().config)
    assert_newly_made(model.layers[0])
    assert model.get_input_embeddings().weight.std().item() == pytest.approx(0.03, rel=0.15)


@pytest.mark.slow
def test_a_new_process_predicts_the_same(trained, tmp_path):
    ids = random_ids(8, 21)
    trained.save_pretrained(tmp_path / "model")
    torch.save(ids, tmp_path / "exchange.pt")
    processes.run("-c", PREDICT, tmp_path / "model", tmp_path / "exchange.pt")
    result = torch.load(tmp_path / "exchange.pt", weights_only=True)
    assert {"needs_review", "unfamiliarity"} <= set(result)
    torch.testing.assert_close(result, trained.predict(ids))
    assert {x.name for x in (tmp_path / "model").iterdir()} == {"config.json", "model.safetensors"}


def test_every_tensor_and_the_annealed_temperature_come_back(trained, tmp_path):
    trained.save_pretrained(tmp_path)
    model = load(tmp_path)
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    for loaded in (model, load(tmp_path, dtype=torch.bfloat16)):
        assert loaded.review_threshold == trained.review_threshold is not None
        averaging = loaded.layers[0].self_attn.averaging
        rounding = 2 * torch.finfo(loaded.dtype).eps
        assert averaging.generator.temperature == pytest.approx(math.exp(-0.06), rel=rounding)
        assert torch.equal(averaging.eval_key, trained.layers[0].self_attn.averaging.eval_key)


def test_a_threshold_that_flags_everything_comes_back(tmp_path):
    model, ids = make_model(), random_ids(3, 5)
    with pytest.warns(UserWarning, match="everything goes to review"):
        model.fit_review_threshold(ids, labels=[0, 1, 2], max_error_rate=0.01)
    model.save_pretrained(tmp_path)
    assert load(tmp_path).predict(ids)["needs_review"].all()


def test_what_a_checkpoint_lacks_starts_afresh(tmp_path):
    source = make_model()
    source.save_pretrained(tmp_path)
    model = load(tmp_path, n_layers=2, num_labels=5, ignore_mismatched_sizes=True)
    assert_newly_made(model.layers[1])
    assert 0.1 < model.classifier.weight.abs().max() <= 64**-0.5
    assert torch.equal(model.layers[0].linear1.weight, source.layers[0].linear1.weight)


def test_a_new_head_does_not_inherit_the_calibration(trained, tmp_path):
    trained.save_pretrained(tmp_path)
    model = load(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert model.calibrator.temperature == 1 and model.review_threshold is None


def test_a_layer_from_a_newer_release_is_refused(tmp_path):
    model = make_model()
    model.layers[0].format_version.fill_(3)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="format version 3"):
        load(tmp_path)


def test_added_tokens_work_and_save(tmp_path):
    model = make_model()
    model.fit_unfamiliarity([[5, 6]])
    model.resize_token_embeddings(50, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert load(tmp_path).predict([[49, 48]])["unfamiliarity"] == 1


def test_pipeline(trained, tmp_path):
    tokenizer, texts = make_tokenizer(), make_rows(5)[0]
    trained.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    classify = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    scores, labels = (
        trained.calibrator(trained.predict(**tokenizer(texts))["logits"]).softmax(1).max(1)
    )
    results = classify(texts, batch_size=2)
    assert [x["label"] for x in results] == [f"LABEL_{label}" for label in labels]
    assert [x["score"] for x in results] == pytest.approx(scores.tolist(), abs=1e-5)
