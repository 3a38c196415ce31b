"""Rectangles, given sums, logarithms, ragged batches and early stopping, on every backend."""

import math
import random

import pytest
import torch

from bayes_kernels import gumbel_sinkhorn, sinkhorn
from tests.backends import on
from tests.kernels.sinkhorn import oracle
from tests.kernels.sinkhorn.cases import check_gumbel, noise_of
from tests.kernels.sinkhorn.plans import by_oracle, check_plan, plan_and_gradients, random_sums

pytestmark = on("sinkhorn")
LOG = pytest.mark.parametrize("log", [False, True], ids=["plan", "log"])
# Kernels take an exponential as it stands, shift it, or stay with logarithms.
TAUS = pytest.mark.parametrize("tau", [1.0, 0.03])


def run(target, scores, **options):
    moved = {k: x.to(target.device) if torch.is_tensor(x) else x for k, x in options.items()}
    return sinkhorn(scores.to(target.device), **moved, backend=target.backend)


def ragged(rows, columns):
    return torch.tensor(rows), torch.tensor(columns)


@LOG
@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (1, 1), (3, 14), (21, 40), (150, 7)], ids=str)
def test_rectangles(target, shape, log):
    scores = 2 * torch.randn(3, *shape)
    check_plan(target, scores, log=log, n_iters=4)
    check_plan(target, scores, random_sums(3, *shape), log=log, n_iters=4)


@pytest.mark.parametrize("shape", [(65536, 64), (64, 65536), (1, 70000), (70000, 1)], ids=str)
def test_tall_and_wide(target, shape):
    if target.backend == "reference":  # it has no path of its own for them, and is slow
        shape = tuple(min(n, 3000) for n in shape)
    check_plan(target, torch.randn(1, *shape), random_sums(1, *shape), n_iters=2, tau=0.2)


@LOG
def test_matrices_that_are_built_in_their_result(target, log):
    scores = torch.randn(3, 528, 256) * torch.tensor([1, 1, 40])[:, None, None]
    sizes = ragged([512, 528, 528], [256, 240, 256])
    check_plan(target, scores, random_sums(3, 528, 256, sizes=sizes), sizes, n_iters=4, log=log)


def test_the_default_sums(target):
    plan = run(target, torch.randn(2, 12, 30), n_iters=50).cpu()
    torch.testing.assert_close(plan.sum(1), torch.ones(2, 30))
    torch.testing.assert_close(plan.sum(2), torch.full((2, 12), 2.5))


@pytest.mark.parametrize(("name", "axis"), [("row_sums", 2), ("col_sums", 1)])
def test_the_other_side_shares_the_total(target, name, axis):
    given = torch.tensor([3, 0, 1, 4])  # integers, for every matrix
    plan = run(target, torch.randn(2, 4, 4), n_iters=50, **{name: given}).cpu()
    torch.testing.assert_close(plan.sum(axis), given.float().expand(2, 4))
    torch.testing.assert_close(plan.sum(3 - axis), torch.full((2, 4), 2.0))


@LOG
@TAUS
def test_sums_of_zero(target, tau, log):
    a, b = random_sums(3, 19, 26, zeros=0.3)
    options = {"tau": tau, "log": log, "n_iters": 6}
    out, grad, *_ = check_plan(target, torch.randn(3, 19, 26) / 2, (a, b), **options)
    zero = (a == 0)[:, :, None] | (b == 0)[:, None]
    assert (out[zero] == (-math.inf if log else 0)).all() and not grad[a == 0].any()


@LOG
def test_rows_whose_best_column_has_a_sum_of_zero(target, log):
    scores, (a, b) = torch.randn(2, 11, 13), random_sums(2, 11, 13)
    scores[..., 4] += 300
    b[:, 0], b[:, 4] = b[:, 0] + b[:, 4], 0

    def ours(*inputs):
        return run(target, inputs[0], row_sums=inputs[1], col_sums=inputs[2], log=log, n_iters=5)

    def definition(*inputs):
        return by_oracle(*inputs, log=log, n_iters=5)

    upstream = torch.randn_like(scores)
    actual = plan_and_gradients(ours, (scores, a, b), upstream)
    exact = plan_and_gradients(definition, [x.double() for x in (scores, a, b)], upstream)
    assert actual[3].isfinite().all()  # though the derivative for that sum is near e^300
    actual[3][:, 4] = exact[3][:, 4] = 0
    for got, wanted in zip(actual, exact, strict=True):
        torch.testing.assert_close(got.cpu(), wanted.float(), rtol=2e-4, atol=2e-4)


