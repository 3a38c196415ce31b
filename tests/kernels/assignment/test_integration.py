"""Refusals, threads, and the op under PyTorch's machinery."""

import functools
import math

import pytest
import torch

from bayes_kernels import linear_assignment
from bayes_kernels._tools.bench.measure import thread_count
from tests.backends import Target, on, opcheck
from tests.kernels.assignment.oracle import random_sizes
from tests.kernels.assignment.test_parity import COSTS, DTYPES, matched_costs

each_backend = on("linear_assignment", every_isa=False)


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        ([[1.0]], "cost is a list"),
        (torch.eye(3).to_sparse(), "cost is sparse"),
        (torch.eye(3).cfloat(), "cost has dtype torch.complex64"),
        (torch.zeros(3), r"cost has shape \(3,\)"),
        (torch.full((2, 2), math.nan), "cost holds nan"),
    ],
)
def test_refusals(cost, message):
    with pytest.raises((ValueError, TypeError), match=message):
        linear_assignment(cost)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_cost": math.nan}, "max_cost is nan"),
        ({"max_cost": -math.inf}, "max_cost is -inf; expected a finite number, or inf"),
        ({"max_cost": math.inf, "maximize": True}, "max_cost is inf; .* or -inf"),
        ({"max_cost": 10**400}, "max_cost is beyond float64"),
        ({"max_cost": True}, "max_cost is a bool"),
        ({"max_cost": "1"}, "max_cost is a str"),
        ({"max_cost": torch.tensor(1.0)}, "max_cost is a Tensor"),
        ({"sizes": [1, 2]}, r"sizes\[0\] is of type int"),
        ({"sizes": torch.ones(2)}, "sizes has dtype torch.float32"),
        ({"sizes": torch.tensor([1])}, r"sizes has shape \(1,\)"),
        ({"sizes": torch.tensor([1, 1], device="meta")}, "sizes is on meta"),
        ({"sizes": (torch.tensor([3, -1]), torch.tensor([1, 1]))}, r"sizes\[0\]\[1\] is -1"),
        ({"sizes": (torch.tensor([3, 3]), torch.tensor([5, 4]))}, r"sizes\[1\]\[0\] is 5"),
    ],
)
def test_refusals_of_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        linear_assignment(torch.rand(2, 3, 4), **options)


@pytest.mark.parametrize("shape", [(1000, 4, 4), (5, 60, 60)], ids=str)
def test_every_thread_count_breaks_ties_alike(shape):
    sizes = random_sizes(*shape)
    cost, results = torch.randint(3, shape).float(), []
    for threads in (1, 2, 5):
        with thread_count(threads):
            gated = linear_assignment(cost, sizes=sizes, max_cost=0.5, backend="cpu")
            results.append(torch.stack([linear_assignment(cost, backend="cpu"), gated]))
        assert torch.equal(results[0], results[-1])


@on("linear_assignment", reference=False)
@DTYPES
@pytest.mark.parametrize("kind", COSTS)
def test_forbidden_columns_change_nothing_though_they_bring_in_shortlists(target, kind, dtype):
    cost = COSTS[kind]((2, 119, 120)).to(target.device, dtype)
    cost[1, :3, 2:] = math.inf  # infeasible
    wide = torch.nn.functional.pad(cost, (0, 213), value=math.inf)
    solve = functools.partial(linear_assignment, check=False, backend=target.backend)
    columns = solve(cost)
    assert (columns[0] >= 0).all() and (columns[1] == -1).all()
    assert torch.equal(solve(wide), columns)


@on("linear_assignment", reference=False)
@pytest.mark.parametrize("kind", ["distances", "tied"])
def test_more_than_1024_columns(target, kind):
    # With distances between points, the best matching often lies outside the shortlists.
    shape, points = (1100, 1100), torch.rand(2, 1100, 2)
    cost = torch.cdist(*points) if kind == "distances" else COSTS[kind](shape).float()
    best = cost[pytest.importorskip("scipy.optimize").linear_sum_assignment(cost)]
    columns = linear_assignment(cost.to(target.device), backend=target.backend).cpu()
    assert math.fsum(matched_costs(cost, columns).tolist()) == math.fsum(best.tolist())


@on("linear_assignment", reference=False)
@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**900])
@pytest.mark.parametrize("rows", [329, 330])
def test_large_matrices_beyond_the_range_of_fp32(target, rows, scale):
    cost = torch.randn(rows, 330, device=target.device).double()
    solve = functools.partial(linear_assignment, backend=target.backend)
    assert torch.equal(solve(scale * cost), solve(cost))


