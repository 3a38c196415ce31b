"""`max_cost`: partial matchings, against SciPy, lap and exact arithmetic."""

import math

import pytest
import torch

from tests.backends import on
from tests.kernels.assignment.oracle import assert_best, exact_pairs, random_sizes
from tests.kernels.assignment.test_parity import COSTS, DTYPES, solve
from tests.kernels.assignment.test_ragged import assert_blocks_are_solved

pytestmark = on("linear_assignment")


@DTYPES
@pytest.mark.parametrize("kind", COSTS)
def test_reaches_scipys_cost(target, kind, dtype, shapes=((6, 21, 21), (4, 9, 40), (4, 40, 18))):
    for index, shape in enumerate(shapes):
        cost = COSTS[kind](shape).to(dtype)
        values = cost[cost.isfinite()].double().sort().values
        for share in (0.1, 0.6):  # some pairs cost exactly the gate
            gate, sizes = values[int(share * len(values))].item(), random_sizes(*shape)
            assert_blocks_are_solved(target, cost, *sizes, maximize=index % 2 == 1, max_cost=gate)


@DTYPES
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("shape", [(3, 31, 33), (3, 64, 97), (3, 150, 70)], ids=str)
def test_a_gate_that_leaves_few_pairs(target, shape, sign, dtype):
    """The CPU then solves lists of pairs, which it reads in the order of memory."""
    cost = torch.randint(-4, max(shape) * 4, shape).to(dtype)  # two or three pairs a row, with ties
    cost[1] += 4.5  # of one size, and so not levelled
    options = {"max_cost": 6 * sign, "maximize": sign < 0}
    found = solve(target, sign * cost, **options)
    for item, columns in zip(cost, found, strict=True):
        assert_best(item, columns, 6)
    given = (sign * cost).to(target.device)
    for strided in (given.mT.contiguous().mT, given.repeat_interleave(2, -1)[..., ::2]):
        assert torch.equal(solve(target, strided, **options), found)
    given[0, -1, -1], given[1, 0, 9], found[:2] = math.nan, -sign * math.inf, -1
    assert torch.equal(solve(target, given, **options, check=False), found)


@pytest.mark.parametrize("allowed", [0.04, 0.5])
@pytest.mark.parametrize("values", [1, 3, 1000])
def test_many_rows_that_compete_for_the_same_columns(target, values, allowed):
    """The CPU cuts their searches short, once one has found that no column is free."""
    cost = 5 + torch.randint(values, (3, 130, 140)).float()
    cost = cost.where(torch.rand_like(cost) < allowed, math.inf)
    cost[:, torch.arange(130) % 10 > 0, 45:] = math.inf
    for max_cost in (6 + values, 1e6):
        for item, columns in zip(cost, solve(target, cost, max_cost=max_cost), strict=True):
            assert_best(item, columns, max_cost)


@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (30, 30), (40, 55), (55, 40), (330, 340)])
def test_equals_laps_matching(target, shape):
    lap = pytest.importorskip("lap")
    cost = torch.cdist(*(torch.rand(n, 2, dtype=torch.float64) for n in shape))
    for gate in (0.05, 0.3)[: 1 if target.backend == "reference" and shape[0] > 99 else 2]:
        expected = lap.lapjv(cost.numpy(), extend_cost=True, cost_limit=gate)[1]
        assert solve(target, cost, max_cost=gate).tolist() == expected.tolist()


@DTYPES
@pytest.mark.parametrize("max_cost", [1e9, 1e30, 1.7e308, math.inf])
def test_a_huge_gate_rounds_nothing_away(target, max_cost, dtype, count=20):
    """Rows compete for few columns, so some must be left out, beside one huge cost."""
    cost = torch.randn(count, 7, 7, dtype=dtype).where(torch.rand(count, 7, 7) < 0.6, math.inf)
    cost[:, :5, 2:] = math.inf
    cost[::2] = cost[::2].mT.clone()
    cost[::3, 5:], cost[::3, :, 5:] = math.inf, math.inf
    cost[::3, 5, 5], cost[::3, 6, 6], cost[::3, 5, 6] = 0, 0, 1e18
    cost = cost[:, torch.randperm(7)]
    for item, columns in zip(cost, solve(target, cost, max_cost=max_cost), strict=True):
        assert_best(item, columns, max_cost, exact_pairs)


@pytest.mark.parametrize("fill", [1e30, -1e18])
def test_a_padded_row_under_the_gate_does_not_round_the_others_away(target, fill, count=20):
    cost = torch.rand(count, 8, 8).index_fill(1, torch.tensor(2), fill)
    cost[::2] = cost[::2].where((torch.arange(8)[:, None] - torch.arange(8)) % 8 < 3, math.inf)
    assert torch.equal(solve(target, cost, max_cost=1e35), solve(target, cost))


def test_the_gate_is_weighed_against_costs_near_the_largest_double(target):
    cost = torch.rand(5, 6, 6, dtype=torch.float64)
    expected = solve(target, cost, max_cost=0.4)
    assert torch.equal(solve(target, 2.0**1020 * cost, max_cost=2.0**1020 * 0.4), expected)


def test_one_good_pair_may_beat_two_poor_ones(target):
    cost = torch.tensor([[0.0, 3.0], [3.0, math.inf]])
    assert solve(target, cost, max_cost=5).tolist() == [0, -1]
    assert solve(target, cost, max_cost=7).tolist() == [1, 0]
    assert solve(target, -cost, max_cost=-math.inf, maximize=True).tolist() == [1, 0]


@DTYPES
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("value", [0.0, 0.7, -0.1, 3e38])
def test_a_pair_at_the_gate_is_left_out(target, value, sign, dtype):
    cost = torch.full((1, 2), value, dtype=dtype)
    gate = cost[0, 0].item()
    past = math.nextafter(gate, sign * math.inf) if gate else sign * 1e-300
    assert solve(target, cost, max_cost=gate, maximize=sign < 0).item() == -1
    assert solve(target, cost, max_cost=past, maximize=sign < 0).item() >= 0


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)], ids=str)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_bad_cost_is_named_but_no_pairs_is_no_fault(target, value, shape):
    cost = torch.rand(4, *shape)
    cost[0], cost[1] = math.inf, 2
    expected = solve(target, cost, max_cost=1.5)
    assert (expected[:2] == -1).all() and (expected[2:] >= 0).sum() == 6
    assert (solve(target, cost, max_cost=-1e300) == -1).all()
    cost[2, -1], expected[2] = math.inf, -1
    cost[2, -1, -1] = value
    with pytest.raises(ValueError, match=rf"cost\[2\] holds {value}"):
        solve(target, cost, max_cost=1.5)
    assert torch.equal(solve(target, cost, max_cost=1.5, check=False), expected)
