"""The launches of Sinkhorn's general kernels under the stand-in driver."""

import pytest
import torch
import triton

from bayes_kernels._ops.sinkhorn import triton as backend
from bayes_kernels._ops.sinkhorn.problem import Problem
from benchmarks._counts.driver import SHARED_MEMORY, stand_in
from tests.gpu_checks.compiled_sinkhorn import N_ITERS, empty

# Architecture, shape, whether it is the backward pass, launches, and programs in each.
CASES = [(90, (40, 48, 64), True, 1, 40), (80, (1, 64, 65536), False, 2 * N_ITERS + 7, 512)]
if not triton.__version__.startswith("3.6"):  # each takes seconds, so the oldest gets fewer
    CASES += [(90, (1, 65536, 64), True, 4 * N_ITERS + 9, 512), (80, (40, 200, 300), False, 1, 40)]


def launches(arch, p, backward):
    out, each = empty(p.n_samples, *p.scores.shape, dtype=p.scores.dtype), empty(len(p.scores))
    with stand_in(arch) as launched:
        if backward:
            backend.backward(p, each, out, out[0], (p.row_sums, p.col_sums))
        else:
            backend.forward(p, out, each if p.return_error else None, each)
    return launched


def transport(count, r, c, **options):
    p = Problem(empty(count, r, c), empty(count, r), empty(count, c))
    return p._replace(**{"n_iters": N_ITERS, "tol": 1e-3, "return_error": True} | options)


@pytest.mark.parametrize(("arch", "shape", "backward", "count", "programs"), CASES, ids=str)
def test_launches_and_resources(arch, shape, backward, count, programs):
    launched = launches(arch, transport(*shape), backward)
    assert len(launched) == count and {one.grid for one in launched} == {(programs, 1, 1)}
    kernels = {one.cubin: one for one in launched}
    assert len(kernels) == (1 if count == 1 else 4)
    for one in kernels.values():
        assert one.shared <= min(SHARED_MEMORY.values()) and one.spilled <= 32
    # Triton 3.6 spills a little in a launch that runs once, but never in an iteration.
    assert not any(one.spilled for one in launched[count // 4 :][:2])
    for options in ({"tau": 1e-300, "tol": 1.0, "n_iters": 1}, {"tol": 0.0, "n_iters": 16}):
        again = launches(arch, transport(*shape, **options), backward)
        assert {one.cubin for one in again} <= kernels.keys()


def test_one_row_in_half_precision_compiles():
    """Triton turns an argument that equals 1 into a constant, which is of another type."""
    sizes = empty(70_000, dtype=torch.int64)
    scores = empty(70_000, 1, 5, dtype=torch.bfloat16)
    p = Problem(scores, sizes=sizes, column_sizes=sizes, tau_tensor=empty(), log=True)
    assert [one.grid for one in launches(90, p, False)] == [(70_000 // 8, 1, 1)]


def test_hard_rectangles_take_a_launch_on_each_side_of_the_solver(monkeypatch):
    def solve(noisy, **options):
        return empty(*noisy.shape[:-1], dtype=torch.int64)

    monkeypatch.setattr("bayes_kernels._ops.sinkhorn.triton.matchings.linear_assignment", solve)
    key = empty(2, dtype=torch.int64)
    p = Problem(empty(40, 100, 30), key=key, n_samples=2000, noise_scale=1.0, hard=True)
    noise, ones = launches(80, p, False)
    assert noise.grid == ones.grid == (320_000, 1, 1) and not noise.spilled + ones.spilled
    assert "MUFU.LG2" not in noise.sass  # too coarse near 1 for Gumbel noise
