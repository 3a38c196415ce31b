"""Several labels, numbers and several tasks: heads, losses, `Trainer` and saving."""

import copy
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from tests.transformer.hf.toy import hf, make_model, make_tokenizer, transformers
from tests.transformer.hf.toy_tasks import (
    ALL,
    MODELS,
    PRICE,
    STILL,
    TAGS,
    TOPIC,
    make_rows,
    with_tasks,
)
from tests.transformer.test_convert import biased, stock

load = transformers.AutoModelForSequenceClassification.from_pretrained
pytestmark = pytest.mark.filterwarnings(
    "ignore:No temperature is best", "ignore:.*cannot guarantee"
)


@pytest.fixture(params=MODELS)
def model(request):
    return with_tasks(MODELS[request.param]())


def with_gaps(table):
    table[0], table[1, 0], table[2, 1:3], table[3, 3] = (math.nan,) * 4
    return table


def own_losses(model, logits, table):
    """(N, tasks), with NaN where there is no label."""
    logits, scale = logits.double(), model.config.tasks[2]["scale"]
    of_class = -logits[:, :3].log_softmax(1).gather(1, table[:, :1].nan_to_num().long())[:, 0]
    p, y = logits[:, 3:5].sigmoid(), table[:, 1:3]
    of_labels = -(y * p.log() + (1 - y) * (1 - p).log()).sum(1)
    of_number = ((logits[:, 5] - table[:, 3]) / scale) ** 2
    return torch.stack([of_class + 0 * table[:, 0], of_labels, of_number], 1)


def test_the_loss_adds_up_the_tasks_that_a_row_has_labels_for(model):
    model.config.auxiliary_loss_weight = model.config.uncertainty_loss_weight = 0
    ids, table = make_rows(9)
    out = model.double()(ids, labels=with_gaps(table))
    expected = own_losses(model, out.logits, table).nansum() / 9
    assert out.logits.shape == (9, 6) and (out.logits[:, 5] - 3e9).abs().max() < 1e5
    assert out.loss.item() == pytest.approx(expected.item(), rel=1e-6)
    table[1, 0] = -100
    loss, logits = model(ids, labels=table, return_dict=False)
    assert loss == out.loss and torch.equal(logits, out.logits)
    assert model.float()(ids, labels=table).loss.item() == pytest.approx(loss.item(), rel=1e-4)


def test_training_adds_the_deviation_and_the_head_learns_the_expected_loss():
    weights = {"auxiliary_loss_weight": 0, "uncertainty_loss_weight": 0.7}
    model, (ids, table) = with_tasks(make_model(**STILL, **weights)).double(), make_rows(9)
    seen = []
    model.classifier.deviation.register_forward_hook(lambda *call: seen.append(call[2][:, 0]))
    out = model.train()(ids, labels=table, return_uncertainty=True)
    own, deviation = own_losses(model, out.logits, table), F.softplus(seen[0])
    p = out.logits[:, 3:5].sigmoid()
    entropy = torch.special.entr(torch.cat([out.logits[:, :3].softmax(1), p, 1 - p], 1)).sum(1)

    def deviance(estimate, target):
        return target * (target / estimate).log() + estimate - target

    expected = own.sum(1) + deviance(deviation, own[:, 2].sqrt())
    expected += 0.7 * deviance(out.uncertainty["aleatoric"], entropy + deviation**2)
    assert out.loss.item() == pytest.approx(expected.mean().item(), rel=1e-6)


@pytest.mark.parametrize("rows", [0, 3])
def test_a_batch_without_labels_has_no_loss_and_no_gradient(rows):
    model, (ids, table) = with_tasks(make_model(adversarial_norm=1.0)).train(), make_rows(rows)
    loss = model(ids, labels=table * math.nan).loss
    loss.backward()
    assert loss == 0 and not any(p.grad.any() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize("task", ALL, ids=lambda task: task["kind"])
def test_adversarial_training_raises_each_kinds_loss(task):
    model, (ids, table) = with_tasks(make_model(**STILL), [task]).train(), make_rows(12, [task])
    clean = copy.deepcopy(model)(ids, labels=table).loss
    model.config.adversarial_norm = 1.0
    assert model(ids, labels=table).loss > clean + 0.01


def still_bert(**options):
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return hf.convert(stock(vocab_size=40, **still, **options), permutation_spread=0.0)


def trainer_of(model, folder, ids, labels, **arguments):
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, max_steps=1, max_grad_norm=0, **quiet, **arguments),
        train_dataset=[{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)],
        optimizers=(torch.optim.SGD(model.parameters(), lr=1.0), None),
    )


