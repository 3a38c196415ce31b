"""The layer: its contract, and the faults of the method's first implementation."""

import copy
import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bayesian_transformer import BayesianExpectationTransformerLayer, BayesianLayerConfig
from bayesian_transformer._layers.averaging import BIAS_UNIT
from bayesian_transformer._layers.config import Wanted
from bayesian_transformer._layers.masks import Masks
from tests.kernels.attention import oracle

both_kinds = pytest.mark.parametrize("learned", [False, True], ids=["sampled", "learned"])


def make_layer(learned=True, **config):
    base = {"d_model": 32, "n_heads": 4, "n_positions": 8, "use_learned_permutations": learned}
    return BayesianExpectationTransformerLayer(base | config)


def set_random_bias(averaging, std=2):
    nn.init.normal_(averaging.position_bias, std=std / BIAS_UNIT)


def used(layer):
    """As after some training: with running moments, and heads that count."""
    for head in (layer.statistics, layer.token_head):
        for weight in head.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
    training, d = layer.training, layer.config.d_model
    with torch.no_grad():
        for _ in range(3):
            layer.train()._run(torch.randn(4 * d, 5, d), Masks(), Wanted(uncertainty=True))
    return layer.train(training)


def lengths_mask(n, *lengths):
    return torch.arange(n) < torch.tensor(lengths)[:, None]


def positions_of(averaging, n, real=None):
    """(k, n), or (k, B, n) with a mask."""
    positions = averaging.draw(1 if real is None else len(real), n, Masks(real=real)).positions
    return positions[:, 0] if real is None else positions


def gradients(layer, x, call):
    layer.zero_grad()
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    out = call(x)
    hidden = out["hidden_states"]
    estimates = out["aleatoric_uncertainty"].sum() + out["token_aleatoric"].sum()
    (hidden.sin().sum() + estimates).backward()
    return {"x": x.grad} | {name: p.grad for name, p in layer.named_parameters()}


def test_outputs_have_the_documented_shapes():
    config = {"d_model": 128, "n_heads": 4, "vocab_size": 30522, "k_permutations": 5}
    layer = BayesianExpectationTransformerLayer(config | {"dropout": 0.2})
    x = torch.randn(8, 64, 128)
    assert layer(x).keys() == {"hidden_states"}
    out = layer(x, return_uncertainty=True, return_passes=True, return_features=True)
    parts = out.pop("uncertainty")
    assert {name: tuple(value.shape) for name, value in out.items()} == {
        "hidden_states": (8, 64, 128),
        "features": (8, 64, 512),
        "passes": (8, 5, 64, 128),
        "pass_features": (8, 5, 64, 512),
        "epistemic_uncertainty": (8,),
        "aleatoric_uncertainty": (8,),
        "spread": (8,),
        "token_uncertainty": (8, 64),
        "token_aleatoric": (8, 64),
        "token_spread": (8, 64),
    }
    assert {name: x.shape for name, x in parts.items()} == dict.fromkeys(
        ("total", "epistemic", "aleatoric"), (8,)
    )


@both_kinds
def test_layer_is_the_definition(learned):
    layer, x = make_layer(learned).eval(), torch.randn(2, 19, 32)
    set_random_bias(layer.self_attn.averaging)
    positions = positions_of(layer.self_attn.averaging, 19)
    exact = copy.deepcopy(layer).double()
    qkv = exact.self_attn.in_proj(x.double()).view(2, 19, 3, 4, 8).permute(2, 0, 3, 1, 4)
    passes = oracle.passes(*qkv, positions, exact.self_attn.averaging.scaled_bias())
    passes = passes.transpose(2, 3).flatten(3)

    def rest(attended):
        middle = exact.norm1(x + exact.self_attn.out_proj(attended))
        return exact.norm2(middle + exact.linear2(exact.linear1(middle).relu())).float()

    for return_passes in (False, True):
        out = layer(x, return_uncertainty=True, return_passes=return_passes)
        torch.testing.assert_close(out["hidden_states"], rest(passes.mean(0)))
        variance = passes.var(0, correction=0).float()
        torch.testing.assert_close(out["token_spread"], variance.mean(2))
        torch.testing.assert_close(out["spread"], variance.mean((1, 2)))
    torch.testing.assert_close(out["passes"], rest(passes).transpose(0, 1))


