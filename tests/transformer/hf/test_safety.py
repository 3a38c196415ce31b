"""What the classifier and converted models must get right under default settings."""

import copy
import json
import threading

import pytest
import torch

from tests.transformer.hf.toy import hf, make_model, make_tokenizer, make_trainer, transformers
from tests.transformer.test_convert import biased

MODELS = {
    "classifier": lambda: make_model(num_labels=2).eval(),
    "converted": lambda: biased(),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def marked(count=200):
    ids = torch.randint(4, 30, (count, 8))
    ids[:, 0], ids[:, -1] = 2, 3
    return ids


def with_threshold(model):
    ids = marked()
    labels = model.predict(ids)["probs"].argmax(1)
    assert model.fit_review_threshold(ids, labels=labels, max_error_rate=0.1).coverage == 1
    return ids


def test_pad_tokens_are_padding_without_a_mask(model):
    text, padded = [5, 6, 7, 8], [5, 6, 7, 8] + [0] * 5
    model.fit_unfamiliarity([padded])
    torch.testing.assert_close(model.predict([padded]), model.predict([text]))
    if not hasattr(model, "passes"):  # A converted `forward` does as its source's does.
        assert model.token_counts.tokens[0] == 0
        torch.testing.assert_close(*(model(torch.tensor([x])).logits for x in (padded, text)))


def test_a_text_with_nothing_in_it_goes_to_review(model, tmp_path):
    model.fit_unfamiliarity(with_threshold(model))
    model.save_pretrained(tmp_path)
    out = type(model).from_pretrained(tmp_path).predict([[], [0, 0], [2, 3, 3], [2, 9, 3]])
    assert out["needs_review"].tolist() == [True, True, True, False]
    assert out["unfamiliarity"][:3].ge(1).all() and out["unfamiliarity"][3] < 1


@pytest.mark.parametrize("shape", [(1, 5), (0, 5), (2, 0)], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_the_classifier_takes_a_batch_of_one_of_none_and_of_empty_texts(shape, training):
    model, ids = make_model(adversarial_norm=1.0), marked()
    model.fit_pairs(ids)
    model.fit_ngrams(ids, labels=torch.arange(200) % 3)
    ids, labels = torch.full(shape, 5), torch.zeros(shape[0], dtype=torch.int64)
    for mask in (None, torch.zeros(shape)):
        out = model.train(training)(ids, mask, labels=labels)
        out.loss.backward()
        assert out.logits.shape == (shape[0], 3) and out.loss.isfinite()
        assert model.predict(ids, mask)["probs"].isfinite().all()


def test_every_route_gives_the_calibrated_probability(model):
    torch.nn.init.constant_(model.classifier.bias[:1].detach(), 4)
    model.calibrator.temperature.fill_(4)
    tokenizer = make_tokenizer()
    batch = tokenizer(["good w1 w2"], return_tensors="pt")
    expected = model.predict(**batch)["probs"][0, 0].item()
    (piped,) = transformers.pipeline("text-classification", model, tokenizer=tokenizer)(
        "good w1 w2"
    )
    loss, logits = model(**batch, labels=torch.tensor([0]), return_dict=False)[:2]
    assert 0.6 < expected < 0.85 and loss.isfinite()
    assert [piped["score"], logits.softmax(1)[0, 0].item()] == pytest.approx(
        [expected] * 2, abs=0.01
    )


def train_a_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    model(marked(4)).logits.sum().backward()
    optimizer.step()


def refit_the_temperature(model):
    logits = 4 * torch.randn(300, 2)
    model.calibrator.fit(logits, (logits / 3).softmax(1).multinomial(1)[:, 0])


def load_other_weights(model):
    model.load_state_dict({"classifier.bias": torch.ones(2)}, strict=False)


@pytest.mark.parametrize("change", [train_a_step, refit_the_temperature, load_other_weights])
def test_a_threshold_does_not_outlive_its_model(model, change, tmp_path):
    ids = with_threshold(model)
    assert copy.deepcopy(model).half().review_threshold == model.review_threshold is not None
    change(model)
    model.save_pretrained(tmp_path)
    for one in (model, type(model).from_pretrained(tmp_path)):
        assert one.review_threshold is None and "needs_review" not in one.predict(ids[:2])


def test_training_or_restarting_weights_forgets_the_temperature(model, tmp_path):
    model.calibrator.temperature.fill_(2)
    with_threshold(model)
    model.save_pretrained(tmp_path)
    grown = type(model).from_pretrained(tmp_path, vocab_size=90, ignore_mismatched_sizes=True)
    assert grown.calibrator.temperature == 1 and grown.review_threshold is None
    model.eval()(marked(2)).logits.sum().backward()
    logits = model.train()(marked(2), labels=torch.tensor([0, 1])).logits
    assert model.calibrator.temperature == 2
    logits.sum().backward()
    assert model.calibrator.temperature == 1


def test_one_model_serves_many_threads(model):
    ids, results = marked(40), []
    expected = model.train().predict(ids)

    def work():
        results.extend(model.predict(ids, batch_tokens=64) for _ in range(3))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [expected] * 12)
    assert all(module.training for module in model.modules())


@pytest.mark.filterwarnings("ignore:No temperature is best")
def test_what_is_fitted_in_inference_mode_can_be_trained_and_loaded_into():
    model, ids, labels = make_model(), marked(), torch.arange(200) % 3
    with torch.inference_mode():
        model.fit_pairs(ids)
        model.fit_ngrams(ids, labels=labels)
        model.fit_unfamiliarity(ids)
        model.calibrate(ids, labels=labels)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model(ids, labels=labels).loss.backward()
    model.make_optimizer().step()
    assert model.embeddings.pairs.weight.any()


@pytest.mark.parametrize(("key", "ours"), [("num_classes", "num_labels"), ("nhead", "n_heads")])
def test_a_setting_under_another_name_is_refused_unless_it_was_stored(key, ours, tmp_path):
    config = hf.BayesianTransformerConfig
    with pytest.raises(ValueError, match=f"{key!r}, which is {ours!r} here"):
        config(**{key: 8})
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, key: 8}))
    assert config.from_pretrained(tmp_path).n_heads == 4
    with pytest.raises(ValueError, match=f"{key!r}, which is"):
        config.from_pretrained(tmp_path, **{key: 8})