@pytest.mark.parametrize("make", [lambda: make_model(**STILL), still_bert])
def test_accumulation_under_trainer_gives_the_large_batchs_gradient(make, tmp_path):
    model, (ids, table) = with_tasks(make()).train(), make_rows(10)
    start = copy.deepcopy(model)
    start(ids, labels=with_gaps(table)).loss.backward()
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    trainer = trainer_of(model, tmp_path, ids, table, **sizes)
    trainer.train()
    for name, was in start.classifier.named_parameters():
        step = was - model.classifier.get_parameter(name)
        torch.testing.assert_close(step, was.grad, rtol=1e-3, atol=1e-5)
    assert trainer.predict(trainer.train_dataset).predictions.shape == (10, 6)


@pytest.mark.parametrize("make", [make_model, still_bert])
@pytest.mark.parametrize(
    ("problem", "width"), [("multi_label_classification", 2), ("regression", 1)]
)
def test_a_problem_type_is_one_task_for_trainer_and_pipeline(make, problem, width, tmp_path):
    model, (ids, table) = make(problem_type=problem, num_labels=width), make_rows(60, [TAGS])
    labels, tokenizer = table[:, :width].squeeze(1).float(), make_tokenizer()
    trainer_of(model, tmp_path, ids, labels).train()
    model.calibrate(ids, labels=labels)
    model.fit_review_threshold(ids, labels=labels, max_error_rate=0.2)
    model.save_pretrained(tmp_path)
    model = load(tmp_path)
    out = model.predict(**tokenizer(["good w1 w2"]))
    pipe = transformers.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
    scores = [x["score"] for x in sorted(pipe("good w1 w2")[0], key=lambda x: x["label"])]
    expected = out["probs"][0] if width > 1 else out["value"]
    assert scores == pytest.approx(expected.tolist(), abs=0.02, rel=0.02)
    assert "tasks" not in out and "needs_review" in out and ("low" in out) == (width == 1)


