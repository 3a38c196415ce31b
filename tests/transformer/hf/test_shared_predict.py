"""One `predict`, `calibrate` and `fit_review_threshold`, for both kinds of model."""

import copy

import numpy
import pytest
import torch

from tests.transformer.hf.toy import make_model
from tests.transformer.test_convert import biased
from tests.transformer.test_layer import positions_of

TAGGER = "ForTokenClassification"
MODELS = {
    "classifier": lambda: make_model(n_layers=2, num_labels=2, permutation_spread=2.0).eval(),
    "bert": biased,
    "distilbert": lambda: biased("DistilBert", use_learned_permutations=True, n_positions=4),
    "tagger": lambda: biased(head=TAGGER),
}
KEYS = {"probs", "uncertainty", "logits", "pass_logits", "layer_uncertainty"}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


def is_tagger(model):
    return type(model).__name__.endswith(TAGGER)


def make_texts(count):
    return [torch.randint(1, 30, (int(n),)).tolist() for n in torch.randint(1, 12, (count,))]


def padded(rows, value=0):
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, value)


def labels_from(model, texts, temperature):
    """Labels for which that temperature is the right one."""
    passes = model.predict(texts)["pass_logits"]
    drawn = torch.distributions.Categorical((passes / temperature).softmax(-1).mean(1)).sample()
    return (
        [row[: len(x)].tolist() for row, x in zip(drawn, texts, strict=True)]
        if is_tagger(model)
        else drawn
    )


@pytest.mark.parametrize("branch_layers", [1, 2])
def test_a_result_depends_on_neither_its_batch_nor_its_padding(model, branch_layers):
    texts = make_texts(9)
    model.fit_unfamiliarity(texts[:4])
    together = model.predict(texts, branch_layers=branch_layers)
    assert together.keys() == KEYS | {"unfamiliarity"}
    ids = padded(texts)
    for inputs, size in (
        ((texts,), 1),
        ((ids, ids > 0), 20),
        ((ids.tolist(), (ids > 0).long().tolist()), 999),
    ):
        other = model.predict(*inputs, batch_tokens=size, branch_layers=branch_layers)
        torch.testing.assert_close(other, together)


def test_rows_of_any_type_give_the_same_result(model):
    texts = [*make_texts(5), []]
    expected = model.predict(texts)
    for convert in (tuple, numpy.array, torch.tensor, lambda x: torch.tensor(x, dtype=torch.int32)):
        torch.testing.assert_close(model.predict([convert(x) for x in texts]), expected)
    torch.testing.assert_close(model.predict(padded(texts).numpy()), expected)
    with pytest.raises(TypeError, match="input_ids has dtype"):
        model.predict([[4], [4.5]])


@pytest.mark.parametrize("texts", [[], [[]], [[5]], [[], [5, 6]]], ids=str)
def test_no_texts_one_text_and_empty_texts(model, texts):
    out = model.predict(texts)
    tokens = (max(map(len, texts), default=0),) if is_tagger(model) else ()
    assert out["probs"].shape == (len(texts), *tokens, 2)
    assert out["pass_logits"].shape == (len(texts), 5, *tokens, 2)
    assert out["probs"].isfinite().all() and out["layer_uncertainty"].shape == (len(texts),)


def test_calibration_and_the_threshold_are_fitted_and_saved(model, tmp_path):
    head = model.classifier
    torch.nn.init.normal_(head.weight, std=10)
    head.bias.data -= model.predict(make_texts(50))["logits"].flatten(0, -2).mean(0)
    first, second, third = (make_texts(1500) for _ in range(3))
    assert model.calibrate(first, labels=labels_from(model, first, 2.0)) == pytest.approx(
        2, rel=0.25
    )
    rule = model.fit_review_threshold(
        second, labels=labels_from(model, second, 2.0), max_error_rate=0.1
    )
    assert rule == model.review_threshold and rule.coverage > 0.1

    out, labels = model.predict(third), labels_from(model, third, 2.0)
    labels = padded(labels, -100) if is_tagger(model) else labels
    assert not out["needs_review"][labels < 0].any()
    answered = ~out["needs_review"] & (labels >= 0)
    assert (out["probs"].argmax(-1) != labels)[answered].float().mean() < 0.1

    model.fit_unfamiliarity(first)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.predict(third[:9]), model.predict(third[:9]))
    relabelled = type(model).from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    assert relabelled.predict(third[:9]).keys() == KEYS | {"unfamiliarity"}
    assert relabelled.calibrator.temperature == 1


