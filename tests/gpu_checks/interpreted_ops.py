"""The other Triton ops in the strict interpreter: a choice of their own parity tests' cases."""

import math

import pytest
import torch

from bayes_kernels import fused_linear
from bayes_kernels._ops.linear.triton import launch
from bayes_kernels._runtime import proofs, tuning
from bayes_kernels._tools import prove, tune
from bayes_kernels._tools.parity.case import judge
from tests.backends import Target, assert_close_to_oracle
from tests.kernels import test_summary as summary
from tests.kernels.assignment import test_parity as assignment
from tests.kernels.linear import cases
from tests.kernels.linear import test_parity as linear
from tests.kernels.orders import test_orders as orders
from tests.kernels.pooled import test_pooled as pooled
from tests.kernels.scores import test_scores as scores
from tests.kernels.sinkhorn.oracle import has_better_matching

TRITON = Target("triton")


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """Uninitialised memory holds NaN, and a program sums several tiles, as at full size."""
    monkeypatch.setattr(launch, "SUMMING_PROGRAMS", 2)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kind", assignment.COSTS)
def test_matchings(kind):
    for shape, dtype in (((1, 13, 13), torch.float32), ((1, 6, 35), torch.float64)):
        cost = assignment.COSTS[kind](shape).to(dtype)[0]
        columns = assignment.solve(TRITON, -cost, maximize=True)
        rounding = 1e-14 * assignment.matched_costs(cost, columns).abs().sum().item()
        assert not has_better_matching(cost, columns, rounding)


def test_unsolvable_matchings():
    cost = torch.randn(5, 4, 4)
    cost[1, 3, 3], cost[2, 3, 3], cost[3, 1:3, 1:], cost[4, 2] = (
        math.nan,
        -math.inf,
        *[math.inf] * 2,
    )
    found = assignment.solve(TRITON, cost, check=False)
    assert (found[0] >= 0).all() and (found[1:] == -1).all()


@pytest.mark.parametrize("fill", [1e30, -1e18])
def test_a_padded_row_of_a_matching(fill):
    cost = torch.rand(2, 8, 8).index_fill(1, torch.tensor(3), 0)
    expected = assignment.solve(Target("cpu"), cost)
    assert torch.equal(
        assignment.solve(TRITON, cost.index_fill(1, torch.tensor(3), fill)), expected
    )


def test_too_many_columns_are_refused():
    with pytest.raises(ValueError, match="limit is 32,768"):
        assignment.solve(TRITON, torch.zeros(1, 2**15 + 1))


@pytest.mark.parametrize(("seed", "fresh"), [(3, False), (5, True)])
def test_jittered_orders(seed, fresh):
    orders.test_jittered(TRITON, seed, fresh)


def test_orders_in_blocks():
    orders.test_repeated_and_matched(TRITON, 5, 9)
    orders.test_bad_slots_and_logits_still_give_permutations(TRITON)
    orders.test_learned(TRITON, 3, 9)


@pytest.mark.parametrize("steps", cases.STEPS)
@pytest.mark.parametrize("masked", [False, True])
def test_linear_steps(steps, masked):
    leaves, options = cases.make(steps, (3, 7), 130, 270 if masked else 9)
    if masked:
        options["mask"] = torch.rand(3, 7) < 0.6
        for name in leaves.keys() & {"input", "residual"}:
            leaves[name].data[~options["mask"]] = math.nan
    linear.assert_is_the_definition(TRITON, leaves, **options)


@pytest.mark.parametrize("steps", ["pre-norm", "all"])
def test_a_norm_wider_than_a_tile(steps, monkeypatch):
    monkeypatch.setattr(launch, "WIDEST_TILE", 128)
    leaves, options = cases.make(steps, (5,), 150, 270)
    linear.assert_is_the_definition(TRITON, leaves, **options)


def test_linear_edges():
    linear.test_any_strides(TRITON)
    linear.test_values_and_gradients(TRITON, "all", ((0, 2), 5, 5))
    for name in ("input", "weight", "bias", "residual", "norm_bias"):
        linear.test_one_gradient_alone(TRITON, name)
    leaves, options = cases.make("pre-norm")
    for name in ("weight", "input_norm_bias"):
        one = {key: x.detach().requires_grad_(key == name) for key, x in leaves.items()}
        linear.assert_is_the_definition(TRITON, one, **options)


@pytest.mark.parametrize("steps", ["relu", "residual", "pre-norm", "all"])
@pytest.mark.parametrize("autocast", [False, True])
def test_linear_in_16_bits(steps, autocast):
    leaves, options = cases.make(steps)
    narrow = {name: x.detach().bfloat16() for name, x in leaves.items()}

    def run(backend, dtype, casts):
        given = {name: x.detach().to(dtype).requires_grad_() for name, x in narrow.items()}
        with torch.autocast("cpu", torch.bfloat16, casts):
            return cases.results(fused_linear, given, **options, backend=backend)

    dtype = torch.float32 if autocast else torch.bfloat16
    found, plain = (run(backend, dtype, autocast) for backend in ("triton", "reference"))
    for name, exact in run("reference", torch.float64, False).items():
        assert found[name].dtype == plain[name].dtype
        assert_close_to_oracle(found[name].bfloat16(), exact, plain[name], name, floor=1)


def test_pooled_linear():
    pooled.test_values_and_gradients(TRITON, (3, 70, 70, 40), True)


@pytest.mark.parametrize("used", [(0, 1, 2, 3), (1, 3)], ids=str)
def test_pass_summary(used):
    summary.test_values_and_gradients(TRITON, (2, 70, 70, 40, 70), used)


@pytest.mark.parametrize("sizes", [(3, 5, 7, 7, 0), (3, 170, 67, 67, 100)], ids=str)
def test_moments_and_scores(sizes):
    scores.test_the_state_and_the_scores(TRITON, *sizes)


@pytest.mark.parametrize("value", [3.0, 1e30, math.nan])
def test_constant_and_enormous_tokens(value):
    scores.test_constant_and_enormous_tokens_leave_a_finite_state(TRITON, value)


@pytest.mark.parametrize("op", ["permuted_attention", "fused_linear", "learned_orders"])
def test_a_sound_kernel_passes_its_proof(op):
    """These have bf16, or shapes that no other test has, within the tolerance that users get."""
    with proofs.waived():
        assert prove.failure(op, "triton", "cpu") is None


def test_the_tuners_jobs_pass_and_reach_every_kernel_in_the_table(monkeypatch):
    monkeypatch.setattr(tune, "_MATRICES", ((2, 9),))
    monkeypatch.setattr(tune, "_SAMPLES", (2, 9))
    monkeypatch.setattr(tune, "_PLANS", (2, 9, 5))
    with tuning.trial({}) as trial:
        for job in tune._jobs([(2, 2, 20, 16)], torch.bfloat16, 2, 1):
            assert not judge(job, "triton", "cpu", job.dtypes[0]).failure, job.name
    assert {key.kernel for key in trial.used} == tuning.CHOICES.keys()
