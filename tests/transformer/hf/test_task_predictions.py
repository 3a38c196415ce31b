"""What `predict` gives for each kind of task, and the fits behind it."""

import math

import pytest
import torch
from torch.nn import functional as F

from bayesian_transformer import calibration
from bayesian_transformer.hf._models import ngrams
from bayesian_transformer.hf._tasks.kinds import Labels, Number
from tests.transformer.hf.toy import hf, make_model, ngram_features, transformers
from tests.transformer.hf.toy_tasks import (
    ALL,
    MODELS,
    NOISY,
    PRICE,
    TAGS,
    TOPIC,
    make_rows,
    with_tasks,
)

pytestmark = pytest.mark.filterwarnings("ignore:No temperature is best")


@pytest.fixture(params=MODELS)
def model(request):
    return with_tasks(MODELS[request.param]())


def test_each_kind_follows_its_formula(model):
    for scaler, temperature in zip(model.calibrator, (0.5, 2, 3), strict=True):
        scaler.temperature.fill_(temperature)
    (ids, _), seen = make_rows(7), []
    model.double().classifier.deviation.register_forward_hook(lambda *call: seen.append(call[2]))
    out = model.predict(ids)
    passes, (topic, tags, price) = out["pass_logits"], out["tasks"].values()
    torch.testing.assert_close(topic["probs"], (passes[..., :3] / 0.5).softmax(2).mean(1))

    def entropy(p):
        return -(p * p.log() + (1 - p) * (1 - p).log()).sum(-1)

    p = (passes[..., 3:5] / 2).sigmoid()
    total, each = entropy(p.mean(1)), entropy(p).mean(1)
    expected = {"total": total, "aleatoric": each, "epistemic": total - each}
    torch.testing.assert_close(tags, {"probs": p.mean(1), "uncertainty": expected})

    raw = seen[-1][..., 0] if seen[-1].dim() == 3 else seen[-1].view(5, 7).T
    own = 3 * model.config.tasks[2]["scale"] * F.softplus(raw).mean(1)
    value = passes[..., 5].mean(1)
    spread = 3 * (passes[..., 5] - value[:, None]).abs().mean(1)
    expected = {"total": own + spread, "aleatoric": own, "epistemic": spread}
    torch.testing.assert_close(price, {"value": value, "uncertainty": expected}, atol=1e-4, rtol=0)
    if hasattr(model, "fit_ngrams"):
        scaled = out["logits"] / torch.tensor([0.5, 0.5, 0.5, 2, 2, 1])
        torch.testing.assert_close(model(ids).logits, scaled)


def test_a_result_does_not_depend_on_its_batch(model):
    texts = [row[: 1 + at % 8].tolist() for at, row in enumerate(make_rows(12)[0])]
    together, alone = (model.predict(texts, batch_tokens=size)["tasks"] for size in (999, 1))
    torch.testing.assert_close(together.pop("price"), alone.pop("price"), atol=0.01, rtol=0)
    torch.testing.assert_close(together, alone)
    none = model.predict([])["tasks"]
    assert none["tags"]["probs"].shape == (0, 2) and none["price"]["value"].shape == (0,)


def test_the_labels_temperature_is_the_one_that_drew_them():
    model, (ids, _) = with_tasks(make_model(), [TAGS]), make_rows(2000)
    torch.nn.init.normal_(model.classifier.weight, std=1)
    labels = (model.predict(ids)["pass_logits"] / 2).sigmoid().mean(1).bernoulli()
    assert model.calibrate(ids, labels=labels) == pytest.approx(2, rel=0.15)


def test_a_numbers_deviation_interval_and_threshold():
    model, (ids, prices) = with_tasks(make_model(), [PRICE]), make_rows(200, [PRICE])
    model.calibrate(ids, labels=prices)
    rule = model.fit_review_threshold(ids, labels=prices, max_error_rate=0.1, coverage=0.8)
    out, prices = model.predict(ids), prices[:, 0]
    value, total = out["value"], out["uncertainty"]["total"]
    assert total.mean().item() == pytest.approx((value - prices).abs().mean().item(), rel=1e-5)
    expected = calibration.fit_intervals(value, prices, total, 0.8).interval(value, total)
    torch.testing.assert_close((out["low"], out["high"]), expected, atol=1e-4, rtol=0)
    assert torch.equal(out["needs_review"], total > total.sort().values[179])
    assert rule == model.review_threshold == model.review_thresholds["price"]
    assert rule.coverage == 0.9 and model.predict([[], [2]])["needs_review"].all()


def test_too_few_rows_give_infinite_ends(model):
    ids, prices = make_rows(8, [PRICE])
    with pytest.warns(UserWarning, match="has 8 labelled rows, and a coverage of 0.9 takes 9"):
        hf.for_tasks(model, [PRICE]).fit_review_threshold(ids, labels=prices, max_error_rate=0.1)
    out = model.predict(ids)
    assert out["low"].isneginf().all() and out["high"].isposinf().all()
    for name in ("coverage", "max_error_rate"):
        with pytest.raises(ValueError, match=f"{name} is 1; expected a number strictly"):
            model.fit_review_threshold(ids, labels=prices, **{"max_error_rate": 0.1, name: 1})


