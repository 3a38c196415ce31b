"""Converting encoders of texts, images and audio."""

import json

import pytest
import torch

from tests import hub
from tests.transformer.hf.families import (
    FAMILIES,
    IMAGE,
    TEXT,
    WIDE,
    auto_of,
    biased,
    inputs_for,
    stock,
)
from tests.transformer.hf.toy import hf, transformers
from tests.transformer.test_convert import averagings, biases
from tests.transformer.test_layer import positions_of

families = pytest.mark.parametrize("family", FAMILIES)
close = torch.testing.assert_close


def tiny(kind, auto=transformers.AutoModel, **settings):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


@families
def test_it_starts_with_its_sources_outputs_and_gradients(family):
    source = stock(family)
    model, inputs, labels = hf.convert(source), inputs_for(source), torch.tensor([0, 1, 1])
    expected, got = (x(**inputs, labels=labels) for x in (source, model))
    (expected.loss + got.loss).backward()
    close(got.logits, expected.logits, atol=3e-5, rtol=1e-4)
    for name, weight in source.named_parameters():
        close(model.get_parameter(name).grad, weight.grad, atol=1e-4, rtol=1e-3)
    assert all(x.position_bias.grad.any() for x in averagings(model))
    for found in model.predict(**inputs)["pass_logits"].unbind(1):
        close(found, expected.logits, atol=3e-5, rtol=1e-4)
    assert model._reads_first_token == FAMILIES[family][2]


def by_definition(model, source, inputs, branch_layers):
    """(B, k, C) logits from the stock model in float64, with the bias in plain attention."""
    source.double().load_state_dict(model.state_dict(), strict=False)
    inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    paths = [name.removesuffix(".averaging") for name, x in model.named_modules() if is_ours(x)]
    index = {source.get_submodule(path): at for at, path in enumerate(paths)}

    def attention(module, query, key, value, mask, scaling, **_):
        averaging, (batch, _, n, _) = averagings(model)[index[module]], query.shape
        allowed = torch.ones(batch, 1, n, n, dtype=torch.bool) if mask is None else mask
        slots = positions_of(averaging, n, allowed.any(2)[:, 0])
        offsets = slots[:, :, None, :] - slots[:, :, :, None]
        bias = averaging.scaled_bias().double()[:, offsets.clamp(-2, 2) + 2] * (offsets.abs() <= 2)
        scores = query @ key.mT * scaling + bias.permute(1, 2, 0, 3, 4)
        each = scores.masked_fill(~allowed, -torch.inf).softmax(-1).nan_to_num() @ value
        out = each[chosen] if index[module] >= len(paths) - branch_layers else each.mean(0)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("definition", attention)
    transformers.AttentionMaskInterface.register("definition", transformers.masking_utils.sdpa_mask)
    source.config._attn_implementation = "definition"
    logits = []
    for chosen in range(5):  # noqa: B007
        logits.append(source(**inputs).logits)
    return torch.stack(logits, 1).float()


def is_ours(module):
    return type(module).__name__ == "PermutationAveraging"


@families
@pytest.mark.parametrize("branch_layers", [1, 2])
@torch.no_grad()
def test_each_pass_is_the_stock_model_with_the_bias(family, branch_layers):
    model = biased(family)
    inputs = inputs_for(model)
    expected = by_definition(model, stock(family), inputs, branch_layers)
    assert expected.std(1).mean() > 1e-4
    passes = model.passes(**inputs, branch_layers=branch_layers)["logits"]
    close(passes, expected, atol=3e-5, rtol=1e-4)
    for batch_tokens in (1, 2048):
        out = model.predict(**inputs, branch_layers=branch_layers, batch_tokens=batch_tokens)
        close(out["pass_logits"], expected, atol=3e-5, rtol=1e-4)