@on("linear_assignment")
def test_costs_near_the_largest_double(target):
    cost = 2 * torch.rand(20, 9, 9, dtype=torch.float64, device=target.device) - 1
    solve = functools.partial(linear_assignment, backend=target.backend)
    assert torch.equal(solve(1.7e308 * cost), solve(cost))


@on("linear_assignment")
@pytest.mark.parametrize("big", [1e18, -1e18])
def test_a_huge_finite_cost_does_not_swamp_the_others(target, big):
    cost = torch.randn(20, 9, 9, device=target.device)
    rest = linear_assignment(cost[:, 1:, 1:], backend=target.backend)
    if big > 0:
        cost[:, 0, 1:] = cost[:, 1:, 0] = big
    else:
        cost[:, 0, 0] = big
    assert torch.equal(linear_assignment(cost, backend=target.backend)[:, 1:], rest + 1)


@each_backend
def test_vmap_and_grad(target):
    cost = torch.randn(4, 3, 5, device=target.device)
    solve = functools.partial(linear_assignment, backend=target.backend)
    assert torch.equal(torch.func.vmap(solve, in_dims=1)(cost), solve(cost.transpose(0, 1)))
    chosen = torch.func.grad(lambda x: x.gather(2, solve(x).unsqueeze(2)).sum())(cost)
    assert torch.equal(chosen.argmax(2), solve(cost))


def ragged_and_gated(target):
    def solve(cost, rows, columns, gate=0.3):
        return linear_assignment(cost, sizes=(rows, columns), max_cost=gate, backend=target.backend)

    return solve


def ragged(target, count, r, c):
    return tuple(x.to(target.device) for x in (torch.rand(count, r, c), *random_sizes(count, r, c)))


@each_backend
def test_vmap_over_any_of_the_tensors(target):
    solve, (cost, rows, columns) = ragged_and_gated(target), ragged(target, 6, 4, 5)
    mapped = torch.func.vmap(solve, in_dims=1)(
        *(x.unflatten(0, (2, 3)) for x in (cost, rows, columns))
    )
    assert torch.equal(mapped.transpose(0, 1).flatten(0, 1), solve(cost, rows, columns))
    mapped = torch.func.vmap(solve, in_dims=(None, 0, None))(cost[0], rows, columns[0])
    assert torch.equal(mapped, solve(cost[0].expand_as(cost), rows, columns[0].expand(6)))


@each_backend
def test_compile_with_changing_sizes_and_gates(target):
    torch.compiler.reset()
    solve = ragged_and_gated(target)
    compiled = torch.compile(solve, fullgraph=True, backend="aot_eager")
    for shape, gate in (((3, 4, 5), 0.3), ((5, 7, 6), 0.5), ((5, 7, 6), 0.1), ((4, 2, 3), 1)):
        arguments = *ragged(target, *shape), gate
        assert torch.equal(compiled(*arguments), solve(*arguments))


@pytest.mark.parametrize("max_cost", [0.3, math.inf])
def test_an_exported_program_takes_other_sizes(max_cost):
    class Matcher(torch.nn.Module):
        def forward(self, cost, rows, columns):
            return linear_assignment(cost, sizes=(rows, columns), max_cost=max_cost)

    first, second = (ragged(Target("cpu"), *shape) for shape in ((3, 4, 5), (6, 9, 7)))
    free = [dict.fromkeys(range(x.dim()), torch.export.Dim.DYNAMIC) for x in first]
    program = torch.export.export(Matcher(), first, dynamic_shapes=free)
    assert torch.equal(program.module()(*second), Matcher()(*second))


@each_backend
def test_compile_keeps_the_check(target):
    torch.compiler.reset()
    solve = functools.partial(linear_assignment, backend=target.backend)
    compiled = torch.compile(solve, fullgraph=True, backend="aot_eager")
    for shape in ((2, 3, 5), (4, 7, 6)):
        cost = torch.randn(shape, device=target.device)
        assert torch.equal(compiled(cost), solve(cost))
    cost[2] = math.inf
    with pytest.raises(ValueError, match=r"cost\[2\] is infeasible"):
        compiled(cost)


@each_backend
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 1, 5, 3)], ids=str)
def test_opcheck(target, shape):
    cost = torch.randn(shape, device=target.device)
    rows, columns = torch.randint(4, (2, *shape[:-2]), device=target.device)
    opcheck("linear_assignment", target.backend, cost, None, None, True, True, None)
    opcheck("linear_assignment", target.backend, cost, rows, columns.int(), False, True, 0.5)
