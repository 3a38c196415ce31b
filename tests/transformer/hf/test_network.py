"""The forward pass, the loss and the configuration."""

import pytest
import torch
from torch.nn import functional as F

from bayesian_transformer import BayesianExpectationTransformerLayer, uncertainty_loss
from tests.transformer.hf.toy import hf, make_model, random_ids
from tests.transformer.test_layer import used


def test_the_last_layer_is_the_public_layer_with_max_pooling():
    model, ids = make_model(n_layers=2).eval(), random_ids(4, 11)
    mask = torch.arange(11) < torch.tensor([[11], [7], [2], [1]])
    used(model.layers[1])
    whole = BayesianExpectationTransformerLayer(model.layers[1].config).eval()
    assert not whole.load_state_dict(model.layers[1].state_dict(), strict=False).unexpected_keys
    x = model.layers[0](8 * model.get_input_embeddings()(ids), mask)["hidden_states"]
    expected = whole(x, mask, return_uncertainty=True, return_passes=True, return_features=True)

    def head(features):
        rows = zip(features, mask, strict=True)
        return model.classifier(torch.stack([f[..., real, :].amax(-2) for f, real in rows]))

    out, predicted = model(ids, mask, return_uncertainty=True), model.predict(ids, mask)
    torch.testing.assert_close(out.logits, head(expected["features"]))
    torch.testing.assert_close(out.uncertainty["aleatoric"], expected["aleatoric_uncertainty"])
    torch.testing.assert_close(predicted["logits"], out.logits)
    torch.testing.assert_close(predicted["pass_logits"], head(expected["pass_features"]))
    torch.testing.assert_close(predicted["layer_uncertainty"], out.uncertainty["total"])


def test_a_hooked_module_is_called_before_pooling():
    model, x = make_model().eval(), torch.randn(2, 9, 16)
    (layer,), mask = model.layers, torch.arange(9) < torch.tensor([[9], [4]])
    plain = layer(x, mask)["hidden_states"]
    layer.linear1.register_forward_hook(lambda module, inputs, output: 2 * output)
    torch.testing.assert_close(layer(x, mask)["hidden_states"], 2 * plain)


def test_the_loss_has_its_three_terms_and_ignores_unlabelled_rows():
    # A spread of 0 collapses the permutations, so that the auxiliary loss acts.
    weights = {"auxiliary_loss_weight": 0.3, "uncertainty_loss_weight": 0.7}
    model = make_model(n_layers=2, permutation_spread=0.0, **weights).eval()
    ids, labels = random_ids(4, 9), torch.tensor([0, 2, 1, -100])
    out = model(ids[:3], return_uncertainty=True)
    auxiliary = sum(x.get_auxiliary_losses()["permutation_collapse"] for x in model.layers)
    assert auxiliary > 1
    expected = F.cross_entropy(out.logits, labels[:3]) + 0.3 * auxiliary
    expected += 0.7 * uncertainty_loss(out.uncertainty, out.logits)
    torch.testing.assert_close(model(ids, labels=labels).loss, expected)
    torch.testing.assert_close(model(ids, labels=labels, return_dict=False)[0], expected)


def test_the_loss_reaches_every_weight_even_with_an_empty_text():
    model, mask = make_model(), torch.arange(9) < torch.tensor([[9], [5], [0]])
    used(model.layers[0])
    model(random_ids(3, 9), mask, labels=torch.arange(3)).loss.backward()
    for name, weight in model.named_parameters():
        assert "token_head" in name or (weight.grad.isfinite().all() and weight.grad.any()), name


def test_word_dropout_blanks_whole_words_in_training_only():
    embeddings, ids = make_model(word_dropout=0.25).embeddings, random_ids(40, 50)
    dropped, whole = embeddings(ids), embeddings.eval()(ids)
    blank = ~dropped.any(2)
    assert 0.2 < blank.float().mean() < 0.3
    assert torch.equal(dropped[~blank], whole[~blank]) and whole.any(2).all()


def test_bfloat16_trains_and_predicts():
    model, ids = make_model().bfloat16(), random_ids(3, 9)
    model(ids, labels=torch.arange(3)).loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    torch.testing.assert_close(model.predict(ids)["probs"].sum(1), torch.ones(3))


def test_the_optimizer_holds_each_weight_once_at_its_own_rate():
    model = make_model()
    model.fit_pairs(random_ids(20, 9))
    groups = model.make_optimizer(1e-3, bias_lr=0.5).param_groups
    rates = {"weights": 1e-3, "embeddings": 1e-2, "pairs": 1e-2}
    rates |= {"permutations": 0.1 / 64, "position_bias": 0.5 / 32}
    assert {group["name"]: group["lr"] for group in groups} == rates
    held = [id(p) for group in groups for p in group["params"]]
    assert sorted(held) == sorted(map(id, model.parameters()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_labels": 1}, "num_labels is 1"),
        ({"n_layers": 0}, "n_layers is 0"),
        ({"n_heads": 3}, "multiple of n_heads"),
        ({"word_dropout": 2}, "word_dropout is 2"),
        ({"problem_type": "regression"}, "problem_type is 'regression'"),
        ({"format_version": 3}, "format version 3"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        hf.BayesianTransformerConfig(**settings)


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        ([[1, 999]], [0], "input_ids holds 999"),
        ([[1.0]], [0], "input_ids has dtype"),
        ([1, 2], [0], r"input_ids has shape \(2,\)"),
        ([[1, 2]], [3], "labels holds 3"),
        ([[1, 2]], [0.5], "labels has dtype"),
        ([[1, 2]], [0, 1], r"labels has shape \(2,\)"),
    ],
)
def test_bad_input_is_refused(ids, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model()(torch.tensor(ids), labels=torch.tensor(labels))


@pytest.mark.parametrize("typo", ["k_permutation", "n_layer", "num_label", "hiden_size"])
def test_a_misspelt_key_is_refused(typo, tmp_path):
    with pytest.raises(ValueError, match=f"{typo!r}; did you mean"):
        hf.BayesianTransformerConfig(**{typo: 4})
    hf.BayesianTransformerConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{typo!r}; did you mean"):
        hf.BayesianTransformerConfig.from_pretrained(tmp_path, **{typo: 4})


def test_the_keys_of_transformers_and_of_users_are_kept():
    model = make_model(intermediate_size=24, eos_token_id=2, mask_token_id=3, experiment="a")
    assert model.classifier.in_features == 24
    assert (model.config.eos_token_id, model.config.experiment) == (2, "a")


@pytest.mark.parametrize("name", ["output_attentions", "output_hidden_states"])
def test_extra_outputs_can_be_declined_but_not_had(name):
    model, ids = make_model().eval(), random_ids(2, 5)
    assert torch.equal(model(ids, **{name: False}).logits, model(ids).logits)
    with pytest.raises(ValueError, match=f"{name} is True"):
        model(ids, **{name: True})


@pytest.mark.parametrize(("attention_dropout", "varies"), [(None, False), (0.5, True)])
def test_attention_dropout_stands_apart(attention_dropout, varies):
    still = {"use_learned_permutations": False, "permutation_spread": 0, "word_dropout": 0}
    model = make_model(dropout=0, attention_dropout=attention_dropout, **still).train()
    ids = random_ids(2, 9)
    assert model(ids).logits.equal(model(ids).logits) != varies