@LOG
@pytest.mark.parametrize("n_iters", [1, 3, 40])
def test_histograms_with_vanishing_tails(target, n_iters, log):
    x = torch.arange(80.0)
    a, b = ((-0.5 * ((x - mean) / 5) ** 2).softmax(0)[None] for mean in (20, 58))
    assert 0 < a.min() < 1e-30
    scores = -((x[:, None] - x) / 80)[None].square()
    check_plan(target, scores, (a, b), tau=1e-3, n_iters=n_iters, log=log)


@TAUS
@pytest.mark.parametrize("total", [1e-25, 1e-9, 3e5, 1e20])
def test_any_total(target, total, tau):
    scores, (a, b) = torch.randn(2, 18, 23), random_sums(2, 18, 23, total=total)
    plan = run(target, scores, row_sums=a, col_sums=b, tau=tau).cpu().double()
    wanted = by_oracle(scores.double(), a.double(), b.double(), tau=tau)
    torch.testing.assert_close(plan / total, wanted / total, rtol=0, atol=1e-6)


@LOG
def test_sums_that_are_all_zero(target, log):
    def ours(x, a, b):
        return run(target, x, row_sums=a, col_sums=b, log=log)

    inputs = torch.randn(1, 5, 6), torch.zeros(1, 5), torch.zeros(1, 6)
    out, *grads = plan_and_gradients(ours, inputs, torch.randn(1, 5, 6))
    assert (out == (-math.inf if log else 0)).all() and not any(x.any() for x in grads)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("tau", [1e-2, 1e-6])
def test_the_logarithm_is_finite_where_the_plan_underflows(target, tau, given):
    scores = 10 * torch.randn(2, 20, 27)
    sums = random_sums(2, 20, 27) if given else ()
    logs = check_plan(target, scores, sums, tau=tau, log=True)[0]
    assert logs.isfinite().all() and (logs.exp() == 0).any()
    wanted = by_oracle(scores.double(), *(x.double() for x in sums), tau=tau, log=True)
    torch.testing.assert_close(logs, wanted.float(), rtol=1e-5, atol=1e-4)


@LOG
def test_potentials_that_drift_with_given_sums(target, log):
    scores = torch.randn(2, 17, 22)
    scores[..., 0] += 150
    scores[:, 1:, 1:] -= 20 * torch.arange(1, 22)
    check_plan(target, scores, random_sums(2, 17, 22), n_iters=100, log=log)


@LOG
@pytest.mark.parametrize("given", [False, True])
def test_forbidden_pairs_in_a_rectangle(target, given, log):
    forbidden = torch.rand(2, 19, 25) < 0.3
    forbidden[:, 0], forbidden[..., 0] = False, False
    scores = torch.randn(2, 19, 25).masked_fill(forbidden, -math.inf)
    sums = random_sums(2, 19, 25, zeros=0.2) if given else ()

    def ours(x, a=None, b=None):
        return run(target, x, row_sums=a, col_sums=b, log=log, n_iters=4)

    upstream = torch.randn_like(scores)
    exact = plan_and_gradients(
        lambda *x: by_oracle(*x, log=log, n_iters=4),
        [x.double() for x in (scores, *sums)],
        upstream.masked_fill(forbidden, 0),
    )
    if log:  # as the gradient of a loss at -inf may be
        upstream = upstream.masked_fill(exact[0] == -math.inf, math.nan)
    for got, wanted in zip(plan_and_gradients(ours, (scores, *sums), upstream), exact, strict=True):
        torch.testing.assert_close(got.cpu(), wanted.float(), rtol=1e-4, atol=1e-4)


@LOG
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("shape", [(9, 14), (35, 20)], ids=str)
def test_ragged_batches(target, shape, given, log):
    r, c = shape
    sizes = ragged([r, 0, 3, 1, r - 1, 0], [c, 5, 0, c - 2, 1, 0])
    outside = (torch.arange(r)[:, None] >= sizes[0][:, None, None]) | (
        torch.arange(c) >= sizes[1][:, None, None]
    )
    scores = torch.randn(6, r, c).masked_fill(outside, math.nan)
    sums = random_sums(6, r, c, sizes=sizes) if given else ()
    out, grad, *_ = check_plan(target, scores, sums, sizes, log=log, n_iters=3)
    assert (out[outside] == (-math.inf if log else 0)).all() and not grad[outside].any()