@pytest.mark.parametrize("rows", [0, 40])
def test_a_task_without_a_labelled_row_warns_and_goes_to_review(rows):
    model, (ids, table) = with_tasks(make_model()), make_rows(40)
    table[:] = math.nan
    with pytest.warns(UserWarning, match="n-grams are zero"):
        model.fit_ngrams(ids, labels=table)
    with pytest.warns(UserWarning, match="not calibrated"):
        assert set(model.calibrate(ids[:rows], labels=table[:rows].tolist()).values()) == {1}
    with pytest.warns(UserWarning, match="everything goes to review") as caught:
        model.fit_review_threshold(ids[:rows], labels=table[:rows], max_error_rate=0.1)
    out = model.predict(ids)["tasks"]
    assert [x.filename for x in caught] == [__file__] * 3
    assert all(x["needs_review"].all() for x in out.values()) and out["price"]["high"].isinf().all()


def test_the_ngrams_are_a_ridge_and_a_logistic_regression_on_each_tasks_rows(monkeypatch):
    from sklearn.linear_model import LogisticRegression

    monkeypatch.setattr(ngrams, "_PENALTY", 1.0)
    texts = [torch.randint(1, 7, (int(n),)) for n in torch.randint(1, 12, (90,))]
    table = torch.tensor([[x[0] % 2, x[-1] > 3, 1990 + x.max()] for x in texts]).double()
    table[:10, :2] = table[10:20, 2] = math.nan
    has, unit = ngram_features(texts)
    model = hf.for_tasks(make_model(), [TAGS, PRICE], table)
    model.fit_ngrams(texts, labels=table)
    found = model.predict(texts)["ngram_logits"].double()

    known = ~table[:, 2].isnan()
    x, y = F.pad(unit, (0, 1), value=1), table[known, 2]
    gram = x[known].T @ x[known] + 0.5 * torch.eye(x.shape[1])
    exact = x @ torch.linalg.solve(gram, x[known].T @ (y - y.mean())) + y.mean()
    torch.testing.assert_close(found[:, 2], exact, atol=5e-3, rtol=0)
    for at in (0, 1):
        inside, outside = (1 + has[table[:, at] == y].sum(0) for y in (1, 0))
        ratios = (inside / (1 + inside.sum())).log() - (outside / (1 + outside.sum())).log()
        x = F.pad(unit * ratios, (0, 1), value=1).numpy()
        exact = LogisticRegression(fit_intercept=False, tol=1e-8).fit(
            x[10:], table[10:, at].numpy()
        )
        assert found[:, at].tolist() == pytest.approx(exact.decision_function(x), abs=5e-3)


@pytest.mark.parametrize("task", [Labels("", ("x", "y")), Number("", ())], ids=lambda x: x.kind)
def test_the_mix_finds_each_sources_weight(task):
    first, second, noise = torch.randn(3, 4000, task.logits.stop)
    mixed = 2 * first + 0.3 * second
    targets = mixed.sigmoid().bernoulli() if task.labels else mixed + noise
    assert ngrams.fit_mix(first, second, targets, task).tolist() == pytest.approx(
        [2, 0.3], abs=0.12
    )


def fitted(kind, tasks, steps=150):
    """Trained on rows of which a fifth lack the first task's label, then calibrated."""
    ids, table = make_rows(32 * steps, tasks)
    table[torch.rand(len(ids)) < 0.2, 0] = math.nan
    if kind == "classifier":
        model = hf.for_tasks(make_model(word_dropout=0.0, adversarial_norm=0.1), tasks, table)
        model.fit_ngrams(ids, labels=table)
        optimizer = model.make_optimizer(5e-3)
    else:
        sizes = {"vocab_size": 30, "hidden_size": 64, "intermediate_size": 32}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4}
        config = transformers.BertConfig(**sizes, initializer_range=0.1, hidden_dropout_prob=0.0)
        model = hf.convert(transformers.BertForSequenceClassification(config))
        optimizer = torch.optim.AdamW(hf.for_tasks(model, tasks, table).parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for rows in torch.arange(len(ids)).split(32):
        optimizer.zero_grad()
        model(ids[rows], labels=table[rows]).loss.backward()
        optimizer.step()
        schedule.step()
    first, second = make_rows(400, tasks), make_rows(800, tasks)
    model.calibrate(first[0], labels=first[1])
    model.fit_review_threshold(second[0], labels=second[1], max_error_rate=0.1)
    return model


@pytest.mark.parametrize(("kind", "tasks"), [("classifier", ALL), ("converted", [TOPIC, TAGS])])
def test_classes_and_labels_are_learnt_and_keep_their_guarantee(kind, tasks):
    ids, table = make_rows(1500)
    topic, tags, *_ = fitted(kind, tasks).predict(ids)["tasks"].values()
    for out, wrong in (
        (topic, topic["probs"].argmax(1) != table[:, 0]),
        (tags, (tags["probs"].round() != table[:, 1:3]).any(1)),
    ):
        assert out["needs_review"].float().mean() < 0.5
        assert wrong[~out["needs_review"]].float().mean() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tasks"), [("classifier", ALL), ("converted", [PRICE])])
def test_a_number_and_its_deviation_are_learnt_and_its_intervals_cover(kind, tasks):
    ids, table = make_rows(1500)
    out, prices = fitted(kind, tasks, 400).predict(ids)["tasks"]["price"], table[:, 3]
    noisy, total = (ids == NOISY).any(1), out["uncertainty"]["total"]
    assert (out["value"] - prices).abs().mean() < 170  # 500 for a constant; 128 at best
    assert total[noisy].mean() > 1.5 * total[~noisy].mean()
    inside = (out["low"] <= prices) & (prices <= out["high"])
    assert inside.float().mean().item() == pytest.approx(0.9, abs=0.04)
    assert out["needs_review"].float().mean().item() == pytest.approx(0.1, abs=0.04)
