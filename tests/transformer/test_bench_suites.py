"""The layer's suites in `bench`."""

import pytest
import torch
from torch import nn

from bayes_kernels._tools.bench import all_cases, attention
from bayes_kernels._tools.bench.case import Settings
from bayesian_transformer import BayesianExpectationTransformerLayer
from bayesian_transformer._layers.masks import Masks
from bayesian_transformer._tools import layer_suite, mc_dropout, padded_suite


@pytest.mark.parametrize("learned", [False, True])
def test_local_orders_move_as_many_tokens_as_a_new_layer_does(learned):
    torch.manual_seed(0)
    n, config = 512, {"d_model": 8, "n_heads": 2, "use_learned_permutations": learned}
    averaging = BayesianExpectationTransformerLayer(config).self_attn.averaging
    assert averaging.config.permutation_spread == attention.LOCAL_SPREAD
    drawn = torch.cat([averaging.draw(1, n, Masks()).positions for _ in range(8)])
    local = attention.inputs(Settings(passes=40), 1, n, local=True)[3]
    layers, ours = ((x != torch.arange(n)).float().mean().item() for x in (drawn, local))
    assert -0.02 < ours - layers < (0.08 if learned else 0.02)


def test_the_headline_has_the_sizes_of_real_models():
    cases = all_cases(Settings(), ["headline"])
    sizes = {tuple(case.sizes.values())[:4] for case in cases}  # B, n, H and d
    assert {(21, 197, 12, 64), (8, 512, 12, 64), (8, 256, 12, 64), (1, 32, 4, 32)} <= sizes
    assert len({case.name for case in cases}) == len(cases) == 31


@pytest.mark.slow
def test_each_headline_case_matches_the_reference_and_has_a_baseline():
    for case in all_cases(Settings(batch=2, n=9, d_ff=16), ["headline"]):
        work = case.prepare()
        work.check()
        assert work.baselines and all(len(run()) for run in work.baselines.values())


def test_d_ff_reaches_both_layers_and_the_count_of_work():
    s = Settings(heads=2, head_size=4, d_ff=24)
    for make in (layer_suite._bayesian, layer_suite._standard):
        assert make(s, 0.0).linear1.out_features == 24
    work = layer_suite.inference(s, 1, 3)
    assert work.flops == 2 * 3 * (4 * 8 * 8 + 2 * 8 * 24) + 4 * 3 * 3 * 8
    assert list(work.baselines) == ["standard layer", "5 MC dropout passes"]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("real", [None, torch.arange(6) < torch.tensor([[6], [2]])])
def test_every_way_of_mc_dropout_samples_the_standard_layer(dropout, real):
    standard = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True).eval()
    x = torch.randn(2, 6, 8)
    expected = standard(x, src_key_padding_mask=None if real is None else ~real)
    for way in mc_dropout.ways(standard, 5, [(x, real)]).values():
        ((mean, variance),) = way()
        if dropout:
            assert (variance.mean(2) > 1e-8).all()
        else:
            torch.testing.assert_close((mean, variance), (expected, torch.zeros_like(x)))
    assert not standard.training and standard.self_attn.dropout == dropout


@pytest.mark.parametrize("n", [4, 32, 512, 4096])
def test_about_half_of_a_padded_batch_is_padding_at_any_n(n):
    lengths = padded_suite.lengths(32, n)
    assert lengths.min() >= 1 and lengths.max() == n
    assert 0.45 < lengths.sum() / (32 * n) < 0.6
    assert n != 512 or tuple(lengths.sort().values.tolist()) == padded_suite.IMDB_LENGTHS
