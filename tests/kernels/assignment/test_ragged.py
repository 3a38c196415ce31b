"""`sizes`: each item is its own block, whatever lies around it."""

import math

import pytest
import torch

from tests.backends import on
from tests.kernels.assignment.oracle import assert_best, padded, random_sizes
from tests.kernels.assignment.test_parity import COSTS, DTYPES, solve

pytestmark = on("linear_assignment")


def assert_blocks_are_solved(target, cost, rows, columns, *, maximize=False, max_cost=None):
    sign = -1 if maximize else 1
    gate = None if max_cost is None else sign * max_cost
    given = sign * padded(cost, rows, columns)
    found = solve(target, given, sizes=(rows, columns), maximize=maximize, max_cost=gate)
    for item, r, c, matched in zip(cost, rows, columns, found, strict=True):
        assert_best(item[:r, :c], matched, max_cost)


@DTYPES
@pytest.mark.parametrize("kind", [kind for kind in COSTS if kind != "sparse"])
def test_tall_wide_and_empty_blocks_in_one_batch(target, kind, dtype):
    for index, shape in enumerate([(9, 21, 21), (6, 7, 40), (6, 40, 18), (4, 1, 9), (4, 9, 1)]):
        cost = COSTS[kind](shape).to(dtype)
        assert_blocks_are_solved(target, cost, *random_sizes(*shape), maximize=index % 2 == 1)


@pytest.mark.parametrize("max_cost", [None, 0.002])
@pytest.mark.parametrize("tall", [False, True])
def test_blocks_on_both_sides_of_the_shortlists_threshold(target, tall, max_cost):
    targets = torch.tensor([50, 3, 0, 33, 8, 41, 17, 20])
    queries = torch.tensor([900, 319, 900, 320, 5, 512, 128, 321])
    cost = torch.rand(8, 50, 900) * torch.rand(8, 1, 900)  # the rows compete
    arguments = (cost.mT.contiguous(), queries, targets) if tall else (cost, targets, queries)
    assert_blocks_are_solved(target, *arguments, max_cost=max_cost)


@pytest.mark.parametrize("shape", [(65_536, 64), (64, 65_536)], ids=str)
def test_a_very_long_side(target, shape):
    if target.backend == "triton":
        pytest.skip("beyond its limit")
    sizes = (torch.tensor([n - 3]) for n in shape)
    assert_blocks_are_solved(target, torch.rand(1, *shape), *sizes)


@pytest.mark.parametrize("shape", [(6, 6), (5, 9), (9, 5)], ids=str)
def test_one_tensor_gives_squares(target, shape):
    sizes = torch.arange(6, dtype=torch.uint8)
    cost = padded(torch.randn(6, *shape), sizes, sizes)
    found = solve(target, cost.unflatten(0, (3, 2)).transpose(0, 1), sizes=sizes.view(3, 2).T)
    for n, matched in enumerate(found.transpose(0, 1).flatten(0, 1)):
        assert_best(cost[n, :n, :n], matched)
    assert torch.equal(solve(target, cost[4], sizes=sizes[4]), found[0, 2])


@pytest.mark.parametrize("shape", [(3, 7, 4), (3, 7, 0), (0, 7, 4)], ids=str)
def test_no_targets_at_all(target, shape):
    sizes = torch.full(shape[:1], 7), torch.full(shape[:1], 0)
    found = solve(target, torch.full(shape, math.nan), sizes=sizes)
    assert torch.equal(found, torch.full(shape[:2], -1))


@pytest.mark.parametrize("block", [(3, 4), (4, 3)], ids=str)
@pytest.mark.parametrize(
    ("value", "message"),
    [(math.nan, "holds nan"), (-math.inf, "holds -inf"), (math.inf, "is infeasible.* 3 pairs")],
)
def test_only_a_fault_inside_a_block_is_named(target, value, message, block):
    rows, columns = torch.tensor([(0, 2), block, (2, 2)]).T
    cost = padded(torch.rand(3, 5, 6), rows, columns)
    expected = solve(target, cost, sizes=(rows, columns))
    cost[1, :3, :3], expected[1] = value, -1
    with pytest.raises(ValueError, match=rf"cost\[1\] {message}"):
        solve(target, cost, sizes=(rows, columns))
    assert torch.equal(solve(target, cost, sizes=(rows, columns), check=False), expected)


@pytest.mark.parametrize("shape", [(4, 6), (6, 4)], ids=str)
def test_sizes_out_of_range_are_refused_on_the_cpu_and_clamped_on_a_gpu(target, shape):
    if target.device == "cpu":
        with pytest.raises(ValueError, match=r"sizes\[1\] is 5; expected 0 to 4"):
            solve(target, torch.rand(2, *shape), sizes=torch.tensor([4, 5]))
    else:
        assert_sizes_are_clamped(target, shape)


def assert_sizes_are_clamped(target, shape):
    cost, wild = torch.rand(4, *shape), torch.tensor([-1, 2**40, 5, -(2**40) + 2])
    other = torch.tensor([3, 7, 2**32 + 1, 3])
    assert torch.equal(solve(target, cost, sizes=wild), solve(target, cost, sizes=wild.clamp(0, 4)))
    tame = wild.clamp(0, shape[0]), other.clamp(0, shape[1])
    assert torch.equal(solve(target, cost, sizes=(wild, other)), solve(target, cost, sizes=tame))
