"""The noise is Gumbel, independent, finite, and the same for one seed."""

import itertools
import math

import pytest
import torch

from bayes_kernels import gumbel_sinkhorn
from bayes_kernels._ops.sinkhorn import api, reference
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime.philox import philox
from tests.backends import on
from tests.kernels.sinkhorn import oracle

# Keys for which element (0, 0, 0, 0) gets the lowest and the highest 23 bits, found by search.
EXTREME_KEYS = {0: [75465, 0], 2**23 - 1: [16390493, 0]}


def assert_distributed(probabilities):
    """Kolmogorov-Smirnov at p = 0.001, given the distribution function at each sample."""
    ordered = probabilities.flatten().double().sort().values
    gap = (ordered - torch.linspace(0, 1, len(ordered))).abs().max()
    assert gap < 1.95 / math.sqrt(len(ordered))


def test_the_noise_is_gumbel_and_uncorrelated():
    problem = Problem(
        torch.zeros(8, 64, 64), key=torch.tensor([1, 2]), n_samples=8, noise_scale=1.0
    )
    noise = reference.noisy_scores(problem).double()
    assert_distributed((-(-noise).exp()).exp())
    standard = (noise - 0.5772156649) / (math.pi / math.sqrt(6))
    limit = 4 / math.sqrt(noise.numel())
    assert standard.mean().abs() < limit and (standard.var() - 1).abs() < 2.1 * limit
    for axis, lag in itertools.product(range(4), (1, 2, 3)):
        assert (standard * standard.roll(lag, axis)).mean().abs() < limit


@on("gumbel_sinkhorn")
@pytest.mark.parametrize("n", [16, 32])
def test_each_backends_noise_has_the_right_differences(target, n):
    scores = torch.zeros(4, n, n, device=target.device)
    out = gumbel_sinkhorn(scores, n_samples=4, n_iters=1, tau=4.0, backend=target.backend)
    # Scaling rows and columns leaves these sums of four Gumbels alone.
    logs = 4 * out.cpu().double().log()
    sums = logs[..., ::2, ::2] - logs[..., 1::2, ::2] - logs[..., ::2, 1::2] + logs[..., 1::2, 1::2]
    # Each is the sum of two logistic variables.
    assert_distributed(sums.exp() * (sums.expm1() - sums) / sums.expm1().square())


@on("gumbel_sinkhorn")
def test_hard_samples_of_flat_scores_are_uniform(target):
    scores = torch.zeros(20, 3, 3, device=target.device)
    out = gumbel_sinkhorn(scores, n_samples=15, hard=True, backend=target.backend)
    counts = out.argmax(-1).flatten(0, 1).unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6 and ((counts - 50) ** 2 / 50).sum() < 20.5  # chi-square, p = 0.001


@on("gumbel_sinkhorn")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", EXTREME_KEYS)
def test_the_lowest_and_highest_words_give_finite_noise(target, bits, dtype, monkeypatch):
    key = torch.tensor(EXTREME_KEYS[bits])
    assert philox(key, *torch.zeros(4, dtype=torch.int64))[0] >> 9 == bits
    monkeypatch.setattr(api, "draw_key", lambda device, generator: key.to(device))
    scores = torch.zeros(3, 3, dtype=dtype, device=target.device)
    out = gumbel_sinkhorn(scores, tau=8.0, backend=target.backend)
    wanted = oracle.sinkhorn(oracle.gumbel_noise(key.tolist(), (1, 1, 3, 3))[0], tau=8.0)
    torch.testing.assert_close(out.cpu(), wanted.to(dtype))


@on("gumbel_sinkhorn")
@pytest.mark.parametrize("n", [5, 24])
def test_one_seed_gives_the_references_hard_samples(target, n):
    scores, samples = torch.randn(3, n, n, device=target.device), []
    for backend in (target.backend, "reference"):
        torch.manual_seed(3)
        samples.append(gumbel_sinkhorn(scores, n_samples=3, hard=True, backend=backend))
    assert torch.equal(*samples)
    assert not torch.equal(samples[0], gumbel_sinkhorn(scores, n_samples=3, hard=True))


def test_the_global_generator_is_left_alone_when_it_is_not_needed():
    scores = torch.randn(4, 4)
    state = torch.get_rng_state()
    gumbel_sinkhorn(scores, generator=torch.Generator())
    gumbel_sinkhorn(scores, noise_scale=0)
    assert torch.equal(state, torch.get_rng_state())
