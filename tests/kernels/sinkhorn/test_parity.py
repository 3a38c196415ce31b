"""Every backend against the float64 oracle, in values and gradients."""

import math
import random

import pytest
import torch

from bayes_kernels import gumbel_sinkhorn, sinkhorn
from tests.backends import on
from tests.kernels.sinkhorn import oracle
from tests.kernels.sinkhorn.cases import check_gumbel, check_sinkhorn, value_and_gradient

pytestmark = on("sinkhorn")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Many small matrices, and a few larger ones: kernels lay the two out differently.
LAYOUTS = pytest.mark.parametrize("shape", [(19, 8, 8), (2, 21, 21)], ids=["small", "large"])


@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 16, 17, 33, 64, 100, 300])
def test_sizes_of_matrix(target, n):
    scores = 2 * torch.randn(19 if n <= 16 else 1, n, n)
    check_sinkhorn(target, scores)
    check_gumbel(target, scores, n_iters=3)


@LAYOUTS
@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype, hard, shape):
    check_gumbel(target, torch.randn(shape).to(dtype), hard=hard, noise_scale=0.7, tau=0.5)


@pytest.mark.parametrize("batch", [(), (2, 1, 3)])
def test_batch_shapes(target, batch):
    check_sinkhorn(target, torch.randn(*batch, 5, 5))
    check_gumbel(target, torch.randn(*batch, 5, 5), n_samples=3, hard=True)


@LAYOUTS
def test_sizes_ignore_what_lies_outside(target, shape):
    count, n, _ = shape
    scores, sizes = torch.randn(shape), torch.arange(count) * 5 % (n + 1)
    outside = torch.maximum(torch.arange(n), torch.arange(n)[:, None]) >= sizes[:, None, None]
    out, grad = check_sinkhorn(target, scores.masked_fill(outside, math.nan), sizes=sizes)
    assert not out.cpu()[outside].any() and not grad.cpu()[outside].any()


@pytest.mark.parametrize("tau", [1.0, 0.01], ids=["steady", "drifting"])
def test_matrices_large_enough_to_keep_their_vectors(target, tau):
    scores = torch.randn(3, 131, 131)
    scores[0, :, 0] += 2  # every row wants it, so that at a small tau the vectors drift
    check_sinkhorn(target, scores, tau, n_iters=16, sizes=torch.tensor([131, 0, 70]))
    check_gumbel(target, scores[:2], n_iters=16, tau=tau, noise_scale=0.1)


@LAYOUTS
@pytest.mark.parametrize("tau", [1e-3, 1e-8, 1e-37])
def test_tiny_temperature(target, shape, tau):
    scores = 100 * torch.randn(shape)
    out = sinkhorn(scores.to(target.device), tau=tau, backend=target.backend)
    assert (out.cpu() - oracle.sinkhorn(scores.double(), tau)).abs().max() < 1e-5
    if tau >= 1e-8:
        check_sinkhorn(target, scores, tau)


@LAYOUTS
@pytest.mark.parametrize("tau", [1.0, 0.05])
def test_one_column_far_below_the_rest(target, shape, tau):
    scores = torch.randn(shape)
    scores[..., 3] -= 200
    out, _ = check_sinkhorn(target, scores, tau)
    assert (out.cpu() - oracle.sinkhorn(scores.double(), tau)).abs().max() < 1e-5


# On the CPU, scores within 22.18 * tau - 9.74 * noise_scale of 0 are exponentiated as they stand.
@pytest.mark.parametrize("share", [0.99, 1.01], ids=["mild", "beyond"])
@pytest.mark.parametrize(("tau", "noise_scale"), [(1.0, 0.0), (1.0, 1.0), (0.5, 1.0), (3.0, 0.5)])
def test_scores_at_the_limit_of_a_plain_exponential(target, tau, noise_scale, share):
    signs = -torch.ones(4, 27, 27)
    signs[0, :, 0] = signs[1, 0] = signs[2, :20, :5] = signs[2, 20:, 5:] = 1
    signs[3] += 2 * torch.ones(27, 27).triu()
    scores = share * (22.18 * tau - 9.74 * noise_scale) * signs * (1 - torch.rand_like(signs) / 200)
    check_gumbel(target, scores, noise_scale=noise_scale, tau=tau, n_iters=60)