@both_kinds
def test_passes_differ_and_uncertainty_depends_on_the_input(learned):
    out = used(make_layer(learned, n_positions=64)).eval()(torch.randn(6, 64, 32), None, True, True)
    assert (out["passes"][:, 1:] - out["passes"][:, :1]).abs().amax((0, 2, 3)).min() > 0.1
    for value in out["uncertainty"].values():
        assert value.min() > 0
        assert value.std() > 0.01 * value.mean()


@both_kinds
@pytest.mark.parametrize("options", [{"k_permutations": 1}, {"permutation_spread": 0}], ids=str)
def test_zero_variance_has_finite_gradients(learned, options):
    layer, x = used(make_layer(learned, **options)), torch.randn(2, 12, 32)
    assert not layer(x, return_uncertainty=True)["spread"].any()
    grads = gradients(layer, x, lambda x: layer(x, return_uncertainty=True))
    assert all(grad.isfinite().all() for grad in grads.values())


@pytest.mark.parametrize("training", [False, True])
def test_asking_for_uncertainty_leaves_hidden_states_alone(training):
    layer, x = make_layer().train(training), torch.randn(2, 12, 32)
    results = []
    for asked in (False, True):
        torch.manual_seed(3)
        results.append(layer(x, return_uncertainty=asked)["hidden_states"])
    assert torch.equal(*results)


@both_kinds
@pytest.mark.parametrize("spread", [0.5, math.inf])
@pytest.mark.parametrize("side", ["right", "left", "scattered"])
def test_a_sample_ignores_its_batch_and_its_padding(learned, spread, side):
    layer = used(make_layer(learned, permutation_spread=spread)).eval()
    sample = torch.randn(1, 13, 32)
    alone = layer(sample, return_uncertainty=True)
    where = {"right": torch.arange(13), "left": torch.arange(17, 30)}.get(side)
    where = torch.randperm(30)[:13].sort().values if where is None else where
    x, mask = torch.randn(3, 30, 32), lengths_mask(30, 30, 0, 0)
    x[1], mask[1, where] = math.nan, True
    x[1, where] = sample[0]
    padded = layer(x, mask, return_uncertainty=True)
    for name in ("hidden_states", "token_uncertainty", "token_aleatoric", "token_spread"):
        torch.testing.assert_close(padded[name][1, where], alone[name][0])
        assert padded[name].isfinite().all()
    for name, value in alone["uncertainty"].items():
        torch.testing.assert_close(padded["uncertainty"][name][1], value[0])
        assert padded["uncertainty"][name].isfinite().all()


def test_padding_changes_no_gradient():
    layer, x = used(make_layer(dropout=0.0)), torch.randn(2, 20, 32)
    mask = lengths_mask(20, 11, 11)

    def padded(x):
        out = layer(torch.where(mask[..., None], x, math.nan), mask, return_uncertainty=True)
        return out | {"hidden_states": out["hidden_states"][:, :11]}

    short = gradients(layer, x, lambda x: layer(x[:, :11], return_uncertainty=True))
    torch.testing.assert_close(gradients(layer, x, padded), short, atol=1e-4, rtol=1e-4)


def test_every_spelling_of_padding_agrees():
    layer, x = used(make_layer()).eval(), torch.randn(3, 10, 32)
    mask = lengths_mask(10, 10, 4, 7).flip(1)
    keys = mask[:, None, None]
    additive = [torch.where(keys, 0, low) for low in (-math.inf, -1e4, torch.finfo().min)]
    expected = layer(x, mask, return_uncertainty=True)
    pairs = keys.expand(3, 4, 1, 10), keys & keys.mT
    shapes = (mask, mask[:, None], keys, *pairs, pairs[1][:, 0])
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.float32)
    spellings = [x.to(dtype) for x in shapes for dtype in dtypes]
    x = x.masked_fill(~mask[..., None], math.nan)
    for other in (*spellings, *additive, additive[1] + additive[1].mT):
        torch.testing.assert_close(layer(x, other, return_uncertainty=True), expected)


