"""The classifier under `Trainer`."""

import copy
import math

import pytest
import torch

from tests.transformer.hf.toy import hf, make_model, make_trainer


def test_accumulating_unequal_batches_gives_the_update_of_the_large_one(tmp_path):
    start = make_model(dropout=0.0, word_dropout=0.0, permutation_spread=0.0)
    steps = []
    for size, accumulated in ((10, 1), (4, 3)):
        model = copy.deepcopy(start)
        make_trainer(
            model,
            tmp_path,
            rows=10,
            optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
            num_train_epochs=1,
            max_grad_norm=0.0,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=accumulated,
        ).train()
        steps.append({k: p - start.get_parameter(k) for k, p in model.named_parameters()})
    assert steps[0]["classifier.weight"].abs().max() > 0.01
    torch.testing.assert_close(*steps, rtol=1e-3, atol=1e-5)


def test_evaluation_with_a_short_last_batch(trained, tmp_path):
    trainer = make_trainer(copy.deepcopy(trained), tmp_path, rows=11, per_device_eval_batch_size=5)
    result = trainer.predict(trainer.train_dataset)
    whole = trained(**trainer.data_collator(trainer.train_dataset))
    assert result.predictions.shape == (11, 3)
    torch.testing.assert_close(torch.tensor(result.predictions), whole.logits)
    assert result.metrics["test_loss"] == pytest.approx(whole.loss.item(), rel=1e-4)


@pytest.mark.parametrize(("steps", "epochs"), [(6, 3), (3, 1)])
def test_the_callback_anneals_every_layer_once_a_whole_epoch(tmp_path, steps, epochs):
    model, callbacks = make_model(n_layers=2), [hf.TemperatureAnnealingCallback()]
    make_trainer(model, tmp_path, rows=16, callbacks=callbacks, max_steps=steps).train()
    temperatures = [layer.self_attn.averaging.generator.temperature for layer in model.layers]
    assert temperatures == pytest.approx([math.exp(-0.03 * epochs)] * 2)


@pytest.mark.parametrize("checkpoint", [2, 3])
def test_a_resumed_run_anneals_as_the_whole_one(tmp_path, checkpoint):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 4}
    temperatures = []
    for resume in (None, str(tmp_path / f"checkpoint-{checkpoint}")):
        model, callbacks = make_model(), [hf.TemperatureAnnealingCallback()]
        make_trainer(model, tmp_path, 16, callbacks=callbacks, **saving).train(resume)
        temperatures.append(model.layers[0].self_attn.averaging.generator.temperature)
    assert temperatures == pytest.approx([math.exp(-0.06)] * 2)


@pytest.mark.parametrize("options", [None, {"use_reentrant": True}])
def test_gradient_checkpointing_reruns_the_layers_for_the_same_update(tmp_path, options):
    start, weights, calls = make_model(n_layers=2), [], []
    for enabled in (False, True):
        model = copy.deepcopy(start)
        for layer in model.layers:
            layer.register_forward_pre_hook(lambda *_, enabled=enabled: calls.append(enabled))
        settings = {"gradient_checkpointing": enabled, "gradient_checkpointing_kwargs": options}
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        make_trainer(model, tmp_path, 8, optimizer, max_steps=1, **settings).train()
        weights.append(dict(model.named_parameters()))
    assert (calls.count(False), calls.count(True)) == (2, 4)
    torch.testing.assert_close(*weights)
