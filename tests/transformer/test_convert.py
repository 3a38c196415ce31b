import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from bayesian_transformer import parameter_groups  # noqa: E402
from bayesian_transformer.hf import convert  # noqa: E402
from tests import hub  # noqa: E402
from tests.transformer.test_layer import positions_of, set_random_bias  # noqa: E402

CLASSIFIER = "ForSequenceClassification"
HEADS = ["Model", CLASSIFIER, "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"]
Auto = transformers.AutoModelForSequenceClassification
families = pytest.mark.parametrize("family", ["Bert", "DistilBert"])


def stock(family="Bert", head=CLASSIFIER, **options):
    options = {"vocab_size": 30, "initializer_range": 0.3, "num_hidden_layers": 2} | options
    options["intermediate_size" if family == "Bert" else "hidden_dim"] = 24
    config_class = getattr(transformers, f"{family}Config")
    config = config_class(hidden_size=16, num_attention_heads=2, **options)
    return getattr(transformers, family + head)(config).eval()


def averagings(model):
    return [x for name, x in model.named_modules() if name.endswith("averaging")]


def biases(model):
    return [x.scaled_bias() for x in averagings(model)]


def biased(family="Bert", head=CLASSIFIER, **settings):
    model = convert(stock(family, head), **{"permutation_spread": 2, "radius": 2} | settings)
    for averaging in averagings(model):
        set_random_bias(averaging)
    return model


@pytest.fixture
def batch():
    """No padding, padding on the right, and padding on the left."""
    mask = torch.tensor([[1] * 9, [1] * 5 + [0] * 4, [0] * 3 + [1] * 6])
    return {"input_ids": torch.randint(1, 30, mask.shape), "attention_mask": mask}


@families
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_starts_with_the_outputs_of_its_source(family, head, implementation, batch):
    source = stock(family, head, attn_implementation=implementation)
    model = convert(source)
    real = batch["attention_mask"].bool()
    expected, outputs, passes = source(**batch), model(**batch), model.passes(**batch)
    assert list(outputs) == list(expected) == list(passes)
    for name, value in expected.items():
        rows = real if value.shape[:2] == real.shape else slice(None)
        for got in (outputs[name], *passes[name].unbind(1)):
            torch.testing.assert_close(got[rows], value[rows], atol=2e-5, rtol=1e-5)
    assert len(biases(model)) == 2 and not biases(source)
    assert source.config._attn_implementation == implementation


@families
def test_multiple_choice(family, batch):
    choices = {name: torch.stack([x, x.flip(0)]) for name, x in batch.items()}
    choices["attention_mask"][..., 0] = 1
    source = stock(family, "ForMultipleChoice")
    expected = source(**choices).logits.unsqueeze(1).expand(2, 5, 3)
    torch.testing.assert_close(convert(source).passes(**choices)["logits"], expected)


def test_other_ways_to_mask(batch):
    source, ids = stock(head="Model"), batch["input_ids"]
    model = convert(source)
    for inputs in (
        {},
        {"attention_mask": torch.ones(3, 1, 9, 9).tril().bool()},
        {"attention_mask": torch.randn(3, 1, 9, 9)},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])},  # packed sequences
    ):
        expected = source(ids, **inputs)[0]
        torch.testing.assert_close(model(ids, **inputs)[0], expected)
        torch.testing.assert_close(model.passes(ids, **inputs)["last_hidden_state"][:, 3], expected)


def test_keeps_dtype_mode_frozen_weights_and_ties(batch):
    source = stock(head="ForMaskedLM").bfloat16().train()
    source.bert.encoder.layer[0].output.requires_grad_(False)
    model = convert(source)
    assert model.training and model(**batch).logits.dtype == torch.bfloat16
    for name, parameter in source.named_parameters():
        assert model.get_parameter(name).requires_grad == parameter.requires_grad
        assert model.get_parameter(name).data_ptr() != parameter.data_ptr()
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert convert(transformers.BertModel(source.config, add_pooling_layer=False)).pooler is None


@pytest.mark.parametrize("branch_layers", [1, 2])
@pytest.mark.parametrize("padded", [False, True])
def test_passes_match_stock_attention_with_the_bias_as_a_mask(branch_layers, padded, batch):
    model = biased(head="Model")
    plain = transformers.BertModel(stock().config).double().eval()
    plain.load_state_dict(model.state_dict(), strict=False)
    real = batch["attention_mask"].bool() | (not padded)

    def mask(layer, m):
        averaging = model.encoder.layer[layer].attention.self.averaging
        slots = positions_of(averaging, 9, real)[m]
        offsets = slots[:, None, :] - slots[:, :, None]
        bias = averaging.scaled_bias().double()[:, offsets.clamp(-2, 2) + 2] * (offsets.abs() <= 2)
        return bias.transpose(0, 1).masked_fill(~real[:, None, None], -torch.inf)

    first, last = plain.encoder.layer
    x = plain.embeddings(batch["input_ids"])
    attended = torch.stack([first.attention.self(x, mask(0, m))[0] for m in range(5)])
    if branch_layers == 1:
        attended = attended.mean(0).expand_as(attended)
    hidden = [first.feed_forward_chunk(first.attention.output(a, x)) for a in attended]
    expected = torch.stack([last(h, mask(1, m)) for m, h in enumerate(hidden)], dim=2)

    inputs = batch if padded else {"input_ids": batch["input_ids"]}
    got = model.passes(**inputs, branch_layers=branch_layers)["last_hidden_state"].transpose(1, 2)
    torch.testing.assert_close(got[real].double(), expected[real], atol=2e-5, rtol=0)
    assert expected[real].std(1).mean() > 0.01


