"""The Sinkhorn launches under the stand-in driver, at the benchmarks' shapes."""

import pytest
import torch
import triton

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._ops.sinkhorn.triton import launch
from bayes_kernels._runtime import tuning
from benchmarks._counts.driver import SHARED_MEMORY, stand_in

N_ITERS = 20
# Architecture, matrices, n, and whether it is the backward pass, which holds the forward one.
CASES = [(90, 40, 64, False), (90, 40, 64, True), (90, 5, 512, True), (80, 40, 128, True)]
if not triton.__version__.startswith("3.6"):  # each takes seconds, so the oldest gets fewer
    CASES += [(90, 40, 128, True), (90, 40, 256, True), (90, 5, 512, False)]
    CASES += [(90, 65536, 4, False), (80, 40, 64, False), (80, 40, 64, True), (80, 5, 512, True)]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(arch, problem, backward):
    out = empty(problem.n_samples, *problem.scores.shape, dtype=problem.scores.dtype)
    with stand_in(arch) as launched:
        launch.backward(problem, out, out) if backward else launch.forward(problem, out)
    return launched


def gumbel(count, n, n_samples=1, tau=1.0):
    options = {"n_samples": n_samples, "tau": tau, "n_iters": N_ITERS, "noise_scale": 1.0}
    return Problem(empty(count, n, n), key=empty(2, dtype=torch.int64), **options)


@pytest.mark.parametrize(("arch", "count", "n", "backward"), CASES)
def test_launches_and_resources(arch, count, n, backward):
    launched = launches(arch, gumbel(count, n), backward)
    assert len(launched) == (1 if n <= 256 else (1 + backward) * N_ITERS + 2)
    assert len({one.cubin for one in launched}) == 1
    assert launched[0].shared <= min(SHARED_MEMORY.values())
    assert launched[0].spilled <= (16 if n == 128 and backward else 0)
    # The hardware's logarithm is too coarse near 1 for Gumbel noise.
    assert "MUFU.LG2" not in launched[0].sass and "MUFU.EX2" in launched[0].sass


@pytest.mark.parametrize("backward", [False, True])
def test_samples_share_the_launch_and_annealing_compiles_nothing(backward):
    (one,) = launches(90, gumbel(40, 64), backward)
    (many,) = launches(90, gumbel(40, 64, n_samples=2000, tau=1e-300), backward)
    assert many.grid == (80_000, 1, 1) and many.cubin is one.cubin


@pytest.mark.parametrize("n", [1, 130])
def test_sizes_in_half_precision_compile(n):
    """Triton turns an argument that equals 1 into a constant, which is of another type."""
    scores, sizes = empty(1, n, n, dtype=torch.bfloat16), empty(1, dtype=torch.int64)
    assert len(launches(90, Problem(scores, sizes=sizes), True)) == 1


@pytest.mark.parametrize("n", [64, 130])
def test_a_temperature_in_memory_compiles(n):
    (launch,) = launches(90, gumbel(5, n)._replace(tau_tensor=empty(dtype=torch.bfloat16)), True)
    assert n > 64 or not launch.spills_in_inner_loops  # Triton 3.6 parks 16 bytes outside them


def test_a_planted_shortage_of_registers_shows_as_spills():
    with tuning.trial({tuning.Key("sinkhorn", 1024): tuning.Tiles(0, 2, registers=32)}):
        assert launches(90, gumbel(40, 32), False)[0].spilled > 0
