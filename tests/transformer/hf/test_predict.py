"""`predict`, and the methods that fit its parts."""

import copy

import pytest
import torch

from bayesian_transformer import calibration
from tests.transformer.hf.toy import FOREIGN, make_model, make_rows, make_tokenizer, random_ids


def test_the_decomposition_is_that_of_the_calibrated_passes():
    model = make_model(permutation_spread=3.0)
    model.calibrator.temperature.fill_(0.1)
    out = model.predict(random_ids(60, 6))
    passes = (out["pass_logits"].double() / 0.1).softmax(2)
    mean = passes.mean(1)
    total, aleatoric = -(mean * mean.log()).sum(1), -(passes * passes.log()).sum(2).mean(1)
    expected = {"total": total, "aleatoric": aleatoric, "epistemic": total - aleatoric}
    close = {"check_dtype": False, "atol": 1e-5, "rtol": 0}
    torch.testing.assert_close(out["probs"], mean, **close)
    torch.testing.assert_close(out["uncertainty"], expected, **close)
    assert expected["epistemic"].max() > 1e-3
    assert model.training and not out["probs"].requires_grad
    assert "unfamiliarity" not in out and "needs_review" not in out


def test_results_do_not_depend_on_batches_or_padding(trained):
    tokenizer, texts = make_tokenizer(), [*make_rows(20, seed=2)[0], ""]
    expected = trained.predict(tokenizer(texts).input_ids, batch_tokens=1)
    for side in ("left", "right"):
        padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        torch.testing.assert_close(trained.predict(**padded, batch_tokens=64), expected)
        torch.testing.assert_close(trained(**padded).logits, trained.calibrator(expected["logits"]))


@pytest.mark.parametrize("ids", [[], [[]], [[], [5]], [[], [5, 6]]])
def test_no_texts_and_empty_texts(trained, ids):
    out = trained.predict(ids)
    assert out["probs"].shape == (len(ids), 3)
    assert out["probs"].isfinite().all() and out["unfamiliarity"].isfinite().all()


def test_the_labels_of_a_batch_are_ignored():
    model, ids = make_model(), random_ids(2, 5)
    torch.testing.assert_close(model.predict(ids, labels=[0, 1]), model.predict(ids))


def test_after_training_the_scores_find_errors_and_the_threshold_holds(trained):
    texts, labels = make_rows(900, seed=3)
    out = trained.predict(**make_tokenizer()(texts))
    errors = out["probs"].argmax(1) != torch.tensor(labels)
    assert errors.float().mean() < 0.22  # a sixth is the least possible
    assert calibration.error_auroc(out["uncertainty"]["total"], errors) > 0.9
    assert calibration.error_auroc(out["layer_uncertainty"], errors) > 0.85
    assert 0.05 < out["needs_review"].float().mean() < 0.4
    assert errors[~out["needs_review"]].float().mean() < 0.1


def test_calibration_undoes_overconfidence_and_forgets_the_threshold(trained):
    model, (texts, labels) = copy.deepcopy(trained), make_rows(600, seed=1)
    inputs = make_tokenizer()(texts[:300])
    for weight in model.classifier.parameters():
        weight.detach().mul_(10)
    temperature = model.calibrate(**inputs, labels=labels[:300])
    assert temperature == pytest.approx(10 * trained.calibrator.temperature.item(), rel=1e-3)
    assert "needs_review" not in model.predict(**inputs)


def test_the_threshold_follows_the_weights_and_not_the_config(trained):
    model = copy.deepcopy(trained)
    other = type(model)(model.config)
    assert "needs_review" not in other.predict([[5]])
    other.load_state_dict(model.state_dict())
    assert other.bfloat16().review_threshold == model.review_threshold is not None
    texts, labels = make_rows(90, seed=1)
    other.float().calibrate(**make_tokenizer()(texts), labels=labels)
    assert other.review_threshold is None and "needs_review" in model.predict([[5]])


def calibrated_on(passes, labels):
    model = make_model()
    model._score = lambda *_: {"pass_logits": passes}
    return model.calibrate([], labels=labels)


@pytest.mark.parametrize("spread", [0.0, 2.0, 4.0])
def test_calibration_minimises_the_loss_of_the_mean_probabilities(spread):
    torch.manual_seed(0)
    passes = 3 * torch.randn(1000, 1, 3) + spread * torch.randn(1000, 5, 3)
    labels = passes.softmax(2).mean(1).multinomial(1)

    def loss(temperature):
        return -(passes.double() / temperature).softmax(2).mean(1).gather(1, labels).log().mean()

    best = min(loss(step / 20) for step in range(4, 60))
    assert loss(calibrated_on(passes, labels[:, 0])) <= best


def test_calibration_warns_if_no_temperature_is_best():
    passes = torch.tensor([[[2.0, 0, 1], [3, 1, 0]]])
    with pytest.warns(UserWarning, match="left at 1"):
        assert calibrated_on(passes, [0]) == 1
    with pytest.warns(UserWarning, match="no better than chance"):
        assert calibrated_on(passes, [1]) > 1000


def test_unfamiliarity_is_the_mean_width_of_tokens_and_pairs():
    model = make_model()
    model.fit_unfamiliarity([[7, 8, 9]])
    model.fit_unfamiliarity([[5, 6, 5, 6], [5, 9, 9]], [[1, 1, 1, 1], [1, 0, 0]])
    tokens, pairs = torch.tensor([2.0, 3, 2, 0, 3]), torch.tensor([2.0, 0])
    expected = ((1 + tokens).rsqrt().mean() + (1 + pairs).rsqrt().mean()) / 2
    torch.testing.assert_close(model.predict([[6, 5, 6, 9, 5]])["unfamiliarity"][0], expected)


def test_foreign_words_are_unfamiliar(trained):
    texts = [*make_rows(50, seed=4)[0], " ".join(FOREIGN)]
    scores = trained.predict(**make_tokenizer()(texts))["unfamiliarity"]
    assert scores[-1] > 2 * scores[:-1].max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([["some text"]], "tokenizer"),
        ([[4, 5]], r"a row of input_ids has shape \(\)"),
        ([[[4, -1]]], "input_ids holds -1"),
        ([[[4], [5]], [[1]]], "attention_mask has 1 rows"),
        ([[[4, 5]], [[1]]], r"row 0 of attention_mask has shape \(1,\)"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model().predict(*arguments)