@families
@pytest.mark.parametrize("learned", [False, True])
def test_a_prediction_does_not_depend_on_its_batch(family, learned, batch):
    model = biased(family, use_learned_permutations=learned).train()
    together = model.predict(**batch, labels=torch.tensor([0, 1, 0]), branch_layers=2)
    alone = model.predict(batch["input_ids"][1:2, :5], branch_layers=2)
    torch.testing.assert_close(together["probs"][1:2], alone["probs"])
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("head", [CLASSIFIER, "ForTokenClassification"])
def test_predict_calibrates_and_decomposes(head, batch):
    model = biased(head=head)
    logits = model.passes(**batch)["logits"]
    if head != CLASSIFIER:
        logits = logits * batch["attention_mask"][:, None, :, None]
    model.calibrator.temperature.fill_(2)
    result, probs = model.predict(**batch), (logits / 2).softmax(-1)
    total, each = (torch.special.entr(p).sum(-1) for p in (probs.mean(1), probs))
    expected = {"total": total, "aleatoric": each.mean(1), "epistemic": total - each.mean(1)}
    if head != CLASSIFIER:
        expected = {name: x * batch["attention_mask"] for name, x in expected.items()}
    torch.testing.assert_close(result["uncertainty"], expected)
    torch.testing.assert_close(result["probs"], probs.mean(1))
    torch.testing.assert_close(result["logits"], logits.mean(1))
    torch.testing.assert_close(result["pass_logits"], logits)


@families
@pytest.mark.parametrize("learned", [False, True])
def test_fine_tuning_moves_the_bias_and_separates_the_passes(family, learned, batch):
    model = convert(stock(family), permutation_spread=2, use_learned_permutations=learned)
    labels = torch.tensor([0, 1, 1])
    before = model(**batch, labels=labels).loss
    assert model.passes(**batch)["logits"].std(1).max() < 1e-6
    optimizer = torch.optim.AdamW(model.train().parameters())
    for _ in range(15):
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
    assert all(p.grad is not None for p in model.parameters())
    assert model.eval()(**batch, labels=labels).loss < before
    assert min(bias.abs().max() for bias in biases(model)) > 0.05
    assert model.passes(**batch)["logits"].std(1).max() > 1e-4


def test_gradient_checkpointing(batch):
    model, gradients = biased().train(), []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(**batch).logits.square().sum().backward()
        gradients.append([bias.grad for bias in biases(model)])
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*gradients)


def test_trainer_and_its_checkpoint(tmp_path, batch):
    pytest.importorskip("accelerate")
    model = convert(stock())
    rows = [{name: x[i] for name, x in batch.items()} | {"labels": i % 2} for i in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, per_device_eval_batch_size=2, use_cpu=True, report_to="none"
    )
    optimizer = torch.optim.AdamW(parameter_groups(model, lr=1e-5))
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, optimizers=(optimizer, None)
    )
    trainer.train()
    assert biases(model)[0].abs().max() > 0.01
    reloaded = Auto.from_pretrained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(biases(reloaded), biases(model))
    predictions = torch.from_numpy(trainer.predict(rows).predictions)
    torch.testing.assert_close(predictions, reloaded(**batch).logits)


RELOAD = """
import sys, torch
from transformers import AutoModelForSequenceClassification as Auto, BertModel
folders = sys.argv[1:]
for loader in (Auto, BertModel):
    try:
        loader.from_pretrained(folders[0])
    except ValueError as error:
        assert "bayesian" in str(error), error
    else:
        sys.exit(f"{loader} loaded a converted model without this package")
import bayesian_transformer.hf
for folder in folders:
    batch, model = torch.load(f"{folder}/batch.pt"), Auto.from_pretrained(folder)
    torch.save([model(**batch).logits, model.predict(**batch)], f"{folder}/result.pt")
"""