@families
def test_all_that_was_fitted_loads_through_the_auto_classes(family, tmp_path):
    model = biased(family)
    inputs = inputs_for(model, 40)
    labels = model.predict(**inputs)["probs"].multinomial(1)[:, 0]
    model.fit_unfamiliarity(**inputs)
    model.calibrate(**inputs, labels=labels)
    model.fit_review_threshold(**inputs, labels=labels, max_error_rate=0.8)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "bayesian-converted"
    loaded, info = auto_of(family).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and type(loaded) is type(model)
    out = loaded.predict(**inputs)
    assert {"unfamiliarity", "needs_review"} <= out.keys()
    close(out, model.predict(**inputs))
    if family != "whisper":  # whose base model has a decoder too
        encoder = transformers.AutoModel.from_pretrained(tmp_path)
        close(biases(encoder), biases(model))


@pytest.mark.parametrize("family", ["roberta", "vit", "wav2vec2"])
@pytest.mark.parametrize("way", ["training", "fitting"])
def test_strange_input_is_unfamiliar(family, way):
    model = biased(family)
    name = model.main_input_name

    def draw(rows, strange=False):
        x = inputs_for(model, rows)[name]
        if name == "input_ids":
            return x % 12 + (15 if strange else 3)
        return x if strange else x.cumsum(-1).div(4).abs()

    assert "unfamiliarity" not in model.predict(draw(2))
    if way == "fitting":
        model.fit_unfamiliarity(draw(400))
    else:
        for _ in range(25):
            model.train()(draw(16))
    state = model._moments().state.clone()
    usual, strange = (model.predict(draw(50, x))["unfamiliarity"] for x in (False, True))
    assert (strange[:, None] > usual).float().mean() > 0.9 and (usual < 1).float().mean() > 0.85
    model.eval()(draw(3))
    assert torch.equal(model._moments().state, state)


def test_the_bias_learns_under_trainers_own_optimiser(tmp_path):
    model = hf.convert(stock("roberta"), permutation_spread=2)
    inputs = inputs_for(model, 16)
    rows = [{name: x[i] for name, x in inputs.items()} | {"labels": i % 2} for i in range(16)]
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=20, **quiet)
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    out = model.predict(**inputs)
    assert min(x.abs().max() for x in biases(model)) > 0.005
    assert out["pass_logits"].std(1).max() > 1e-5 and "unfamiliarity" in out


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_trainer_restores_every_weight_of_a_checkpoint(family, tmp_path):
    saved, model = biased(family), biased(family)
    rows = [{"pixel_values": x, "labels": 0} for x in inputs_for(saved)["pixel_values"]]
    quiet = {"use_cpu": True, "report_to": "none", "max_steps": 1}
    arguments = transformers.TrainingArguments(tmp_path, **quiet)
    transformers.Trainer(saved, arguments, train_dataset=rows).train()
    transformers.Trainer(model, arguments)._load_from_checkpoint(str(tmp_path / "checkpoint-1"))
    close(model.state_dict(), saved.state_dict())


def test_sounds_of_unlike_lengths_and_bad_samples():
    model, sounds = biased("wav2vec2"), [torch.randn(n).numpy() for n in (36, 20, 36)]
    together = model.predict(sounds)["probs"]
    close(together[1:2], model.predict(input_values=sounds[1:2])["probs"])
    with pytest.raises(ValueError, match="attention_mask has 1 rows; expected 3"):
        model.predict(sounds, attention_mask=[[1] * 36])
    with pytest.raises(ValueError, match="input_values holds no array"):
        model.predict(sounds[0])
    with pytest.raises(TypeError, match="input_values is None"):
        model.predict(pixel_values=sounds)


def test_tasks_replace_a_head_of_several_modules(tmp_path):
    model, number = biased("roberta"), {"name": "size", "kind": "number", "labels": []}
    hf.for_tasks(model, [number]).save_pretrained(tmp_path)
    inputs = inputs_for(model)
    close(auto_of("roberta").from_pretrained(tmp_path).predict(**inputs), model.predict(**inputs))


