"""The CUDA backend from Python down, on CPU tensors: real wrappers and bindings, emulated GPU."""

import contextlib
import functools
import math
import types
from pathlib import Path

import pytest
import torch

from bayes_kernels import linear_assignment
from bayes_kernels._ops.assignment import cuda as solver
from bayes_kernels._ops.sinkhorn import cuda as cuda_sampler
from bayes_kernels._ops.sinkhorn import reference
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime import build, cuda, sizes
from tests.backends import Target
from tests.kernels.assignment import test_gate as gate
from tests.kernels.assignment import test_parity as parity
from tests.kernels.assignment import test_ragged as ragged
from tests.kernels.assignment.oracle import random_sizes
from tests.kernels.sinkhorn import oracle
from tests.kernels.sinkhorn.cases import assert_best_permutations

EMULATOR = Path(__file__).parents[1] / "cpp" / "emulator"


@functools.cache
def load_emulated(op):
    units = (f"{op}/cuda/bindings.cpp", str(EMULATOR / "kernels.cpp"))
    folders = (str(EMULATOR), "assignment/cuda", "sinkhorn/cuda")
    return build.load(build.Library(f"emulated_{op}", units, folders))


EMULATED = Target("cuda", "cpu")


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setattr(cuda, "_load", load_emulated)
    monkeypatch.setattr(solver, "DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=0))


@parity.DTYPES
@pytest.mark.parametrize("kind", parity.COSTS)
def test_matchings_are_optimal(kind, dtype):
    parity.test_no_exchange_improves_the_matching(EMULATED, kind, dtype)


@pytest.mark.parametrize("kind", ["constant", "tied", "integer", "sparse"])
@pytest.mark.parametrize("shape", [(9, 4, 4), (2, 37, 37), (2, 7, 70), (2, 19, 7), (1, 3, 1600)])
def test_the_fallback_breaks_ties_alike(kind, shape):
    cost = parity.COSTS[kind](shape).float()
    ours, fallback = (
        linear_assignment(cost, check=False, backend=name) for name in ("cuda", "cpu")
    )
    assert torch.equal(ours, fallback)


@pytest.mark.parametrize(("maximize", "shape"), [(False, (4, 4)), (True, (9, 5))])
@pytest.mark.parametrize("fault", ["nan", "-?inf", "infeasible"])
def test_unsolvable_items(fault, maximize, shape):
    parity.test_an_unsolvable_item_is_named_or_marked(EMULATED, fault, maximize, shape)


def test_strides():
    wide = torch.randn(3, 10, 12)
    for cost in (wide.mT, wide[:, ::2, 1:], wide[..., ::2], wide[:1, :1].expand(2, 5, 12)):
        assert torch.equal(parity.solve(EMULATED, cost), parity.solve(EMULATED, cost.contiguous()))


@pytest.mark.parametrize("shape", [(8, 12, 12), (5, 37, 9), (4, 3, 1600)], ids=str)
def test_blocks_break_ties_as_the_fallback_does(shape):
    cost = torch.randint(6, shape).float().where(torch.rand(shape) < 0.7, math.inf)
    options = {"sizes": random_sizes(*shape), "check": False}
    assert torch.equal(*(parity.solve(x, cost, **options) for x in (EMULATED, Target("cpu"))))


def test_blocks(monkeypatch):
    ragged.test_one_tensor_gives_squares(EMULATED, (9, 5))
    ragged.test_only_a_fault_inside_a_block_is_named(EMULATED, math.nan, "holds nan", (4, 3))
    monkeypatch.setattr(sizes, "check_values", lambda *arguments: None)  # as for a GPU's tensors
    ragged.assert_sizes_are_clamped(EMULATED, (6, 4))


def test_gates():
    gate.test_reaches_scipys_cost(EMULATED, "rank_one", torch.float64, [(4, 9, 9), (4, 35, 6)])
    gate.test_reaches_scipys_cost(EMULATED, "tied", torch.float32, [(4, 9, 9), (3, 3, 1600)])
    gate.test_a_huge_gate_rounds_nothing_away(EMULATED, 1e30, torch.float32, 6)
    gate.test_a_padded_row_under_the_gate_does_not_round_the_others_away(EMULATED, 1e30, 4)
    gate.test_a_pair_at_the_gate_is_left_out(EMULATED, 0.7, -1, torch.float32)
    gate.test_a_bad_cost_is_named_but_no_pairs_is_no_fault(EMULATED, math.nan, (5, 3))


def sample(scores, key, noise_scale):
    out = scores.new_empty(3, *scores.shape)
    cuda_sampler.sample_hard(scores, key, noise_scale, out)
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("n", [1, 6, 37])
def test_hard_samples_match_the_oracles_noise_and_the_fallback(n, dtype):
    scores, key = torch.randn(n, n, 2).to(dtype).permute(2, 1, 0), torch.randint(2**32, (4,))[::2]
    out = sample(scores, key, 0.7)
    assert_best_permutations(out, scores + 0.7 * oracle.gumbel_noise(key.tolist(), out.shape))
    noisy = reference.noisy_scores(Problem(scores, key=key, n_samples=3, noise_scale=0.7))
    assert torch.equal(out.float(), reference.matching(noisy, "cpu"))


def test_hard_samples_without_noise_or_without_a_matching():
    scores = torch.zeros(4, 5, 5)
    scores[1, :2, 1:], scores[2, 3, 3], scores[3, 0, 1] = -math.inf, math.nan, math.inf
    out = sample(scores, None, 0.0)
    assert_best_permutations(out[:, :1], torch.zeros(3, 1, 5, 5))
    assert out[:, 1:].isnan().all()
