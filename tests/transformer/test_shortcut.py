"""Inference in one call gives what the layer's steps give, and yields to whatever could tell."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bayes_kernels._ops.encoder import cpu
from bayesian_transformer import BayesianEncoderLayer, record_uncertainty
from tests.backends import assert_close_to_oracle
from tests.transformer.test_layer import lengths_mask, set_random_bias

REAL = lengths_mask(37, 37, 9, 0)


@pytest.fixture
def taken(monkeypatch):
    """Gains an item for each call that takes the shortcut."""
    found, run = [], cpu.run
    monkeypatch.delenv("BAYES_KERNELS_BACKEND", raising=False)
    monkeypatch.setattr(cpu, "run", lambda *arguments: found.append(1) or run(*arguments))
    return found


def make(**options):
    layer = BayesianEncoderLayer(24, 2, 40, batch_first=True, **options)
    for weight in layer.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    set_random_bias(layer.self_attn.averaging)
    layer.norm2.eps = 0.1
    with torch.no_grad(), record_uncertainty(layer):
        for _ in range(3):
            layer(torch.randn(60, 5, 24))
    return layer.eval()


@torch.no_grad()
def results(layer, x, **masks):
    with record_uncertainty(layer) as records:
        out = {"hidden_states": layer(x, **masks)} | records[0]
    return out | out.pop("uncertainty") | {"unscored": layer(x, **masks)}


@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"src_key_padding_mask": ~REAL},
        {"src_key_padding_mask": ~REAL, "is_causal": True},
        {"src_mask": torch.ones(37, 37).tril(-9).bool()},
    ],
    ids=lambda x: "+".join(x),
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_first": True, "activation": "gelu"},
        {"bias": False, "use_learned_permutations": False},
    ],
    ids=lambda x: "+".join(x),
)
def test_against_the_reference_in_float64(taken, monkeypatch, options, masks):
    layer, x = make(**options), torch.randn(37, 3, 24).transpose(0, 1)
    if "src_key_padding_mask" in masks:
        x = x.masked_fill(~REAL[..., None], math.nan)
    found = results(layer, x, **masks)
    monkeypatch.setenv("BAYES_KERNELS_BACKEND", "reference")
    plain = results(layer, x, **masks)
    exact = results(copy.deepcopy(layer).double(), x.double(), **masks)
    assert len(taken) == 2 and found.keys() == exact.keys()
    for name in exact:
        assert_close_to_oracle(found[name], exact[name], plain[name], name, 64)


def test_a_hook_on_any_module_is_called_as_often_as_with_gradients(taken):
    layer, x = make(), torch.randn(1, 5, 24)
    for name, module in layer.named_modules():
        seen = []
        with module.register_forward_hook(lambda *_, seen=seen: seen.append(1)):
            with record_uncertainty(layer):
                layer(x)
            expected = len(seen)
            with record_uncertainty(layer), torch.no_grad():
                layer(x)
        assert len(seen) == 2 * expected, name
    assert taken


CHANGES = {
    "MC dropout": lambda layer: layer.dropout.train(),
    "another activation": lambda layer: setattr(layer, "activation", torch.tanh),
    "another norm": lambda layer: setattr(layer, "norm1", nn.Identity()),
    "a bare norm": lambda layer: setattr(
        layer, "norm1", nn.LayerNorm(24, elementwise_affine=False).eval()
    ),
    "a computed weight": lambda layer: nn.utils.parametrizations.weight_norm(layer.linear1),
    "a float64 state": lambda layer: layer.moments.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_takes_its_steps(taken, change):
    layer = make()
    CHANGES[change](layer)
    with torch.no_grad(), record_uncertainty(layer):
        assert layer(torch.randn(1, 5, 24)).isfinite().all()
    assert not taken


@torch.no_grad()
def test_a_mode_sees_the_steps_and_a_wrong_weight_is_named(taken):
    layer, x = make(), torch.randn(1, 5, 24)
    with FlopCounterMode(display=False):
        layer(x)
    layer.linear2.weight = nn.Parameter(torch.ones(24, 39))
    with pytest.raises(ValueError, match="input has shape"):
        layer(x)
    assert not taken


@torch.no_grad()
def test_it_follows_weights_that_change_in_place(taken, monkeypatch):
    layer, x = make(), torch.randn(2, 20, 24)
    layer(x)
    for weight in layer.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    found = layer(x)
    monkeypatch.setenv("BAYES_KERNELS_BACKEND", "reference")
    torch.testing.assert_close(found, layer(x), atol=1e-4, rtol=1e-4)
    assert len(taken) == 2