def test_a_tagger_fits_only_on_labelled_real_tokens():
    model, texts = biased(head=TAGGER), make_texts(40)
    labels = labels_from(model, texts, 0.5)
    labels[0] = [-100] * len(texts[0])
    expected, ids = model.calibrate(texts[1:], labels=labels[1:]), padded(texts)
    found = model.calibrate(ids, attention_mask=ids > 0, labels=padded(labels, 1))
    assert found == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match="row 1 of labels has shape"):
        model.calibrate([[3], [4, 5]], labels=[[0], [1]])


@pytest.mark.parametrize("through_base", [False, True])
def test_new_tokens_are_unfamiliar_and_the_model_still_loads(model, through_base, tmp_path):
    model.fit_unfamiliarity([[1, 2, 3]])
    twin = copy.deepcopy(model)
    for one in (model, twin):
        (one.base_model if through_base else one).resize_token_embeddings(50, mean_resizing=False)
    model.save_pretrained(tmp_path)
    twin.load_state_dict(model.state_dict())
    expected = model.predict([[49], [2]])["unfamiliarity"].tolist()
    assert hasattr(model, "passes") or expected == pytest.approx([1, 0.5**0.5])
    for one in (twin, type(model).from_pretrained(tmp_path)):
        assert one.predict([[49], [2]])["unfamiliarity"].tolist() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:.*cannot guarantee")
def test_a_threshold_applies_only_to_its_own_branch_layers(model, tmp_path):
    texts = make_texts(20)
    labels = labels_from(model, texts, 1.0)
    model.fit_review_threshold(texts, labels=labels, max_error_rate=0.5, branch_layers=2)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert ["needs_review" in loaded.predict(texts, branch_layers=x) for x in (1, 2)] == [
        False,
        True,
    ]


def test_a_converted_model_takes_every_input_of_forward():
    model, ids = biased(), torch.randint(1, 30, (3, 7))
    for inputs in (
        {
            "input_ids": ids,
            "token_type_ids": ids % 2,
            "position_ids": torch.arange(7).flip(0)[None],
        },
        {
            "inputs_embeds": torch.randn(3, 7, 16),
            "attention_mask": torch.arange(7) < ids[:, :1] % 6 + 1,
        },
        {"input_ids": ids, "attention_mask": torch.rand(3, 1, 7, 7) < 0.8, "return_dict": False},
        {"input_ids": ids, "attention_mask": torch.rand(3, 7, 7) < 0.8},
        {"input_ids": ids, "token_type_ids": ids[:1] % 2, "position_ids": torch.arange(7).flip(0)},
    ):
        found = model.predict(**inputs, batch_tokens=14)["pass_logits"]
        torch.testing.assert_close(found, model.passes(**inputs)["logits"])


def attention_by_pass(averaging, query, key, value):
    """(k, B, H, n, d), from PyTorch's attention with the bias as a mask."""
    slots, radius = positions_of(averaging, query.shape[2]), averaging.config.radius
    offsets = slots[:, None, :] - slots[:, :, None]
    bias = averaging.scaled_bias()[:, offsets.clamp(-radius, radius) + radius] * (
        offsets.abs() <= radius
    )
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.stack([attend(query, key, value, one) for one in bias.unbind(1)])


@torch.no_grad()
def test_a_converted_models_layer_uncertainty_is_its_last_attentions_variance():
    model, ids = biased(), torch.randint(1, 30, (3, 7))
    x, last = (
        model(ids, output_hidden_states=True).hidden_states[-2],
        model.bert.encoder.layer[-1].attention.self,
    )
    heads = (
        part(x).unflatten(2, (2, 8)).transpose(1, 2) for part in (last.query, last.key, last.value)
    )
    variance = attention_by_pass(last.averaging, *heads).var(0, correction=0)
    torch.testing.assert_close(model.predict(ids)["layer_uncertainty"], variance.mean((1, 2, 3)))


@torch.no_grad()
def test_the_classifier_keeps_each_pass_apart_through_its_branched_layers():
    model, ids = MODELS["classifier"](), torch.randint(1, 30, (3, 7))
    first, last = model.layers
    each = first(model.embeddings(ids), return_passes=True)["passes"]
    peaks = [last(x, return_passes=True)["passes"][:, m] for m, x in enumerate(each.unbind(1))]
    out, plain = model.predict(ids, branch_layers=2), model.predict(ids)
    torch.testing.assert_close(out["pass_logits"], model.classifier(torch.stack(peaks, 1)))
    assert (out["pass_logits"] - plain["pass_logits"]).abs().max() > 1e-3
    for name in ("logits", "layer_uncertainty"):
        torch.testing.assert_close(out[name], plain[name])


def test_refusals(model):
    with pytest.raises(ValueError, match="branch_layers is 3; expected 1 to 2"):
        model.predict([[4]], branch_layers=3)
    with pytest.raises(TypeError, match="input_ids is None"):
        model.predict()
    with pytest.raises(TypeError, match="pass \\*\\*tokenizer"):
        model.predict(["some text"])