@pytest.mark.parametrize(
    "key",
    [
        "k_permutations",
        "n_positions",
        "n_layers",
        "vocab_size",
        "num_labels",
        "n_pairs",
        "n_ngrams",
    ],
)
def test_an_absurd_size_in_a_config_file_is_refused_at_once(key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({key: 10**10}))
    with pytest.raises(ValueError, match=f"{key} is 10000000000; the limit is"):
        hf.BayesianTransformerConfig.from_pretrained(tmp_path)


def test_the_classifier_takes_embeddings_and_more_tokens():
    model, ids = make_model().eval(), marked(20)
    words = model.get_input_embeddings()(ids)
    torch.testing.assert_close(model(inputs_embeds=words).logits, model(ids).logits)
    rows = model.resize_token_embeddings(400, mean_resizing=False).weight[60:]
    assert rows.std().item() == pytest.approx(0.03, rel=0.1)
    model.fit_pairs(ids)
    torch.testing.assert_close(model(ids, inputs_embeds=words).logits, model(ids).logits)
    with pytest.raises(ValueError, match="inputs_embeds came without input_ids"):
        model(inputs_embeds=words)


def test_accumulation_gives_a_converted_model_the_large_batchs_update(tmp_path):
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_attention_heads": 2, "num_labels": 3}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(num_hidden_layers=1, intermediate_size=16, **sizes, **still)
    start, steps = hf.convert(transformers.BertForSequenceClassification(config)), []
    for size, accumulated in ((10, 1), (4, 3)):
        model = copy.deepcopy(start)
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulated}
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        make_trainer(
            model, tmp_path, 10, optimizer, max_steps=1, max_grad_norm=0.0, **options
        ).train()
        steps.append(model.classifier.weight - start.classifier.weight)
    assert steps[0].abs().max() > 0.01
    torch.testing.assert_close(*steps, rtol=1e-3, atol=1e-5)
