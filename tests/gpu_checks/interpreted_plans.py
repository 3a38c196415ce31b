"""Sinkhorn's general kernels in the strict interpreter, against the float64 oracle."""

import math

import pytest
import torch
import triton
import triton.language as tl

from bayes_kernels import sinkhorn
from bayes_kernels._ops.sinkhorn import cuda
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._ops.sinkhorn.triton import matchings
from bayes_kernels._ops.sinkhorn.triton.plans import launch, potentials, stages
from tests.backends import Target
from tests.kernels.sinkhorn import test_plans as plans
from tests.kernels.sinkhorn.cases import check_gumbel
from tests.kernels.sinkhorn.plans import by_oracle, check_plan, random_sums

TRITON = Target("triton")
TALL, WIDE = (7, 6), (6, 7)
# Limits that send those shapes down each path, with two tiles along each side.
STREAMED = {"LONGEST_ON_CHIP": 0, "TILE": 16, "LEAST_HEIGHT": 4}
CHUNKS = STREAMED | {"ONE_LAUNCH_UP_TO": 0}
PATHS = {
    "on_chip": {},
    "one_launch": STREAMED,
    "chunks": CHUNKS,
    "two_readings": CHUNKS | {"WIDEST_PANEL": 0},
}


def paths(*pairs):
    return pytest.mark.parametrize(("path", "shape"), pairs, indirect=["path"], ids=str)


@pytest.fixture
def path(request, monkeypatch):
    """Uninitialised memory holds NaN."""
    for name, limit in PATHS[request.param].items():
        monkeypatch.setattr(launch, name, limit)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def awkward_sums(r, c, sizes=None):
    """Each side has one of 0. The rows have a subnormal one too."""
    a, b = random_sums(1, r, c, total=c, sizes=sizes)
    a[:, 0], a[:, 1], a[:, 2] = a[:, :3].sum(), 0, 1e-38
    b[:, 0], b[:, 1] = b[:, :2].sum(), 0
    return a, b


@paths(("on_chip", TALL), ("one_launch", WIDE), ("chunks", TALL), ("two_readings", WIDE))
def test_a_block_with_awkward_sums(path, shape):
    r, c = shape
    scores, sizes = torch.randn(1, c, r).mT, plans.ragged([r - 1], [c - 1])
    scores[:, -1], scores[..., -1], scores[0, 3, 4] = math.nan, math.inf, -math.inf
    check_plan(TRITON, scores, awkward_sums(r, c, sizes), sizes, n_iters=2, tau=0.5)


@paths(("on_chip", WIDE), ("one_launch", TALL), ("chunks", TALL), ("chunks", WIDE))
def test_stopping_after_the_second_iteration(path, shape):
    scores, (a, b) = 2 * torch.randn(1, *shape), random_sums(1, *shape)
    errors = [plans.row_errors(by_oracle(scores, a, b, n_iters=t), a) for t in (1, 2)]
    options = {"tol": float(sum(errors) / 2), "n_iters": 3, "log": True}
    check_plan(TRITON, scores, (a, b), counts=[2], **options)
    _, error = plans.run(TRITON, scores, row_sums=a, col_sums=b, return_error=True, **options)
    torch.testing.assert_close(error, errors[1])


def test_matrices_that_share_a_tile_stop_apart():
    scores = torch.randn(3, 3, 5) * torch.tensor([9, 0, 9])[:, None, None]
    check_plan(TRITON, scores.bfloat16(), counts=[3, 1, 3], tol=1e-5, n_iters=3)


@paths(("on_chip", TALL), ("chunks", WIDE))
def test_rows_that_peak_in_an_empty_column_at_a_tiny_temperature(path, shape):
    """Once that column drops out, they lie further down than fp32 reaches."""
    scores, (a, b) = 100 * torch.randn(1, *shape), awkward_sums(*shape)
    scores[:, 3:5, 1] += 1000
    out = plans.run(TRITON, scores, row_sums=a, col_sums=b, tau=1e-37, n_iters=2)
    wanted = sinkhorn(scores.double(), row_sums=a, col_sums=b, tau=1e-37, n_iters=2)
    torch.testing.assert_close(out, wanted.float())


@paths(("one_launch", WIDE))
def test_noise_and_a_temperature_in_memory(path, shape):
    check_gumbel(
        TRITON, torch.randn(1, *shape).half(), n_samples=1, n_iters=1, tau=torch.tensor(2.0)
    )


def test_bad_matrices_and_forbidden_rows():
    plans.test_the_error_of_a_forbidden_row_and_of_a_bad_matrix(TRITON)


@paths(("on_chip", TALL), ("one_launch", TALL))
def test_unchecked_sizes_and_sums(path, shape):
    scores, out, (a, b) = torch.randn(2, *shape), torch.empty(1, 2, *shape), random_sums(2, *shape)
    a[1] = b[1] = math.nan
    sizes = plans.ragged([2**40, 2], [99, 3])
    launch.forward(Problem(scores, a, b, *sizes), out, None, out)
    torch.testing.assert_close(out[0, :1], by_oracle(scores[:1], a, b, n_iters=1))
    assert out[0, 1, :2, :3].isnan().all() and out[0, 1].count_nonzero() == 6


def test_hard_blocks(monkeypatch):
    monkeypatch.setattr(matchings, "TILE", 32)
    plans.test_ragged_samples(TRITON, (7, 12), True)
    plans.test_a_hard_rectangle_with_no_matching_is_nan_in_its_block(TRITON)


def test_the_cuda_backend_names_its_own_solver(monkeypatch):
    def solve(*args, backend, real=matchings.linear_assignment, **options):
        assert backend == "cuda"
        return real(*args, **options, backend="reference")

    monkeypatch.setattr(matchings, "linear_assignment", solve)
    scores, out = torch.eye(3, 2)[None].bfloat16(), torch.empty(1, 1, 3, 2).bfloat16()
    cuda.forward(Problem(scores, hard=True), out, None, out)
    assert torch.equal(out[0], scores)


@triton.jit
def no_offsets(d, b):
    return tl.zeros((1, d.shape[1], 1), tl.float32)


@triton.jit
def one_note_for_all(w, t, errors, STAGE, SIDE, C):
    tl.store(w.scratch.notes, 0)


@paths(("chunks", WIDE))
@pytest.mark.parametrize(
    ("owner", "name", "bug", "symptom"),
    [
        (potentials, "row_offsets", no_offsets, "not close"),
        (stages, "_note_errors", one_note_for_all, "Race"),
    ],
    ids=["no offsets", "chunks share a note"],
)
def test_a_planted_bug_fails(monkeypatch, path, shape, owner, name, bug, symptom):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Exception, match=symptom):
        test_rows_that_peak_in_an_empty_column_at_a_tiny_temperature(path, shape)
