"""The drop-in, against PyTorch's layer."""

import inspect
import math

import pytest
import torch
from torch import nn

from bayesian_transformer import (
    BayesianEncoderLayer,
    BayesianExpectationTransformerLayer,
    record_uncertainty,
)

PADDING = torch.arange(9) >= torch.tensor([[9], [4], [7]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(9)
close = {"atol": 1e-5, "rtol": 0}


def source_layer(**options):
    layer = nn.TransformerEncoderLayer(32, 4, 48, **options)
    for parameter in layer.parameters():  # so that a weight that is not copied shows
        parameter.data += 0.1 * torch.randn_like(parameter)
    return layer.eval()


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_signatures_are_those_of_pytorch(method):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(cls, method)).parameters.values()]
        for cls in (BayesianEncoderLayer, nn.TransformerEncoderLayer)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "activation": "gelu"},
        {"batch_first": True, "norm_first": True, "layer_norm_eps": 0.1},
        {"bias": False, "activation": torch.tanh},
        {"activation": nn.PReLU()},
        {"dtype": torch.float64},
    ],
    ids=lambda options: "-".join(options),
)
def test_from_torch_reproduces_outputs_and_gradients(options):
    source = source_layer(**options)
    layer = BayesianEncoderLayer.from_torch(source, k_permutations=3)
    shape = (3, 9, 32) if options.get("batch_first") else (9, 3, 32)
    x = torch.randn(shape, dtype=options.get("dtype"), requires_grad=True)
    per_head = (torch.rand(12, 9, 9) < 0.3).index_fill(2, torch.tensor(0), False)
    additive = torch.randn(3, 9).masked_fill(PADDING, -math.inf).to(x.dtype)
    padding = PADDING if options.get("batch_first") else PADDING.T
    for masks in [
        (),
        (None, PADDING),
        (CAUSAL.isinf(), PADDING),
        (CAUSAL.to(x.dtype), None, True),
        (per_head, PADDING),
        (torch.randn(9, 9, dtype=x.dtype), additive),
    ]:
        ours, theirs = layer(x, *masks), source(x, *masks)
        if len(masks) > 1 and masks[1] is not None:
            theirs = theirs.masked_fill(padding[..., None], 0)
        torch.testing.assert_close(ours, theirs, **close)
        grads = [torch.autograd.grad(out.sin().sum(), x) for out in (ours, theirs)]
        torch.testing.assert_close(*grads, atol=1e-4, rtol=0)
    single = torch.randn(9, 32, dtype=x.dtype)
    masks = (per_head[:4], PADDING[1])
    torch.testing.assert_close(layer(single, *masks)[:4], source(single, *masks)[:4], **close)


def test_from_torch_copies_and_its_passes_learn_to_differ():
    source, x = source_layer(batch_first=True), torch.randn(3, 40, 32)
    before = source(x)
    layer = BayesianEncoderLayer.from_torch(source)
    optimizer = torch.optim.AdamW(layer.parameters())
    spreads = []
    for _ in range(3):
        with record_uncertainty(layer) as records:
            loss = (layer(x) - x.roll(1, 1)).square().mean()
        spreads.append(records[0]["spread"].max())
        loss.backward()
        optimizer.step()
    assert spreads[0] == 0 < spreads[1] < spreads[2]
    assert torch.equal(source(x), before)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|enable_nested_tensor)")
@pytest.mark.parametrize("swapped", [(0,), (1,), (0, 1)])
def test_layers_can_be_swapped_inside_an_encoder_on_its_fast_path(swapped):
    encoder, x = (
        nn.TransformerEncoder(source_layer(batch_first=True), 2).eval(),
        torch.randn(3, 9, 32),
    )
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=PADDING)
        for index in swapped:
            encoder.layers[index] = BayesianEncoderLayer.from_torch(encoder.layers[index])
        with record_uncertainty(encoder) as records:
            torch.testing.assert_close(encoder(x, src_key_padding_mask=PADDING), expected, **close)
    assert len(records) == len(swapped)


