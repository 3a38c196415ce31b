"""The layer's fused stages and skipped padding change no result, and yield to its modules."""

import copy
import math

import pytest
import torch
from torch import nn

from bayes_kernels._ops.linear import cpu as linear_cpu
from bayes_kernels._ops.linear import tokens
from bayes_kernels._tools.bench.case import Settings
from bayesian_transformer import BayesianEncoderLayer
from bayesian_transformer._tools import padded_suite
from tests.calls import calls
from tests.transformer.test_layer import gradients, lengths_mask, make_layer, positions_of

MASK = lengths_mask(12, 12, 3, 0)
MODULES = ["self_attn.in_proj", "self_attn.out_proj", "linear1", "linear2", "norm1", "norm2"]


def watched(layer):
    """A twin that calls each module on every token."""
    twin = copy.deepcopy(layer)
    for name in MODULES:
        twin.get_submodule(name).register_forward_hook(lambda *_: None)
    return twin


def nan_padded():
    return torch.randn(3, 12, 32).masked_fill(~MASK[..., None], math.nan)


@pytest.mark.parametrize("largest", [2**18, 32 * 96, 0], ids=["fused", "half", "around"])
def test_every_route_gives_the_results_of_the_modules(monkeypatch, largest):
    monkeypatch.setattr(linear_cpu, "LARGEST_NARROW_WEIGHT", largest)
    monkeypatch.setattr(linear_cpu, "beats_pytorch_when_wide", lambda: False)
    layer, x, found = make_layer(dropout=0.0), nan_padded(), []
    for one in (layer, watched(layer)):
        torch.manual_seed(1)
        out = one(x, MASK, True, True, True)
        found.append((out, gradients(one, x, lambda x, one=one: one(x, MASK, True))))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)
    for name in ("hidden_states", "features", "token_uncertainty"):
        assert not found[0][0][name][~MASK].any()


@pytest.mark.parametrize(
    "options", [{"norm_first": True}, {"activation": torch.sigmoid}], ids=lambda x: next(iter(x))
)
def test_other_architectures_ignore_what_padding_holds(options):
    layer = BayesianEncoderLayer(32, 4, 48, batch_first=True, **options)
    out = layer(nan_padded(), None, ~MASK)
    out.sin().sum().backward()
    assert not out[~MASK].any()
    assert all(p.grad.isfinite().all() for p in layer.parameters() if p.grad is not None)


def test_padding_skips_the_linear_modules_that_cannot_be_fused(monkeypatch):
    rows, linear = [], nn.functional.linear

    def spy(x, *rest):
        rows.append(x.shape[:-1].numel())
        return linear(x, *rest)

    monkeypatch.setattr(nn.functional, "linear", spy)
    monkeypatch.setenv("BAYES_KERNELS_BACKEND", "pytorch")
    make_layer()(torch.randn(3, 12, 32), MASK)
    assert rows == [MASK.sum()] * 4


@pytest.mark.parametrize("name", [*MODULES, "dropout"])
@pytest.mark.parametrize("change", ["hook", "backward hook", "global hook", "wrapper", "patch"])
def test_a_changed_module_is_called_on_the_whole_batch(name, change):
    layer, shapes = make_layer(), []
    module = layer.get_submodule(name)

    def note(x):
        shapes.append(x.shape[:2])
        return x

    class Wrapper(nn.Module):
        def forward(self, x):
            return note(module(x))

    def hook(called, _, out):
        if called is module:
            note(out[0] if isinstance(out, tuple) else out)

    handle = None
    if change == "hook":
        module.register_forward_hook(hook)
    elif change == "backward hook":
        module.register_full_backward_hook(hook)
    elif change == "global hook":
        handle = nn.modules.module.register_module_forward_hook(hook)
    elif change == "wrapper":
        layer.set_submodule(name, Wrapper())
    else:
        module.forward = lambda x: note(type(module).forward(module, x))
    try:
        layer(torch.randn(3, 12, 32, requires_grad=True), MASK)["hidden_states"].sum().backward()
    finally:
        if handle:
            handle.remove()
    assert shapes == [(3, 12)] * (3 if name == "dropout" else 1)


def test_the_dropout_module_sets_the_rate_and_the_mode():
    layer, x = make_layer().eval(), torch.randn(1, 4, 32)
    layer.dropout.p, still = 1.0, layer(x)["hidden_states"]
    assert torch.equal(layer(x)["hidden_states"], still)
    layer.dropout.train()  # as for Monte Carlo dropout
    torch.testing.assert_close(layer(x)["hidden_states"], layer.norm2(layer.norm1(x)))