def test_padding_inside_a_causal_mask_is_padding_and_a_token_that_only_reads_is_not():
    layer, x, real = used(make_layer()).eval(), torch.randn(1, 10, 32), lengths_mask(10, 6)
    causal = torch.ones(1, 10, 10).tril().bool()
    padded, short = layer(x, causal & real & real.T, True), layer(x[:, :6], causal[:, :6, :6], True)
    torch.testing.assert_close(padded["uncertainty"], short["uncertainty"])
    assert layer(x, real.expand(1, 10, 10))["hidden_states"].any(2).all()


def test_a_traced_layer_refuses_an_additive_mask_without_reading_it():
    torch.compiler.reset()
    compiled = torch.compile(make_layer().eval(), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="mask holds a negative number"):
        compiled(torch.randn(1, 4, 32), torch.tensor([[0, 0, -10000, -10000]]))


def test_causal_masks_leak_no_later_content():
    layer, x = make_layer().eval(), torch.randn(2, 10, 32)
    changed = torch.cat([x[:, :6], torch.randn(2, 4, 32)], dim=1)
    causal = torch.ones(1, 10, 10).tril()
    expected = layer(x, causal.bool())["hidden_states"][:, :6]
    for mask in (causal, causal.long(), causal.log().double(), causal.bool().expand(2, 4, 10, 10)):
        torch.testing.assert_close(layer(changed, mask)["hidden_states"][:, :6], expected)


@both_kinds
def test_checkpointing_gives_the_same_gradients(learned):
    layer, x, mask = used(make_layer(learned)), torch.randn(2, 20, 32), lengths_mask(20, 20, 9)
    expected = gradients(layer, x, lambda x: layer(x, mask, True))
    assert all(grad.any() for grad in expected.values())

    names = ("hidden_states", "aleatoric_uncertainty", "token_aleatoric")

    def as_tensors(x):
        out = layer(x, mask, True)
        return tuple(out[name] for name in names)

    def reentrant(x):
        return dict(zip(names, checkpoint(as_tensors, x, use_reentrant=True), strict=True))

    recommended = gradients(
        layer, x, lambda x: checkpoint(layer, x, mask, True, use_reentrant=False)
    )
    torch.testing.assert_close(recommended, expected, atol=0, rtol=0)
    torch.testing.assert_close(gradients(layer, x, reentrant), expected)
    with pytest.raises(RuntimeError, match="Pass use_reentrant=False"):
        gradients(
            layer,
            x,
            lambda x: checkpoint(lambda y: layer(2 * y, mask, True), x, use_reentrant=True),
        )
    with torch.no_grad():
        assert not layer(x.requires_grad_())["hidden_states"].requires_grad


def test_spread_of_the_mean_falls_as_the_root_of_k():
    x, ks, spreads = torch.randn(1, 32, 32), torch.tensor([1, 4, 16, 64]), []
    for k in ks.tolist():
        torch.manual_seed(0)
        layer = make_layer(False, k_permutations=k, permutation_spread=math.inf, dropout=0.0)
        with torch.no_grad():
            draws = torch.stack([layer(x)["hidden_states"] for _ in range(40)])
        spreads.append(draws.var(0).mean().sqrt())
    slopes = torch.stack(spreads).log().diff() / ks.log().diff()
    assert slopes.tolist() == pytest.approx([-0.5] * 3, abs=0.05)