def test_a_stack_reports_uncertainty_and_ignores_padding():
    encoder = nn.TransformerEncoder(
        BayesianEncoderLayer(32, 4), 3, enable_nested_tensor=False
    ).eval()
    x = torch.randn(9, 3, 32)
    with record_uncertainty(encoder) as records:
        padded = encoder(x, src_key_padding_mask=PADDING.flip(1))
        alone = encoder(x[2:, 2:])
    assert torch.equal(encoder(x, src_key_padding_mask=PADDING.flip(1)), padded)
    assert len(records) == 6
    torch.testing.assert_close(padded[2:, 2:], alone)
    for in_batch, by_itself in zip(records[:3], records[3:], strict=True):
        assert in_batch["token_uncertainty"].shape == (3, 9)
        torch.testing.assert_close(
            in_batch["uncertainty"]["total"][2:], by_itself["uncertainty"]["total"]
        )


def test_it_is_the_dict_layers_computation():
    layer = BayesianEncoderLayer(32, 4, 128, batch_first=True).eval()
    twin = BayesianExpectationTransformerLayer({"d_model": 32, "n_heads": 4}).eval()
    twin.load_state_dict(layer.state_dict())
    x = torch.randn(3, 9, 32)
    with record_uncertainty(layer) as records:
        hidden = layer(x, src_key_padding_mask=PADDING)
    expected = twin(x, ~PADDING, return_uncertainty=True)
    torch.testing.assert_close({"hidden_states": hidden, **records[0]}, expected, atol=0, rtol=0)


def test_attention_weights_are_those_that_the_step_used():
    layer, x = BayesianEncoderLayer(32, 4, dropout=0.0, batch_first=True), torch.randn(3, 9, 32)
    seen = []
    layer.self_attn.out_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with record_uncertainty(layer, attention_weights=True) as records:
        layer(x, src_key_padding_mask=PADDING, is_causal=True)
    weights = records[0]["attention_weights"]
    values = layer.self_attn.in_proj(x)[..., 64:].view(3, 9, 4, 8).transpose(1, 2)
    torch.testing.assert_close((weights @ values).transpose(1, 2).flatten(2), seen[0])
    assert not weights.triu(1).any()


def test_recording_leaves_a_training_stack_alone():
    layer = BayesianEncoderLayer(32, 4, 48)
    encoder, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(9, 3, 32)
    torch.manual_seed(1)
    expected = encoder(x)
    torch.manual_seed(1)
    with record_uncertainty(encoder):
        assert torch.equal(encoder(x), expected)


def test_a_pytorch_checkpoint_loads():
    source, layer = source_layer(), BayesianEncoderLayer(32, 4, 48)
    assert not layer.load_state_dict(source.state_dict(), strict=False).unexpected_keys
    assert torch.equal(layer.self_attn.in_proj.weight, source.self_attn.in_proj_weight)


@pytest.mark.slow
def test_compiles_whole():
    torch.compiler.reset()
    layer = BayesianEncoderLayer(32, 4, 48, batch_first=True).eval()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for n in (9, 6):
        args = torch.randn(3, n, 32), CAUSAL[:n, :n], PADDING[:, :n]
        torch.testing.assert_close(compiled(*args), layer(*args))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BayesianEncoderLayer(32, 4, activation="swish"), "activation is 'swish'"),
        (lambda: BayesianEncoderLayer(32, 4, radios=2), "did you mean 'radius'"),
        (lambda: BayesianEncoderLayer(32, 4, d_ff=8), "d_ff as dim_feedforward"),
        (lambda: BayesianEncoderLayer.from_torch(nn.ReLU()), "layer is a ReLU"),
        (lambda: record_uncertainty(nn.ReLU()).__enter__(), "no BayesianEncoderLayer"),
        (
            lambda: BayesianEncoderLayer(32, 4)(torch.ones(9, 3, 32), None, PADDING.T),
            r"expected \(3, 9\)",
        ),
        (
            lambda: BayesianEncoderLayer(32, 4)(torch.ones(9, 3, 32), None, PADDING.long()),
            "True ignores",
        ),
        (lambda: BayesianEncoderLayer(32, 4)(torch.ones(9, 3, 32), PADDING), "src_mask has shape"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