def test_norms_may_stay_in_fp32_beside_16_bit_weights():
    layer, x = make_layer().eval(), nan_padded()
    expected = layer(x, MASK)["hidden_states"]
    for module in layer.bfloat16().modules():
        if isinstance(module, nn.LayerNorm):
            module.float()
    torch.testing.assert_close(
        layer(x.bfloat16(), MASK)["hidden_states"].float(), expected, atol=0.1, rtol=0
    )


def test_a_parametrised_weight_is_used_and_trained():
    layer, twin = make_layer().eval(), make_layer().eval()
    twin.load_state_dict(layer.state_dict())
    nn.utils.parametrizations.weight_norm(layer.linear1)
    x = torch.randn(3, 12, 32)
    out = layer(x, MASK)["hidden_states"]
    torch.testing.assert_close(out, twin(x, MASK)["hidden_states"])
    out.sin().sum().backward()
    assert all(p.grad.any() for p in layer.linear1.parameters())


def test_vmap_over_masks_needs_no_gathering():
    layer, x = make_layer().eval().double(), torch.randn(3, 12, 32).double()
    mapped = torch.func.vmap(lambda x, mask: layer(x[None], mask[None])["hidden_states"][0])
    torch.testing.assert_close(mapped(x, MASK), layer(x, MASK)["hidden_states"])


@pytest.mark.parametrize("n", [31, 32, 45])
def test_uncertainty_is_the_same_without_gradients(n):
    layer, x, mask = make_layer().eval(), torch.randn(3, n, 32), lengths_mask(n, n, 9, 0)
    expected = layer(x, mask, True)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x, mask, True), expected)


@pytest.mark.parametrize("mask", [None, MASK], ids=["full", "padded"])
@pytest.mark.parametrize("uncertainty", [False, True])
@torch.no_grad()
def test_a_large_batch_runs_in_pieces(monkeypatch, mask, uncertainty):
    layer, x = make_layer().eval(), torch.randn(3, 12, 32)
    expected = layer(x, mask, uncertainty)
    monkeypatch.setattr(tokens, "MOST_ELEMENTS", 12 * 128)
    torch.testing.assert_close(layer(x, mask, uncertainty), expected)
    assert "aten::cat" in calls(lambda: layer(x, mask))
    assert layer(x, mask, return_features=True)["features"].shape == (3, 12, 128)


def test_the_orders_of_eval_follow_every_change():
    averaging = make_layer().eval().self_attn.averaging
    first = positions_of(averaging, 8)
    averaging.eval_key.data[0] += 1
    assert not torch.equal(positions_of(averaging, 8), first)
    averaging.generator.logits.data.view(5, 8, 8).copy_(torch.eye(8).flip(0))
    assert positions_of(averaging, 8).tolist() == [list(range(7, -1, -1))] * 5


def test_a_hook_keeps_the_output_that_it_was_given():
    layer, seen = make_layer(), []
    layer.linear1.register_forward_hook(lambda module, args, out: seen.append(out))
    with torch.no_grad():
        layer(torch.randn(3, 12, 32))
    assert seen[0].min() < 0


@pytest.mark.filterwarnings("ignore:.*quantiz.*deprecated")
@pytest.mark.parametrize("mask", [None, MASK], ids=["full", "padded"])
def test_int8_inference(mask):
    layer, x = make_layer().eval(), torch.randn(3, 12, 32) if mask is None else nan_padded()
    int8 = torch.ao.quantization.quantize_dynamic(layer, {nn.Linear})
    assert all(int8.get_submodule(name).weight().dtype == torch.qint8 for name in MODULES[:4])
    with torch.no_grad():
        exact, rounded = layer(x, mask, True), int8(x, mask, True)
    assert 0 < (rounded["hidden_states"] - exact["hidden_states"]).abs().max() < 0.06
    torch.testing.assert_close(rounded["uncertainty"], exact["uncertainty"], atol=0, rtol=0.05)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_padded_benchmark_gives_its_baselines_the_same_samples():
    inference, *training = (case.prepare() for case in padded_suite.cases(Settings(batch=9, n=150)))
    assert inference.notes["padding"] == "48%"
    for work in (inference, *training):
        assert work.check() < 1e-4
    for work in training:
        assert all(run()[0].shape[1] == 150 for run in work.baselines.values())
    (whole,), (nested,), parts, _ = (run() for run in inference.baselines.values())
    firsts = [torch.cat([x[:, 0, 0] for x in out]).sort().values for out in ([whole], parts)]
    torch.testing.assert_close(*firsts)
    torch.testing.assert_close(nested[:, 0], whole[:, 0])
