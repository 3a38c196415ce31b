"""Loading, copying and setting up keep a model's outputs, or are refused."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from bayesian_transformer import BayesianEncoderLayer
from bayesian_transformer.calibration import TemperatureScaler
from bayesian_transformer.learned_permutations import LearnedPermutationGenerator
from tests.transformer.test_layer import make_layer, used


def source_layer(kind=nn.TransformerEncoderLayer):
    return kind(16, 2, 32, dropout=0.0, batch_first=True)


def test_pytorchs_checkpoint_gives_pytorchs_outputs():
    source, x = source_layer().eval(), torch.randn(2, 9, 16)
    ours = used(source_layer(BayesianEncoderLayer)).eval()
    ours.load_state_dict(source.state_dict(), strict=False)
    torch.testing.assert_close(ours(x), source(x))
    assert not ours.moments.state.any()


def test_nn_transformer_leaves_the_bias_and_the_orders_alone():
    layer = source_layer(BayesianEncoderLayer)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    (built,) = nn.Transformer(16, 2, 1, 1, custom_encoder=encoder, batch_first=True).encoder.layers
    assert not torch.equal(built.linear1.weight, layer.linear1.weight)
    torch.testing.assert_close(*(x.self_attn.averaging.state_dict() for x in (built, layer)))


def test_sampled_orders_load_only_with_their_own_spread():
    saved = make_layer(False, permutation_spread=math.inf).bfloat16().state_dict()
    make_layer(False, permutation_spread=math.inf).load_state_dict(saved)
    with pytest.raises(ValueError, match=r"permutation_spread=inf, and this one with 0\.5"):
        make_layer(False).load_state_dict(saved)


def test_part_of_a_state_dict_loads_as_it_is():
    source, layer = make_layer(), make_layer()
    layer.load_state_dict(dict(source.named_parameters()), strict=False)
    torch.testing.assert_close(*(dict(x.named_parameters()) for x in (layer, source)))


@pytest.mark.parametrize("value", [0.0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize(
    ("make", "key"),
    [(TemperatureScaler, "temperature"), (make_layer, "self_attn.averaging.generator.tau")],
)
def test_an_impossible_saved_temperature_is_refused(make, key, value):
    with pytest.raises(ValueError, match="the saved temperature"):
        make().load_state_dict(make().state_dict() | {key: torch.tensor(value)})


def test_damaged_moments_are_refused():
    state = make_layer().state_dict()
    state["moments.state"][20] = math.nan
    with pytest.raises(ValueError, match=r"moments\.state is not finite"):
        make_layer().load_state_dict(state)


def test_a_scaler_fitted_in_inference_mode_is_like_any_other():
    logits, scaler = 4 * torch.randn(500, 3), TemperatureScaler().bfloat16()
    labels = (logits / 2).softmax(1).multinomial(1)[:, 0]
    with torch.inference_mode():
        scaler.fit(logits, labels)
    assert scaler.temperature == TemperatureScaler().fit(logits, labels).temperature
    scaler(logits.requires_grad_()).sum().backward()
    scaler.load_state_dict(TemperatureScaler().state_dict())
    assert scaler.temperature == 1


def test_annealing_goes_on_in_bfloat16():
    generator = LearnedPermutationGenerator(8, 2, anneal_rate=0.001).bfloat16()
    for _ in range(100):
        generator.anneal_temperature()
    assert generator.temperature == pytest.approx(math.exp(-0.1), rel=1e-4)
    assert generator(2).dtype == torch.bfloat16


@pytest.mark.parametrize("site", ["dropout", "dropout1", "dropout2", "self_attn"])
def test_from_torch_keeps_each_dropout_rate(site):
    source, x = source_layer(), torch.randn(2, 9, 16)
    setattr(getattr(source, site), "dropout" if site == "self_attn" else "p", 1.0)
    torch.testing.assert_close(BayesianEncoderLayer.from_torch(source)(x), source(x))


def test_from_torch_keeps_a_pruned_feed_forward_block():
    source, x = source_layer(), torch.randn(2, 9, 16)
    prune.l1_unstructured(source.linear1, "weight", 0.5)
    ours = BayesianEncoderLayer.from_torch(source)
    torch.testing.assert_close(ours(x), source(x))
    ours(x).sin().sum().backward()
    assert torch.equal(ours.linear1.weight_orig.grad != 0, source.linear1.weight_mask.bool())
    assert source.linear1.weight_orig.grad is None


class Halved(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return super()._ff_block(x) / 2


def test_from_torch_names_what_it_cannot_keep():
    hooked, pruned = source_layer(), source_layer()
    hooked.register_forward_hook(lambda *_: None)
    prune.l1_unstructured(pruned.self_attn.out_proj, "weight", 0.5)
    for source, message in (
        (source_layer(Halved), r"Halved replaces TransformerEncoderLayer\._ff_block"),
        (hooked, "has a hook"),
        (pruned, r"out_proj\.weight is pruned"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            BayesianEncoderLayer.from_torch(source)


def test_the_drop_in_can_be_copied_and_pickled():
    layer, x = source_layer(BayesianEncoderLayer).eval(), torch.randn(2, 9, 16)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(twin(x), layer(x))
