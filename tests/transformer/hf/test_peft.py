"""Adapters from PEFT, with its default targets."""

import copy

import pytest
import torch

from tests.transformer.hf import families, toy
from tests.transformer.hf.toy import hf

peft = pytest.importorskip("peft")

close = torch.testing.assert_close


def base_of(family):
    if family != "ours":
        return hf.convert(families.stock(family), permutation_spread=2)
    model, ids = toy.make_model(vocab_size=30, num_labels=2), torch.randint(1, 30, (20, 9))
    model.fit_pairs(ids)
    model.fit_ngrams(ids, labels=torch.arange(20) % 2)
    return model.eval()


def tuned(base, inputs, **options):
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(**inputs, labels=torch.arange(40) % 2).loss.backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize(
    "family", ["ours", "bert", "distilbert", "roberta", "modernbert", "vit", "whisper", "wav2vec2"]
)
def test_the_adapter_brings_back_the_bias_and_all_that_was_fitted(family, tmp_path):
    base = base_of(family)
    inputs, texts = families.inputs_for(base, 40), base.main_input_name == "input_ids"
    if texts:
        inputs["input_ids"][:, 0] = 2  # a marker
    options = {"task_type": "SEQ_CLS"} if texts else {"modules_to_save": ["classifier"]}
    model = tuned(base, inputs, **options)
    assert any(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    for old, new in zip(base._attentions(), model._attentions(), strict=True):
        assert (new.averaging.scaled_bias() - old.averaging.scaled_bias()).abs().max() > 0.1

    labels = model.predict(**inputs)["probs"].sqrt().multinomial(1)[:, 0]
    model.fit_unfamiliarity(**inputs)
    model.calibrate(**inputs, labels=labels)
    model.fit_review_threshold(**inputs, labels=labels, max_error_rate=0.8)
    model.save_pretrained(tmp_path)
    out = model.predict(**inputs)
    assert {"unfamiliarity", "needs_review"} <= out.keys()
    # As when a base is loaded under a new head, and converted again.
    again = copy.deepcopy(base)
    torch.nn.init.normal_(again._head().weight)
    again._attentions()[0].averaging.eval_key.random_(256)
    loaded = peft.PeftModel.from_pretrained(again, tmp_path)
    close(loaded.predict(**inputs), out)
    assert not texts or loaded.config.marker_token_ids == [2]
    with model.disable_adapter():
        close(model.predict(**inputs), base.predict(**inputs), atol=1e-4, rtol=1e-4)

    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    auto = families.auto_of("bert" if texts else family)
    merged, info = auto.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(info.values())
    close(merged.predict(**inputs)["probs"], out["probs"], atol=1e-4, rtol=0)


def test_several_tasks_keep_their_temperatures(tmp_path):
    tasks = [{"name": name, "kind": "class", "labels": ["a", "b"]} for name in "xy"]
    base = hf.for_tasks(base_of("bert"), tasks)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="SEQ_CLS"))
    model.calibrator[1].temperature.fill_(3)
    model.save_pretrained(tmp_path)
    assert peft.PeftModel.from_pretrained(base, tmp_path).calibrator[1].temperature == 3


@pytest.mark.parametrize(
    "action",
    [
        lambda model: model.fit_ngrams([[4, 5], [4, 5]], labels=[0, 1]),
        lambda model: model.fit_pairs([[4, 5], [4, 5]]),
        lambda model: hf.compress(model.get_base_model()),
        lambda model: hf.for_tasks(model.get_base_model(), []),
    ],
)
def test_what_an_adapter_would_lose_is_refused(action):
    model = peft.get_peft_model(toy.make_model(), peft.LoraConfig(task_type="SEQ_CLS"))
    with pytest.raises(ValueError, match="which an adapter does not save"):
        action(model)


def test_all_linear_leaves_our_own_modules_whole(tmp_path):
    base = base_of("ours")
    inputs = families.inputs_for(base, 40)
    model = tuned(base, inputs, task_type="SEQ_CLS", target_modules="all-linear")
    model.save_pretrained(tmp_path)
    close(peft.PeftModel.from_pretrained(base, tmp_path).predict(**inputs), model.predict(**inputs))


def test_a_stock_models_adapter_is_refused_with_the_cure(tmp_path):
    source = families.stock("bert")
    converted = hf.convert(source)
    peft.get_peft_model(source, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Merge a stock model's adapter before converting"):
        peft.PeftModel.from_pretrained(converted, tmp_path)


@pytest.mark.parametrize("family", ["ours", "roberta"])
def test_predict_does_not_skip_learnt_prompts(family):
    sizes = {"token_dim": 16, "num_attention_heads": 2, "num_layers": 2, "num_virtual_tokens": 2}
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", **sizes)
    with pytest.raises(ValueError, match="the adapter learns prompts"):
        peft.get_peft_model(base_of(family), config).predict([[4, 5]])