@pytest.mark.slow
def test_reloads_in_a_new_process(tmp_path, batch):
    models = {
        tmp_path / "bert": biased(k_permutations=3, permutation_spread=float("inf")),
        tmp_path / "distil": biased("DistilBert", use_learned_permutations=True, n_positions=4),
    }
    for folder, model in models.items():
        model.calibrator.temperature.fill_(1.7)
        model.save_pretrained(folder)
        torch.save(batch, folder / "batch.pt")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", RELOAD, *models], check=True, env=environment)
    for folder, model in models.items():
        expected = [model(**batch).logits, model.predict(**batch)]
        torch.testing.assert_close(torch.load(folder / "result.pt"), expected, atol=1e-6, rtol=0)


@families
def test_a_converted_encoder_loads_under_a_new_head(family, tmp_path, batch):
    encoder = biased(family, "Model", use_learned_permutations=True, perm_temperature=0.7)
    encoder.save_pretrained(tmp_path)
    model = Auto.from_pretrained(tmp_path, num_labels=3)
    state = model.base_model.state_dict()
    assert not state.pop(next(name for name in state if "moments" in name)).any()
    torch.testing.assert_close(state, encoder.state_dict())
    assert model.calibrator.temperature == 1 and model.predict(**batch)["probs"].shape == (3, 3)


@families
def test_only_the_saved_head_keeps_its_temperature(family, tmp_path):
    model = biased(family)
    model.calibrator.temperature.fill_(2)
    model.save_pretrained(tmp_path)
    assert Auto.from_pretrained(tmp_path).calibrator.temperature == 2
    relabelled = Auto.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert relabelled.calibrator.temperature == 1


@pytest.mark.parametrize("name", ["input_ids", "attention_mask"])
def test_passes_refuses_lists_with_the_cure(name, batch):
    with pytest.raises(TypeError, match=f'{name} is a list.*padding=True, return_tensors="pt"'):
        biased().passes(**batch | {name: batch[name].tolist()})


def test_copies_and_pickles(batch):
    model = biased()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(other.predict(**batch), model.predict(**batch))


@families
def test_no_way_of_loading_drops_the_bias(family, tmp_path, batch):
    model = biased(family)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no position bias"):
        getattr(transformers, family + CLASSIFIER).from_pretrained(tmp_path)(**batch)
    with pytest.raises(ValueError, match="attn_implementation is 'sdpa'"):
        Auto.from_pretrained(tmp_path, attn_implementation="sdpa")
    with pytest.raises(ValueError, match="attn_implementation is 'eager'"):
        model.set_attn_implementation("eager")
    wider = model.config.bayesian_attention | {"radius": 3}
    with pytest.raises(ValueError, match="position_bias does not match"):
        Auto.from_pretrained(tmp_path, ignore_mismatched_sizes=True, bayesian_attention=wider)

    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: x.clone() for name, x in weights.items() if "position_bias" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="position_bias does not match"):
        Auto.from_pretrained(tmp_path)


def test_refuses_a_newer_format(tmp_path):
    biased().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["bayesian_format_version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        Auto.from_pretrained(tmp_path)


def adapted():
    model = stock()
    model.classifier = torch.nn.Sequential(model.classifier)
    return model


IDS = torch.ones(1, 4, dtype=torch.long)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: convert(torch.nn.Linear(2, 2)),
            "model is a Linear; expected one of transformers' own",
        ),
        (lambda: convert(biased()), "model is a BayesianBert"),
        (lambda: convert(stock(is_decoder=True)), "is a decoder"),
        (lambda: convert(adapted()), r"differs.*classifier\.0"),
        (lambda: convert(stock(), k=3), "'k' is not a setting"),
        (lambda: convert(stock(), radius=-1), "radius is -1"),
        (lambda: biased().passes(IDS, branch_layers=3), "branch_layers is 3"),
        (lambda: biased()(IDS, output_attentions=True), "output_attentions"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.slow
def test_a_real_checkpoint(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    source = hub.from_pretrained(Auto, name)
    tokenizer = hub.from_pretrained(transformers.AutoTokenizer, name)
    texts = ["A joy from start to finish.", "Dull."]
    inputs, labels = tokenizer(texts, padding=True, return_tensors="pt"), torch.tensor([1, 0])
    model = convert(source)
    expected, got = (m(**inputs, labels=labels, output_hidden_states=True) for m in (source, model))
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(got.logits, expected.logits, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        got.hidden_states[-1][real], expected.hidden_states[-1][real], atol=1e-4, rtol=0
    )

    got.loss.backward()
    torch.optim.AdamW(parameter_groups(model, lr=1e-5, bias_lr=0.5)).step()
    tuned = model(**inputs, labels=labels)
    assert tuned.loss < got.loss and all(bias.any() for bias in biases(model))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    answers = transformers.pipeline("text-classification", str(tmp_path), device="cpu")(texts)
    scores = tuned.logits.softmax(1).amax(1).tolist()
    assert [answer["score"] for answer in answers] == pytest.approx(scores, abs=1e-5)