def test_a_decoder_and_its_cross_attention_stay_as_they_are(tmp_path):
    auto = transformers.AutoModelForSpeechSeq2Seq
    source = stock("whisper", auto)
    model, inputs = hf.convert(source), inputs_for(source)
    names = [name for name, x in model.named_modules() if is_ours(x)]
    assert len(names) == 2 and all(".encoder." in name for name in names)
    assert torch.equal(*(x.generate(**inputs, max_new_tokens=5) for x in (source, model)))
    model = biased("whisper", auto)
    model.save_pretrained(tmp_path)
    inputs["decoder_input_ids"] = torch.randint(3, 30, (3, 9))
    passes = auto.from_pretrained(tmp_path).passes(**inputs)["logits"]
    assert passes.shape == (3, 5, 9, 30) and passes.std(1).mean() > 1e-4
    close(passes, model.passes(**inputs)["logits"])


def test_a_family_that_nothing_here_names(tmp_path):
    towers = {"text_config": TEXT | {"eos_token_id": 2}, "vision_config": WIDE | IMAGE}
    source = tiny("clip", **towers)
    inputs = {"input_ids": torch.randint(3, 30, (2, 6)), "pixel_values": torch.randn(3, 3, 8, 8)}
    hf.convert(source).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    found = model(**inputs).logits_per_image
    close(found, source(**inputs).logits_per_image, atol=1e-4, rtol=0)
    found.sum().backward()
    assert averagings(model.vision_model)[0].position_bias.grad.any()
    with pytest.raises(ValueError, match="has only forward"):
        model.passes(**inputs)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_rotary_table_is_not_taken_for_the_batch(rows):
    source, images = tiny("dinov3_vit", **WIDE | IMAGE), torch.randn(rows, 3, 8, 8)
    for found in hf.convert(source).passes(images)["last_hidden_state"].unbind(1):
        close(found, source(images).last_hidden_state)


def test_rotary_tables_are_not_rounded_with_the_weights(tmp_path):
    stock("modernbert").save_pretrained(tmp_path)
    source = auto_of("modernbert").from_pretrained(tmp_path, dtype=torch.bfloat16)
    model = hf.convert(source)
    for name, table in source.named_buffers():
        close(model.get_buffer(name), table, atol=0, rtol=0)


def test_a_head_that_makes_its_encoder_through_an_auto_class():
    settings = {"num_key_value_heads": 1, "head_dim": 8, "use_bidirectional_attention": True}
    source = tiny("gemma3_text", auto_of("bert"), **TEXT | settings)
    inputs = inputs_for(source)
    for found in hf.convert(source).predict(**inputs)["pass_logits"].unbind(1):
        close(found, source(**inputs).logits)


def test_a_converted_config_makes_a_new_model():
    model = auto_of("vit").from_config(biased("vit").config)
    assert len(biases(model)) == 2


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", {"n_embd": 8, "n_head": 2, "n_layer": 1, "vocab_size": 9}, "is a decoder"),
        ("resnet", {"depths": [1], "hidden_sizes": [8]}, "no attention that goes through"),
        ("t5", {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 9}, "interface|of its own"),
        ("deberta-v2", TEXT, "no attention that goes through"),
    ],
)
def test_what_cannot_convert_is_refused_with_the_reason(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        hf.convert(tiny(kind, **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("facebook/dinov2-small", {"pixel_values": (2, 3, 56, 56)}),
        ("openai/whisper-tiny", {"input_features": (1, 80, 3000)}),
    ],
)
@torch.no_grad()
def test_real_weights(name, inputs, tmp_path):
    auto = auto_of("dinov2" if "dino" in name else "whisper")
    source = hub.from_pretrained(auto, name)
    inputs = {key: torch.randn(shape) for key, shape in inputs.items()}
    hf.convert(source).save_pretrained(tmp_path)
    model = auto.from_pretrained(tmp_path)
    expected, got = (x(**inputs, output_hidden_states=True) for x in (source, model))
    close(got.hidden_states[-1], expected.hidden_states[-1], atol=5e-3, rtol=1e-3)
    close(model.predict(**inputs)["logits"], expected.logits, atol=1e-3, rtol=0)