def test_training_draws_afresh_and_eval_does_not():
    layer, x = make_layer(dropout=0.0), torch.randn(1, 24, 32)
    assert not torch.equal(layer(x)["hidden_states"], layer(x)["hidden_states"])
    state = torch.get_rng_state()
    assert torch.equal(layer.eval()(x)["hidden_states"], layer(x)["hidden_states"])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (1, 1)], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_tiny_inputs(shape, training):
    for mask in (None, torch.ones(shape)):
        out = make_layer().train(training)(torch.randn(*shape, 32), mask, True)
        assert out["hidden_states"].shape == (*shape, 32)
        assert out["uncertainty"]["total"].isfinite().tolist() == [True] * shape[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_precisions(dtype):
    layer, x, mask = used(make_layer()).eval(), torch.randn(2, 12, 32), lengths_mask(12, 12, 5)
    expected = layer(x, mask, True)
    options = {"atol": 0.1, "rtol": 0, "check_dtype": False}
    if dtype != torch.float64:
        with torch.autocast("cpu", dtype):
            torch.testing.assert_close(layer(x, mask, True), expected, **options)
    torch.testing.assert_close(layer.to(dtype)(x.to(dtype), mask, True), expected, **options)
    grads = gradients(layer.train(), x.to(dtype), lambda x: layer(x, mask, True))
    assert all(grad.isfinite().all() for grad in grads.values())


@both_kinds
def test_compile_and_export_equal_eager(learned):
    torch.compiler.reset()
    layer = used(make_layer(learned))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for n in (12, 21):
        x, mask = torch.randn(2, n, 32), lengths_mask(n, n, 5)
        eager = gradients(layer, x, lambda x, mask=mask: layer(x, mask, True))
        traced = gradients(layer, x, lambda x, mask=mask: compiled(x, mask, True))
        torch.testing.assert_close(traced, eager)
    exported = torch.export.export(layer.eval(), (x, mask, True)).module()
    torch.testing.assert_close(exported(x, mask, True), layer(x, mask, True))


def test_per_sample_gradients_with_torch_func():
    layer, x, mask = make_layer().eval(), torch.randn(3, 9, 32), lengths_mask(9, 9, 4, 6).float()
    params = dict(layer.named_parameters())

    def loss(params, x, mask):
        out = torch.func.functional_call(layer, params, (x[None], mask[None]))
        return out["hidden_states"].sin().sum()

    name = "self_attn.averaging.position_bias"
    batched = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(params, x, mask)[name]
    looped = [torch.autograd.grad(loss(params, x[i], mask[i]), params[name])[0] for i in range(3)]
    torch.testing.assert_close(batched, torch.stack(looped))


def test_config_is_resolved_and_takes_dataclasses():
    experiment = dataclasses.make_dataclass("Experiment", ["d_model", "n_heads", "epochs"])
    for config in (experiment(16, 2, 3), BayesianLayerConfig(16, 2)):
        assert BayesianExpectationTransformerLayer(config).config == BayesianLayerConfig(
            16, 2, d_ff=64
        )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"k_permutation": 3}, "unknown key 'k_permutation'; did you mean 'k_permutations'"),
        ({"n_heads": 5}, "d_model is 32; expected a multiple of n_heads, 5"),
        ({"k_permutations": 0}, "k_permutations is 0"),
        ({"k_permutations": 10**9}, "k_permutations is 1000000000; the limit is 1,024"),
        ({"n_positions": 10**6}, "n_positions is 1000000; the limit"),
        ({"n_positions": 4096, "k_permutations": 1000}, "k_permutations . n_positions..2 is"),
        ({"radius": 10**10}, "radius is 10000000000; the limit"),
        ({"d_ff": 10**10}, "d_ff is 10000000000; the limit"),
        ({"radius": 1.5}, "radius is 1.5"),
        ({"dropout": "0.1"}, "dropout is '0.1'"),
        ({"permutation_spread": math.nan}, "permutation_spread is nan"),
        ({"perm_temperature": 0}, "perm_temperature is 0"),
        ({"use_learned_permutations": "no"}, "use_learned_permutations is 'no'"),
    ],
)
def test_bad_config_is_refused(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_layer(**config)


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        (torch.ones(2, 5, dtype=torch.long), None, "x has dtype torch.int64"),
        (torch.ones(2, 5, 31), None, r"x has shape \(2, 5, 31\)"),
        (torch.ones(2, 5, 32), torch.ones(5, 5), r"as mask\[None\]"),
        (torch.ones(2, 5, 32), torch.zeros(2, 5).log(), "mask holds a negative"),
        (torch.ones(2, 5, 32), torch.full((2, 5), -10000), "mask holds a negative"),
        (torch.ones(2, 5, 32), torch.full((2, 1, 1, 5), -10000), "mask holds a negative"),
        (torch.ones(2, 5, 32), torch.ones(5), r"mask has shape \(5,\)"),
        (torch.ones(2, 5, 32), torch.ones(3, 5, 5), r"mask has shape \(3, 5, 5\)"),
        (torch.ones(2, 5, 32), [[1]], "mask is a list"),
    ],
)
def test_bad_input_is_refused(x, mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_layer()(x, mask)
