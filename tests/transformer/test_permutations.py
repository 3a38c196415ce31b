"""Where the token orders come from, how they learn, and how they are saved."""

import io
import math

import pytest
import torch

from bayesian_transformer import parameter_groups
from bayesian_transformer.learned_permutations import LearnedPermutationGenerator
from tests.transformer.test_layer import both_kinds, lengths_mask, make_layer, positions_of


def test_hard_samples_are_independent_permutations():
    drawn = LearnedPermutationGenerator(n_positions=64, k_permutations=5)(batch_size=8, hard=True)
    assert drawn.shape == (5, 8, 64, 64)
    assert drawn.unique().tolist() == [0, 1]
    assert (drawn.sum(2) == 1).all()
    assert (drawn.sum(3) == 1).all()
    assert len(drawn.argmax(3).flatten(0, 1).unique(dim=0)) == 40


def test_annealing_stops_at_the_minimum():
    generator = LearnedPermutationGenerator(4, 2, min_temperature=0.5, anneal_rate=0.4)
    seen = []
    for _ in range(3):
        generator.anneal_temperature()
        seen.append(generator.get_permutation_quality_metrics()["temperature"])
    assert seen == pytest.approx([math.exp(-0.4), 0.5, 0.5])


def test_metrics_of_uniform_and_of_collapsed_logits():
    generator = LearnedPermutationGenerator(8, 3)
    expected = {"temperature": 1, "hardness": 1 / 8, "diversity": 7 / 8}
    assert generator.get_permutation_quality_metrics() == pytest.approx(expected)
    generator.logits.data += 30 * torch.eye(8)
    expected = {"temperature": 1, "hardness": 1, "diversity": 0}
    assert generator.get_permutation_quality_metrics() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("spread", [0.35, 0.4, 0.5])
def test_diversity_is_the_share_that_samples_place_differently(spread):
    generator = make_layer(permutation_spread=spread, n_positions=32).self_attn.averaging.generator
    slots = generator(batch_size=200).argmax(3)
    seen = (slots[1:] != slots[:-1]).float().mean().item()
    assert generator.get_permutation_quality_metrics()["diversity"] == pytest.approx(seen, rel=0.3)


def test_diversity_in_late_ranks_does_not_hide_a_collapse():
    generator = LearnedPermutationGenerator(64, 5)
    generator.logits.data[:, :48] += 30 * torch.eye(48, 64)
    assert generator.get_permutation_quality_metrics()["diversity"] > 0.2
    assert generator.get_regularization_loss() > 0.3


def test_auxiliary_loss_acts_only_near_collapse():
    for layer in (make_layer(), make_layer(False), make_layer(k_permutations=1)):
        assert sum(layer.get_auxiliary_losses().values()) == 0
    layer = make_layer(permutation_spread=0.2)
    optimizer = torch.optim.Adam(parameter_groups(layer))
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(sum(layer.get_auxiliary_losses().values()))
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > 0.3
    assert losses[-1] == 0


@pytest.mark.parametrize("training", [False, True])
def test_learned_orders_repeat_by_block_and_close_up(training):
    averaging = make_layer(permutation_spread=math.inf).train(training).self_attn.averaging
    positions = positions_of(averaging, 24, lengths_mask(24, 24, 19))
    first = positions[:, 0, :8]
    assert torch.equal(positions[:, 0], torch.cat([first, first + 8, first + 16], dim=1))
    assert torch.equal(positions[:, 1, :16], positions[:, 0, :16])
    assert torch.equal(positions[:, 1, 16:19], 16 + first[:, :3].argsort().argsort())


@both_kinds
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("spread", "low", "high"), [(0, 0, 0), (0.5, 0.05, 0.3), (math.inf, 18, 24)]
)
def test_spread_sets_how_far_tokens_move(learned, training, spread, low, high):
    layer = make_layer(learned, permutation_spread=spread, n_positions=64, k_permutations=20)
    positions = positions_of(layer.train(training).self_attn.averaging, 64)
    assert low <= (positions - torch.arange(64)).abs().float().mean() <= high


@both_kinds
def test_a_saved_layer_gives_the_same_outputs(learned):
    layer, x, file = make_layer(learned).eval(), torch.randn(2, 30, 32), io.BytesIO()
    layer.anneal_temperature()
    torch.save(layer.state_dict(), file)
    loaded = make_layer(learned).eval()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(loaded(x, None, True), layer(x, None, True), atol=0, rtol=0)
    if learned:
        assert loaded.self_attn.averaging.generator.temperature == pytest.approx(math.exp(-0.03))


@both_kinds
def test_casting_or_averaging_a_state_dict_keeps_the_orders(learned):
    layer = make_layer(learned, permutation_spread=1.0).eval()
    expected = positions_of(layer.self_attn.averaging, 30)
    for change in (lambda x: x.bfloat16(), lambda x: 0.3 * x + 0.7 * x):
        loaded = make_layer(learned, permutation_spread=1.0).eval()
        loaded.load_state_dict({name: change(x) for name, x in layer.state_dict().items()})
        assert torch.equal(positions_of(loaded.self_attn.averaging, 30), expected)


def test_reset_parameters_starts_a_layer_that_was_built_on_the_meta_device():
    with torch.device("meta"):
        layer = make_layer()
    for tensor in layer.to_empty(device="cpu").state_dict().values():
        tensor.fill_(math.nan if tensor.is_floating_point() else -1)
    for module in layer.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    fresh = make_layer().state_dict()
    for name, tensor in layer.state_dict().items():
        assert tensor.isfinite().all(), name
        if not name.endswith((".weight", ".bias", "eval_key")):
            assert torch.equal(tensor, fresh[name]), name


def test_annealing_does_not_recompile():
    torch.compiler.reset()
    generator, graphs = LearnedPermutationGenerator(4, 2), []
    compiled = torch.compile(generator, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(3):
        compiled(2)
        generator.anneal_temperature()
    assert len(graphs) == 1


def test_a_newer_format_is_refused():
    layer = make_layer()
    with pytest.raises(ValueError, match="format version 99"):
        layer.load_state_dict(layer.state_dict() | {"format_version": torch.tensor(99)})


def test_parameter_groups_cover_each_trained_parameter_once():
    model = torch.nn.ModuleList([make_layer(), make_layer(False), torch.nn.Linear(2, 2)])
    model[2].bias.requires_grad_(False)
    groups = torch.optim.AdamW(parameter_groups(model, bias_lr=0.5), lr=0.003).param_groups
    assert [(g["name"], g["lr"], g["weight_decay"]) for g in groups] == [
        ("weights", 0.003, 0.01),
        ("permutations", 0.1 / 64, 0),
        ("position_bias", 0.5 / 32, 0),
    ]
    assert [len(g["params"]) for g in groups] == [len(list(model.parameters())) - 4, 1, 2]