@pytest.mark.parametrize("n", [43, 260])
@pytest.mark.parametrize("outlier", [200, -math.inf])
def test_one_outlier_in_the_last_row(target, n, outlier):
    scores = torch.randn(3, n, n)
    scores[::2, -1, -1] = outlier
    check_gumbel(target, scores, n_samples=1, n_iters=3)


@LAYOUTS
def test_potentials_that_drift_for_many_iterations(target, shape):
    scores = torch.randn(shape)
    scores[..., 0] += 150  # every row wants it, and one by one they give way
    scores[:, 1:, 1:] -= 20 * torch.arange(1, shape[1])
    scores[:, 1:, 2:] -= 300
    check_sinkhorn(target, scores, n_iters=150)


@LAYOUTS
@pytest.mark.parametrize("hard", [False, True])
def test_forbidden_pairs(target, shape, hard):
    forbidden = (torch.rand(shape) < 0.5) & ~torch.eye(shape[1], dtype=torch.bool)
    scores = torch.randn(shape).masked_fill(forbidden, -math.inf)
    out, grad = check_gumbel(target, scores, hard=hard)
    assert not out.cpu()[:, forbidden].any() and not grad.cpu()[forbidden].any()


@LAYOUTS
def test_a_forbidden_row_and_column_give_zeros(target, shape):
    scores, grad_out = torch.randn(shape), torch.randn(shape)
    scores[:, 0], scores[..., -1] = -math.inf, -math.inf
    actual = value_and_gradient(
        lambda x: sinkhorn(x, backend=target.backend), scores.to(target.device), grad_out
    )
    rest = value_and_gradient(oracle.sinkhorn, scores[:, 1:, :-1].double(), grad_out[:, 1:, :-1])
    for got, wanted in zip(actual, rest, strict=True):
        torch.testing.assert_close(got.cpu(), torch.nn.functional.pad(wanted.float(), (0, 1, 1, 0)))


@LAYOUTS
@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_matrix_spoils_only_itself(target, shape, hard, poison):
    def sample(scores):
        torch.manual_seed(1)
        return gumbel_sinkhorn(scores, hard=hard, backend=target.backend)[0]

    scores = torch.randn(shape, device=target.device)
    clean = sample(scores)
    scores[0, 2, 3] = poison
    out = sample(scores)
    assert out[0].isnan().all() and torch.equal(out[1:], clean[1:])


def test_a_hard_sample_with_no_matching_is_nan(target):
    scores = torch.zeros(2, 3, 3, device=target.device)
    scores[1, :2, 1:] = -math.inf
    out = gumbel_sinkhorn(scores, hard=True, backend=target.backend)[0]
    assert out[0].sum() == 3 and out[1].isnan().all()


@pytest.mark.parametrize(("n", "value"), [(1, 1.0), (4, 0.25)])
def test_constant_scores(target, n, value):
    out = sinkhorn(torch.full((n, n), -3.7, device=target.device), backend=target.backend)
    torch.testing.assert_close(out.cpu(), torch.full((n, n), value), atol=0, rtol=2e-7)


@LAYOUTS
def test_one_iteration_has_exact_columns_and_true_permutations(target, shape):
    scores = 5 * torch.randn(shape)
    out, _ = check_gumbel(target, scores, n_iters=1, tau=0.1)
    assert (out.sum(-2) - 1).abs().max() < 1e-6 < 0.1 < (out.sum(-1) - 1).abs().max()
    check_gumbel(target, scores, n_iters=1, tau=0.1, hard=True)


def test_tied_scores_without_noise_give_permutations(target):
    check_gumbel(target, torch.zeros(2, 9, 9), noise_scale=0.0, hard=True)


@pytest.mark.parametrize("seed", range(16))
def test_random_combinations(target, seed):
    pick = random.Random(seed).choice
    n = pick([*range(1, 17), *range(17, 70, 3)])
    scores = pick([0.1, 1, 10]) * torch.randn(pick([1, 3, 21] if n <= 16 else [1, 3]), n, n)
    check_gumbel(
        target,
        scores.to(pick([torch.float32, *DTYPES])),
        n_samples=pick([1, 2, 5]),
        noise_scale=pick([0.0, 0.3, 1.0]),
        hard=pick([False, True]),
        tau=pick([0.1, 1.0, 30.0]),
        n_iters=pick([1, 2, 7, 20]),
    )