def test_one_size_cuts_a_square_from_a_rectangle(target):
    scores, size = torch.randn(2, 6, 9), torch.tensor([6, 2])
    wanted = by_oracle(scores, sizes=(size, size))
    torch.testing.assert_close(run(target, scores, sizes=size).cpu(), wanted)


@pytest.mark.parametrize("shape", [(2, 0, 5), (2, 5, 0), (0, 3, 4)], ids=str)
def test_no_targets_at_all(target, shape):
    count, r, c = shape
    inputs = [
        x.to(target.device) for x in (torch.ones(shape), torch.ones(r), torch.ones(c) * r / 4)
    ]

    def ours(x, a, b):
        out, error = run(target, x, row_sums=a, col_sums=b, tol=1e-3, return_error=True)
        assert error.shape == (count,) and not error.any()
        return out

    out, *grads = plan_and_gradients(ours, inputs, torch.ones(shape))
    assert out.shape == shape and not any(x.any() for x in grads)


def row_errors(plan, a):
    return (plan.sum(-1) - a).abs().amax(-1)


@TAUS
@pytest.mark.parametrize("n_iters", [1, 7])
@pytest.mark.parametrize("sums", ["equal", "given", "vanishing"])
def test_the_error_is_the_largest_of_a_row(target, sums, n_iters, tau):
    scores, (a, b) = 2 * torch.randn(2, 2, 21, 30), random_sums(1, 21, 30)
    if sums == "vanishing":
        a[:, 1], a[:, 2] = a[:, 1] + a[:, 2], 1e-35
    given = {} if sums == "equal" else {"row_sums": a, "col_sums": b}
    plan, error = run(
        target, scores.requires_grad_(), n_iters=n_iters, tau=tau, return_error=True, **given
    )
    assert error.dtype == torch.float32 and not error.requires_grad
    wanted = row_errors(plan.detach().cpu(), a if given else 30 / 21)
    torch.testing.assert_close(error.cpu(), wanted, rtol=1e-4, atol=2e-6)
    torch.testing.assert_close(plan, run(target, scores, n_iters=n_iters, tau=tau, **given))


def test_the_error_of_a_forbidden_row_and_of_a_bad_matrix(target):
    scores = torch.zeros(4, 4, 6)
    scores[0, 1], scores[1, 2, 2] = -math.inf, math.nan
    sizes = tuple(x.to(target.device) for x in ragged([4, 4, 4, 2], [6, 6, 0, 6]))
    _, error = run(target, scores, sizes=sizes, tol=1e-4, return_error=True)
    torch.testing.assert_close(error.cpu(), torch.tensor([1.5, math.nan, 0, 0]), equal_nan=True)


@LOG
@pytest.mark.parametrize("sums", ["equal", "given", "vanishing"])
def test_each_matrix_stops_at_its_own_iteration(target, sums, log):
    scores = torch.randn(4, 18, 25) * torch.tensor([0, 1, 4, 60])[:, None, None]
    a, b = random_sums(4, 18, 25, total=25)
    if sums == "vanishing":
        a[:, 1], a[:, 2] = a[:, 1] + a[:, 2], 1e-35
    given, most = () if sums == "equal" else (a, b), 30
    wide = [x.double() for x in (scores, *given)]
    errors = torch.stack(
        [row_errors(by_oracle(*wide, n_iters=t + 1), a if given else 25 / 18) for t in range(most)]
    )
    # No error may be so near that rounding decides.
    tol = next(x for x in (1e-2, 8e-3, 6e-3, 4e-3) if ((errors / x - 1).abs() > 0.01).all())
    counts = ((errors > tol).cumprod(0).sum(0) + 1).clamp(max=most).tolist()
    assert counts[0] == 1 and counts[-1] == most and len(set(counts)) > 2
    check_plan(target, scores, given, counts=counts, tol=tol, n_iters=most, log=log)
    options = dict(zip(("row_sums", "col_sums"), given, strict=False))
    _, error = run(target, scores, tol=tol, n_iters=most, return_error=True, **options)
    wanted = errors[torch.tensor(counts) - 1, torch.arange(4)].float()
    torch.testing.assert_close(error.cpu(), wanted, rtol=1e-3, atol=1e-5)


