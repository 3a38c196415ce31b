"""The layer's scores after ordinary training, and the running state behind them."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bayes_kernels._private import Moments
from bayesian_transformer import BayesianEncoderLayer, parameter_groups, record_uncertainty
from tests.calls import calls
from tests.transformer.test_layer import lengths_mask, make_layer, used


def moments(layer):
    return Moments.of(layer.moments.state, layer.config.d_model)


def still_layer():
    """Its output in training depends on its input alone."""
    return make_layer(False, dropout=0.0, permutation_spread=0.0)


def familiar(count, n=8):
    """Tokens from a space of 4 dimensions."""
    basis = torch.randn(4, 32, generator=torch.Generator().manual_seed(7))
    return torch.randn(count, n, 4) @ basis / 2


@pytest.mark.parametrize("training", [False, True])
def test_a_layer_that_has_seen_nothing_gives_every_sample_one_score(training):
    out = make_layer().train(training)(torch.randn(5, 9, 32), return_uncertainty=True)
    for x in (out["uncertainty"]["total"], out["epistemic_uncertainty"], out["token_uncertainty"]):
        assert not x.any()
    assert out["aleatoric_uncertainty"].unique().tolist() == pytest.approx([math.log(2)])


@pytest.mark.parametrize("batch", [1, 16])
def test_training_data_rarely_scores_above_1_and_strange_data_does(batch):
    layer = still_layer()
    with torch.no_grad():
        for _ in range(250):
            layer(familiar(batch))
        usual, strange = (
            layer.eval()(x, return_uncertainty=True)
            for x in (familiar(400), torch.randn(50, 8, 32))
        )
    for name in ("epistemic_uncertainty", "token_uncertainty"):
        assert (usual[name] > 1).float().mean() < 0.05 and usual[name].median() > 0.5
        assert (strange[name] > 1).float().mean() > 0.95
    assert torch.equal(usual["uncertainty"]["total"], usual["epistemic_uncertainty"])


def test_a_head_that_no_loss_has_trained_stays_out_of_the_scores():
    layer = make_layer()
    for weight in layer.parameters():  # as nn.Transformer does
        if weight.dim() == 2:
            nn.init.xavier_uniform_(weight)
    for _ in range(3):
        out = layer(familiar(8), return_uncertainty=True)
    assert out["aleatoric_uncertainty"].std() > 0
    assert torch.equal(out["uncertainty"]["total"], out["epistemic_uncertainty"])


def test_padding_and_bad_batches_are_not_counted():
    plain, x = still_layer(), familiar(6)
    other, real = copy.deepcopy(plain), lengths_mask(11, *[8] * 6, 0)
    padded = torch.full((7, 11, 32), math.nan)
    padded[:6, :8] = x
    for _ in range(2):
        plain(x)
        other(padded, real)
        for bad in (math.nan, math.inf):
            other(x.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(bad)))
        other(padded, torch.zeros_like(real))
        other(x[:0])
    torch.testing.assert_close(moments(other)[1:4], moments(plain)[1:4])
    torch.testing.assert_close(moments(other).levels, moments(plain).levels, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("compiled", ["no", "inside", "outside"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_counts_once(reentrant, compiled):
    torch.compiler.reset()
    layer, x = BayesianEncoderLayer(32, 4, 32, batch_first=True), familiar(3).requires_grad_()
    inner = torch.compile(layer, backend="aot_eager") if compiled == "inside" else layer

    def run(x):
        return checkpoint(inner, x, use_reentrant=reentrant)

    (torch.compile(run, backend="aot_eager") if compiled == "outside" else run)(x).sum().backward()
    assert moments(layer).counts.tolist() == [3, 24]


def test_two_forward_passes_share_one_backward_pass():
    layer = used(make_layer())
    outs = [layer(familiar(4), return_uncertainty=True) for _ in range(2)]
    sum(
        out["hidden_states"].sin().sum() + out["aleatoric_uncertainty"].sum() for out in outs
    ).backward()
    assert layer.linear1.weight.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_model_keeps_its_sums_in_fp32(dtype):
    layer = used(still_layer())
    before = layer.moments.state.clone()
    assert torch.equal(layer.to(dtype).moments.state, before)
    out = layer(familiar(4).to(dtype), return_uncertainty=True)
    assert out["uncertainty"]["total"].dtype == layer.moments.state.dtype == torch.float32
    layer.load_state_dict(
        {k: x.to(dtype) if x.is_floating_point() else x for k, x in layer.state_dict().items()},
        assign=True,
    )
    assert layer.moments.state.dtype == torch.float32


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_large_mean_changes_no_score(backend, monkeypatch):
    monkeypatch.setenv("BAYES_KERNELS_BACKEND", backend)
    near, batches, scores = still_layer(), [familiar(16) for _ in range(30)], []
    far = copy.deepcopy(near)
    nn.init.constant_(far.norm2.bias, 1000.0)
    for layer in (near, far):
        with torch.no_grad():
            scores.append([layer(x, None, True) for x in batches][-1]["epistemic_uncertainty"])
    torch.testing.assert_close(*scores, atol=0.01, rtol=0)


def test_eval_leaves_the_state_alone():
    layer = used(make_layer()).eval()
    before = copy.deepcopy(layer.state_dict())
    layer(familiar(4), None, True, True)["hidden_states"].sum().backward()
    torch.testing.assert_close(layer.state_dict(), before, atol=0, rtol=0)


def test_compiled_training_keeps_the_same_state():
    torch.compiler.reset()
    eager = used(still_layer())
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for n in (8, 11):
        x, real = familiar(3, n), lengths_mask(n, n, 2, 5)
        torch.testing.assert_close(compiled(x, real, True), eager(x, real, True))
    torch.testing.assert_close(twin.moments.state, eager.moments.state)


def test_per_sample_gradients_work_in_training_and_count_nothing():
    layer = still_layer()

    def loss(params, x):
        return torch.func.functional_call(layer, params, (x[None],))["hidden_states"].sin().sum()

    batched = torch.func.vmap(torch.func.grad(loss), (None, 0), randomness="same")
    assert batched(dict(layer.named_parameters()), familiar(3))["linear1.bias"].any()
    assert not layer.moments.state.any()


def test_the_state_and_the_scores_read_no_value_on_the_host():
    """A meta tensor has none to read. This is the route that a GPU takes."""
    from bayes_kernels._private import Batch, distance_scores, observe

    x, real = (
        torch.empty(3, 9, 32, device="meta"),
        torch.empty(3, 9, dtype=torch.bool, device="meta"),
    )
    batch = Batch(make_layer().moments.state.to("meta"), x, real, x[:, 0, 0], x[..., 0])
    assert distance_scores(batch).token_total.shape == (3, 9)
    assert "aten::linalg_cholesky_ex" in calls(lambda: observe(batch))


@pytest.mark.gpu
def test_a_cuda_graph_keeps_the_state():
    from bayes_kernels._private import Batch, observe

    state, x = make_layer().moments.state.cuda(), familiar(16).cuda()
    eager, graph = state.clone(), torch.cuda.CUDAGraph()
    for _ in range(3):
        observe(Batch(eager, x, None, None, None))
    with torch.cuda.graph(graph):
        observe(Batch(state, x, None, None, None))
    for _ in range(3):
        graph.replay()
    torch.testing.assert_close(state, eager)


@pytest.mark.parametrize("width", [384, 768])
def test_a_default_layer_is_within_3_percent_of_pytorchs_size(width):
    with torch.device("meta"):
        kinds = (BayesianEncoderLayer, nn.TransformerEncoderLayer)
        ours, theirs = (sum(p.numel() for p in x(width, 12, 4 * width).parameters()) for x in kinds)
    assert ours <= 1.03 * theirs


def test_a_wider_head_loads_into_weights_that_an_optimiser_holds():
    source, layer, x = used(make_layer(loss_head_width=20)).eval(), make_layer(), familiar(3)
    held = list(layer.parameters())
    earlier = layer(x, None, True)
    layer.eval().load_state_dict(source.state_dict())
    (layer(x, None, True)["aleatoric_uncertainty"] + earlier["spread"].detach()).sum().backward()
    torch.testing.assert_close(layer(x, None, True), source(x, None, True))
    assert layer.config == source.config
    assert all(a is b for a, b in zip(held, layer.parameters(), strict=True))


def test_the_drop_in_records_its_passes():
    layer, x = BayesianEncoderLayer(32, 4, 128, n_positions=8).eval(), familiar(3)
    twin = make_layer().eval()
    twin.load_state_dict(layer.state_dict())
    with record_uncertainty(layer, passes=True) as records:
        layer(x.transpose(0, 1))
    torch.testing.assert_close(records[0]["passes"], twin(x, return_passes=True)["passes"])


@pytest.mark.parametrize(
    ("optimizer", "of_bias", "of_logits"),
    [
        (lambda layer: torch.optim.AdamW(layer.parameters()), 0.032, 0.064),
        (lambda layer: torch.optim.AdamW(parameter_groups(layer)), 0.02, 0.1),
    ],
    ids=["plain", "groups"],
)
def test_the_bias_and_the_orders_take_steps_of_a_useful_size(optimizer, of_bias, of_logits):
    layer, x = make_layer(), familiar(8)
    averaging = layer.self_attn.averaging
    before = averaging.scaled_bias(), averaging.generator.scores()
    (layer(x)["hidden_states"] - x.roll(3, 1)).square().mean().backward()
    optimizer(layer).step()
    after = averaging.scaled_bias(), averaging.generator.scores()
    steps = [(a - b).abs().max().item() for a, b in zip(after, before, strict=True)]
    assert steps == pytest.approx([of_bias, of_logits], rel=0.02)


def test_sgd_moves_the_values_by_its_own_rate():
    layer = make_layer().eval().double()
    averaging, x = layer.self_attn.averaging, familiar(4).double()

    def loss():
        return layer(x)["hidden_states"].sin().sum()

    before, bias = loss(), averaging.scaled_bias().detach()
    before.backward()
    torch.optim.SGD([averaging.position_bias], 1e-4).step()
    step = averaging.scaled_bias() - bias
    assert (before - loss()).item() == pytest.approx(step.square().sum().item() / 1e-4, rel=1e-2)


def test_a_stock_optimiser_finds_a_far_neighbour():
    layer = make_layer(n_heads=1, dropout=0.0)
    attention = layer.self_attn
    for weight in (attention.in_proj.weight[64:], attention.out_proj.weight):
        nn.init.eye_(weight.detach())
    optimizer = torch.optim.AdamW(layer.parameters())
    for _ in range(250):
        x = torch.randn(8, 12, 32)
        optimizer.zero_grad()
        (layer(x)["hidden_states"] - x.roll(4, 1))[:, 4:].square().mean().backward()
        optimizer.step()
    bias = layer.self_attn.averaging.scaled_bias()[0]
    assert bias.argmax() == 8 - 4 and bias.max() > 3
