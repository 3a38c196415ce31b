"""The Sinkhorn kernels in the strict interpreter, against the float64 oracle."""

import math

import pytest
import torch
import triton
import triton.language as tl

from bayes_kernels import sinkhorn
from bayes_kernels._ops.sinkhorn.triton import launch, tiles
from tests.backends import Target
from tests.kernels.sinkhorn import oracle
from tests.kernels.sinkhorn import test_parity as parity
from tests.kernels.sinkhorn.cases import (
    check_gumbel,
    check_sinkhorn,
    check_tau_as_a_tensor,
    value_and_gradient,
)

TRITON = Target("triton")
SHAPE = (2, 19, 19)
# Limits that send small matrices down each path, with several panels and chunks.
STREAMED = {"ON_CHIP_UP_TO": 0, "PANEL": 512, "LEAST_HEIGHT": 16}
PATHS = {"on_chip": {}, "one_launch": STREAMED, "chunks": STREAMED | {"ONE_LAUNCH_UP_TO": 0}}


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    for name, limit in PATHS[request.param].items():
        monkeypatch.setattr(launch, name, limit)


@pytest.mark.parametrize(
    ("count", "n"), [(19, 1), (19, 3), (5, 8), (2, 33), (1, 128), (1, 129), (1, 257)]
)
def test_sizes_of_matrix(count, n):
    check_gumbel(TRITON, 2 * torch.randn(count, n, n), 2 if n < 100 else 1, n_iters=3)


@pytest.mark.parametrize(("dtype", "n_iters"), [(torch.bfloat16, 1), (torch.float16, 2)], ids=str)
def test_half_precision(path, dtype, n_iters):
    scores = torch.randn(SHAPE).to(dtype)
    check_gumbel(TRITON, scores, noise_scale=0.7, tau=0.5, n_iters=n_iters)


def test_sizes_ignore_what_lies_outside(path):
    scores, sizes = torch.randn(3, 19, 19), torch.tensor([17, 9, 0, 9, 19, 9])[::2]
    scores[0, 17:], scores[0, :, 17:], scores[1] = math.nan, math.inf, math.nan
    out, grad = check_sinkhorn(TRITON, scores, n_iters=2, sizes=sizes)
    assert not out[1].any() and not grad[1].any()


def test_unchecked_sizes_are_clamped(path):
    scores, out = torch.randn(SHAPE), torch.empty(1, *SHAPE)
    launch.forward(launch.Problem(scores, sizes=torch.tensor([2**40, -3])), out)
    assert torch.allclose(out[0, 0], oracle.sinkhorn(scores[0], n_iters=1)) and not out[0, 1].any()


def test_tau_may_be_a_tensor(path):
    check_tau_as_a_tensor(TRITON, 19)


@pytest.mark.parametrize("tau", [0, -1, math.nan, math.inf])
def test_an_unchecked_tau_gives_nan(tau):
    scores, out = torch.randn(SHAPE), torch.empty(1, *SHAPE)
    launch.forward(launch.Problem(scores, tau_tensor=torch.tensor(float(tau))), out)
    assert out.isnan().all()


def test_strides(path):
    scores, grad_out = torch.randn(19, 38, 2).permute(2, 1, 0)[:, ::2], torch.randn(19, 1)
    strided, dense = (
        value_and_gradient(lambda x: sinkhorn(x, n_iters=2, backend="triton"), *pair)
        for pair in [
            (scores, grad_out.T.expand(SHAPE)),
            (scores.contiguous(), grad_out.T.repeat(2, 19, 1)),
        ]
    )
    assert all(map(torch.equal, strided, dense))


@pytest.mark.parametrize("tau", [1e-3, 1e-37, 1e-300])
def test_tiny_temperature(path, tau):
    scores = 100 * torch.randn(1, 19, 19)
    out = sinkhorn(scores, tau=tau, n_iters=6, backend="triton")
    assert (out - oracle.sinkhorn(scores.double(), tau, 6)).abs().max() < 1e-6


def test_one_column_far_below_the_rest(path):
    scores = torch.randn(1, 19, 19)
    scores[..., 3] -= 200
    check_sinkhorn(TRITON, scores, tau=0.05, n_iters=6)


def test_forbidden_pairs_rows_and_columns(path):
    scores, grad_out = torch.randn(1, 19, 19), torch.randn(1, 19, 19)
    scores[:, 0], scores[..., -1], scores[:, 4, 2:9] = -math.inf, -math.inf, -math.inf
    actual = value_and_gradient(
        lambda x: sinkhorn(x, n_iters=3, backend="triton"), scores, grad_out
    )
    rest = value_and_gradient(
        lambda x: oracle.sinkhorn(x, n_iters=3), scores[:, 1:, :-1].double(), grad_out[:, 1:, :-1]
    )
    for got, wanted in zip(actual, rest, strict=True):
        torch.testing.assert_close(got, torch.nn.functional.pad(wanted.float(), (0, 1, 1, 0)))
        assert not got[scores == -math.inf].any()


@pytest.mark.parametrize("n_iters", [1, 2])
def test_a_bad_matrix_spoils_only_itself(path, n_iters):
    scores = torch.randn(3, 19, 19)
    scores[0, 2, 3], scores[1, 4, 0] = math.nan, math.inf
    out = sinkhorn(scores, n_iters=n_iters, backend="triton")
    assert out[:2].isnan().all()
    torch.testing.assert_close(out[2], oracle.sinkhorn(scores[2], n_iters=n_iters))


def test_potentials_that_drift_for_many_iterations():
    parity.test_potentials_that_drift_for_many_iterations(TRITON, (1, 21, 21))


def test_hard_samples():
    check_gumbel(TRITON, torch.randn(3, 7, 7), hard=True)


@triton.jit
def noise_of_words(words, out):
    index = tl.arange(0, 2)
    tl.store(out + index, tiles.gumbel(tl.load(words + index).to(tl.uint32)))


def test_the_lowest_and_highest_words_give_finite_noise():
    out = torch.empty(2)
    noise_of_words[(1,)](torch.tensor([0, 2**32 - 1]), out)
    torch.testing.assert_close(out, -(-torch.tensor([2**-24, 1 - 2**-24]).log()).log())


@triton.jit
def forget_the_row_step(grad, column_sums, ku, v_before, v):
    return grad - ku * (v * column_sums)


@triton.jit
def read_one_column_too_many(x, item, row, col, other: tl.constexpr):
    inside = (row < item.rows) & (col <= item.columns)
    return tl.load(tiles._address(x, item, row, col), mask=inside, other=other)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "symptom"),
    [
        (tiles, "undo_iteration", forget_the_row_step, "gradient: error"),
        (tiles, "read", read_one_column_too_many, "OutOfBounds"),
        (launch.sinkhorn_streamed, "run", None, "Race"),
    ],
    ids=["wrong gradient", "overrun", "one launch for several chunks"],
)
def test_a_planted_bug_fails(monkeypatch, owner, name, bug, symptom):
    def two_steps_at_once(*args, run=launch.sinkhorn_streamed.run, **options):
        *before, first, last = args[:15]
        return run(*before, first, last + 1, *args[15:], **options)

    for limit, value in PATHS["chunks"].items():
        monkeypatch.setattr(launch, limit, value)
    monkeypatch.setattr(owner, name, bug or two_steps_at_once)
    with pytest.raises(Exception, match=symptom):
        check_sinkhorn(TRITON, torch.randn(1, 19, 19), n_iters=2)