@LOG
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_matrix_with_sums_spoils_only_itself(target, poison, log):
    scores, (a, b) = torch.randn(3, 10, 19), random_sums(3, 10, 19)
    clean = run(target, scores, row_sums=a, col_sums=b, log=log)
    scores[0, 2, 3] = poison
    out = run(target, scores, row_sums=a, col_sums=b, log=log)
    assert out[0].isnan().all() and torch.equal(out[1:], clean[1:])


@LOG
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_with_sums(target, dtype, log):
    scores = torch.randn(2, 13, 20).to(dtype).mT.contiguous().mT
    check_plan(target, scores, random_sums(2, 13, 20, total=20), log=log, n_iters=5)


@pytest.mark.parametrize("shape", [(19, 5, 11), (2, 40, 21), (2, 21, 40)], ids=str)
def test_soft_samples_of_rectangles(target, shape):
    check_gumbel(target, torch.randn(shape), n_iters=4)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("shape", [(7, 12), (23, 18)], ids=str)
def test_ragged_samples(target, shape, hard):
    r, c = shape
    scores, sizes = torch.randn(5, r, c), ragged([r, 0, 3, 6, 5], [c, 4, 9, 2, 5])
    scores[2, 3:], scores[3, :, 2:] = math.nan, math.inf
    noise, generator = noise_of(3, target.device, 2, scores)
    there = tuple(x.to(target.device) for x in sizes)
    options = {"n_samples": 2, "n_iters": 3, "hard": hard, "generator": generator}

    def ours(x):
        return gumbel_sinkhorn(x, sizes=there, **options, backend=target.backend)

    def soft(x):
        return torch.stack([by_oracle(y, sizes=sizes, n_iters=3) for y in x + noise])

    upstream = torch.randn(2, 5, r, c)
    out, grad = (x.cpu() for x in plan_and_gradients(ours, [scores.to(target.device)], upstream))
    wanted, wanted_grad = plan_and_gradients(soft, [scores.double()], upstream)
    torch.testing.assert_close(grad, wanted_grad.float())
    if not hard:
        return torch.testing.assert_close(out, wanted.float())
    for sample, noisy in zip(out, scores + noise, strict=True):
        for matrix, weights, rows, columns in zip(sample, noisy, *sizes, strict=True):
            block, weights = matrix[:rows, :columns], weights[:rows, :columns]
            assert matrix.count_nonzero() == matrix.sum() == block.sum() == min(rows, columns)
            if rows > columns:
                block, weights = block.T, weights.T
            if len(block):
                assert (block.sum(1) == 1).all() and (block.sum(0) <= 1).all()
                assert not oracle.has_better_matching(-weights, block.argmax(1), 1e-5)


def test_a_hard_rectangle_with_no_matching_is_nan_in_its_block(target):
    scores = torch.zeros(2, 4, 3, device=target.device)
    scores[1, :, 0] = -math.inf
    sizes = tuple(x.to(target.device) for x in ragged([4, 3], [3, 2]))
    out = gumbel_sinkhorn(scores, hard=True, sizes=sizes, backend=target.backend)[0]
    assert out[0].sum() == 3 and out[1, :3, :2].isnan().all() and out.isnan().sum() == 6


@pytest.mark.parametrize("seed", range(24))
def test_random_plans(target, seed):
    pick = random.Random(seed).choice
    count, r, c = pick([1, 3]), pick([*range(1, 17), 33, 70]), pick([*range(1, 17), 33, 70])
    sizes = pick([None, (torch.randint(1, r + 1, (count,)), torch.randint(1, c + 1, (count,)))])
    zeros = pick([0, 0, 0.3])
    sums = pick([(), *[random_sums(count, r, c, zeros, pick([1, 50]), sizes)] * 3])
    options = {"log": pick([False, True]), "n_iters": pick([1, 2, 9])}
    options["tau"] = pick([0.2, 1.0, 30.0] if zeros else [0.01, 0.2, 1.0])
    check_plan(target, pick([0.1, 1, 3]) * torch.randn(count, r, c), sums, sizes, **options)