@pytest.mark.parametrize("width", [1, 3])
def test_a_converted_model_keeps_the_loss_and_the_problem_type_of_its_source(width):
    source, (ids, _) = stock(num_labels=width), make_rows(6)
    model, labels = hf.convert(source), torch.rand(6, width).round()
    torch.testing.assert_close(dict(model(ids, labels=labels)), dict(source(ids, labels=labels)))
    assert model.config.problem_type == source.config.problem_type
    out = model.predict(ids)
    found = out["value"][:, None].float() if width == 1 else out["probs"].logit()
    torch.testing.assert_close(found, source(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_converted_regression_of_version_1_loads_with_a_constant_deviation(tmp_path):
    model, (ids, _) = hf.convert(stock(num_labels=1)), make_rows(6)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"bayesian_format_version": 1, "tasks": "a user's own key"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    later = ("deviation", "review.", "token_counts.", "averaging.format_version", ".spread")
    state = load_file(tmp_path / "model.safetensors")
    state = {name: x.clone() for name, x in state.items() if not any(y in name for y in later)}
    for name in [name for name in state if name.endswith("position_bias")]:
        state[name] = state[name].view(2, -1)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    loaded, info = load(tmp_path, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(loaded.predict(ids), model.predict(ids))


def test_everything_saves_and_training_forgets_it(model, tmp_path):
    ids, table = make_rows(80)
    if hasattr(model, "fit_ngrams"):
        model.fit_ngrams(ids[:30], labels=table[:30])
    temperatures = model.calibrate(ids, labels=table.numpy())
    rules = model.fit_review_threshold(ids, labels=table.tolist(), max_error_rate=0.3)
    assert len(set(temperatures.values())) == 3 and list(rules) == ["topic", "tags", "price"]
    model.save_pretrained(tmp_path)
    stored, loaded = json.loads((tmp_path / "config.json").read_text()), load(tmp_path)
    assert stored.get("format_version", stored.get("bayesian_format_version")) == 2
    torch.testing.assert_close(loaded.predict(ids), model.predict(ids), atol=1e-5, rtol=0)
    assert loaded.review_thresholds == rules and loaded.review_threshold is None
    assert loaded.interval_rules == model.interval_rules and list(loaded.interval_rules) == [
        "price"
    ]
    narrow = load(tmp_path, dtype=torch.bfloat16)
    assert narrow.review_thresholds == rules and narrow(ids, labels=table).loss.isfinite()
    with pytest.raises(ValueError, match="num_labels is 4; expected the 6 logits"):
        load(tmp_path, num_labels=4, ignore_mismatched_sizes=True)

    loaded.calibrator[2].temperature.mul_(2)
    assert not loaded.review_thresholds and "low" not in loaded.predict(ids)["tasks"]["price"]
    model.train()(ids, labels=table).loss.backward()
    assert all(x.temperature == 1 for x in model.calibrator) and not model.review_thresholds


def test_other_tasks_keep_the_encoder_and_the_weights_of_equal_tasks(model):
    ids, table = make_rows(80)
    if hasattr(model, "fit_pairs"):
        model.fit_pairs(ids)
        model.embeddings.pairs.weight.data[1:].normal_(std=0.03)
    before = model.predict(ids)["tasks"]
    if hasattr(model, "fit_ngrams"):
        model.fit_ngrams(ids, labels=table)
    model.calibrate(ids, labels=table)
    model.fit_review_threshold(ids, labels=table, max_error_rate=0.3)
    tasks = [PRICE | {"name": "year"}, PRICE, TAGS | {"labels": ["y", "x"]}, TOPIC]
    assert hf.for_tasks(model, tasks) is model and not model.classifier.training
    after = model.predict(ids)
    for name in ("topic", "price"):
        torch.testing.assert_close(after["tasks"][name], before[name], atol=1e-2, rtol=1e-5)
    assert not torch.allclose(after["tasks"]["tags"]["probs"], before["tags"]["probs"], atol=0.01)
    assert "ngram_logits" not in after and "probs" not in after
    assert model.config.id2label[2] == "tags: y" and PRICE.keys() == {"name", "kind", "labels"}

    out = hf.for_tasks(model, [TOPIC]).predict(ids)
    assert model.config.id2label == {0: "a", 1: "b", 2: "c"}
    assert out["probs"] is out["tasks"]["topic"]["probs"]
    assert model(ids, labels=table[:, 0].long()).loss == model(ids, labels=table[:, :1]).loss


@pytest.mark.parametrize(
    ("targets", "centre", "scale"),
    [([1990, math.nan, 2010], 2000, 10), ([7, 7], 7, 1), ([math.nan], 0, 1), ([], 0, 1)],
)
def test_targets_set_a_numbers_centre_and_scale(targets, centre, scale):
    (task,) = hf.for_tasks(make_model(), [PRICE], targets).config.tasks
    assert task == PRICE | {"centre": centre, "scale": scale}


def test_a_config_takes_tasks():
    config = hf.BayesianTransformerConfig(vocab_size=30, d_model=16, tasks=ALL)
    model = hf.BayesianTransformerForSequenceClassification(config)
    assert model(make_rows(2)[0]).logits.shape == (2, 6)
    assert hf.BayesianTransformerConfig.from_dict({"format_version": 1, "tasks": 3}).tasks is None


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "expected one task or more"),
        (TOPIC, "expected a list of dicts"),
        (["topic"], "expected a dict with"),
        ([TOPIC, TOPIC], "'topic' 2 times"),
        ([{"kind": "number"}], "name is None"),
        ([TOPIC | {"kind": "rank"}], "kind 'rank'"),
        ([TOPIC | {"labels": ["a"]}], "1 labels; expected 2 or more"),
        ([TOPIC | {"labels": [0, 1]}], "expected a list of strings"),
        ([TOPIC | {"scale": 2}], "has the key 'scale'"),
        ([TAGS | {"labels": ["x", "x"]}], "'x' 2 times"),
        ([PRICE | {"labels": ["x"]}], "none for a number"),
        ([PRICE | {"scale": 0}], "scale of 'price' is 0"),
        ([PRICE | {"centre": math.nan}], "centre of 'price' is nan"),
    ],
)
def test_bad_tasks_are_refused_and_change_nothing(tasks, message):
    model = make_model()
    with pytest.raises((TypeError, ValueError), match=message):
        hf.for_tasks(model, tasks)
    assert model.config.tasks is None and model.classifier.out_features == 3
    with pytest.raises((TypeError, ValueError), match=message):
        hf.BayesianTransformerConfig(tasks=tasks)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 0, 0], r"labels has shape \(1, 3\); expected \(1, 4\)"),
        ([3, 0, 0, 0], "holds 3 for the task 'topic'; expected a class from 0 to 2"),
        ([0.5, 0, 0, 0], "holds 0.5 for the task 'topic'"),
        ([0, 0, 2, 0], "holds 2 for the task 'tags'; expected 0 or 1"),
        ([0, 0, 0, math.inf], "holds inf for the task 'price'"),
    ],
)
def test_bad_labels_are_refused(row, message):
    model, ids, labels = with_tasks(make_model()), make_rows(1)[0], torch.tensor([row])
    for call in (model, model.fit_ngrams, model.calibrate, with_tasks(biased())):
        with pytest.raises(ValueError, match=message):
            call(ids, labels=labels)
    with pytest.raises(ValueError, match=message):
        hf.for_tasks(model, ALL, labels)


def test_other_models_are_refused():
    for model in (stock(), biased(head="ForTokenClassification"), biased(head="Model")):
        with pytest.raises(TypeError, match="or a sequence classifier from convert"):
            hf.for_tasks(model, ALL)
    with pytest.raises(ValueError, match="Several numbers need a task each"):
        hf.convert(stock(problem_type="regression")).predict([[4]])
    model = make_model()
    model.classifier = torch.nn.Linear(model.classifier.in_features, 5)
    with pytest.raises(ValueError, match="the head has 5 outputs; expected 3"):
        model.predict([[4]])
