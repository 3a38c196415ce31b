"""Every backend's matchings are optimal: by a float64 certificate, and against SciPy."""

import math

import pytest
import torch
from torch.utils._pytree import tree_map_only

from bayes_kernels import linear_assignment
from tests.backends import on
from tests.kernels.sinkhorn.oracle import has_better_matching

pytestmark = on("linear_assignment")


def _rank_one(shape):
    return torch.rand(*shape[:2], 1).double() * torch.rand(shape[0], 1, shape[2]).double()


def _sparse(shape):
    allowed = (torch.rand(shape) < 0.2) | torch.eye(*shape[1:], dtype=torch.bool)
    return torch.randn(shape).where(allowed, math.inf)[..., torch.randperm(shape[2])]


COSTS = {
    "gaussian": lambda shape: torch.randn(shape, dtype=torch.float64),
    "constant": torch.ones,
    "tied": lambda shape: torch.randint(3, shape),
    "integer": lambda shape: torch.randint(-1000, 1000, shape),
    "tiny": lambda shape: 1e-41 * torch.randn(shape).double(),  # subnormal in fp32
    "huge": lambda shape: 3e38 * (2 * torch.rand(shape).double() - 1),
    "wide_ranging": lambda shape: 10 ** (60 * torch.rand(shape).double() - 30),
    # fp32 sums cannot tell these costs apart, though the costs themselves differ.
    "offset_rows": lambda shape: torch.rand(shape) + 1e6 * torch.randint(2, (*shape[:2], 1)),
    "offset_columns": lambda shape: torch.rand(shape) + 1e6 * torch.randint(2, (shape[2],)),
    "nearly_tied": lambda shape: torch.randint(3, shape) + 1e-7 * torch.rand(shape).double(),
    "rank_one": _rank_one,
    "sparse": _sparse,
}
SHAPES = [(9, 1, 1), (9, 4, 4), (3, 16, 16), (2, 37, 37), (3, 7, 19), (3, 19, 7), (2, 1, 5)]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def solve(target, cost, **options):
    cost, options = tree_map_only(torch.Tensor, lambda x: x.to(target.device), (cost, options))
    return linear_assignment(cost, **options, backend=target.backend).cpu()


def matched_costs(cost, columns):
    """Checks that `columns` is a full matching of one matrix, and lists its costs."""
    rows = (columns >= 0).nonzero()[:, 0]
    assert len(rows) == len(columns[rows].unique()) == min(cost.shape) and columns.min() >= -1
    return cost[rows, columns[rows]].double()


@DTYPES
@pytest.mark.parametrize("kind", COSTS)
def test_no_exchange_improves_the_matching(target, kind, dtype):
    for shape in SHAPES:
        costs = COSTS[kind](shape).to(dtype)
        for cost, columns in zip(costs, solve(target, costs), strict=True):
            rounding = 1e-14 * matched_costs(cost, columns).abs().sum().item()
            if shape[1] > shape[2]:
                cost, columns = cost.T, columns.argsort()[-shape[2] :]
            assert not has_better_matching(cost, columns, rounding), shape


@DTYPES
@pytest.mark.parametrize("kind", COSTS)
def test_reaches_scipys_cost(target, kind, dtype):
    optimize = pytest.importorskip("scipy.optimize")
    large = [] if target.backend == "reference" else [(2, 130, 130), (1, 70, 150), (1, 330, 330)]
    for index, shape in enumerate([*SHAPES, *large]):
        maximize = index % 2 == 1
        costs = COSTS[kind](shape).to(dtype) * (-1 if maximize else 1)
        for cost, columns in zip(costs, solve(target, costs, maximize=maximize), strict=True):
            best = cost[optimize.linear_sum_assignment(cost.double(), maximize)].double()
            gap = math.fsum([*matched_costs(cost, columns).tolist(), *(-best).tolist()])
            assert abs(gap) <= 1e-14 * best.abs().sum(), shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32, torch.bool], ids=str)
def test_other_dtypes(target, dtype):
    cost = torch.randint(5, (6, 6)).to(dtype)
    assert not has_better_matching(cost, solve(target, cost))


def test_integers_beyond_fp32(target):
    assert solve(target, 2**40 + torch.eye(2, dtype=torch.int64)).tolist() == [1, 0]


@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (0, 3), (0, 4, 4), (2, 0, 3, 3), (2, 3, 0)])
def test_empty(target, shape):
    columns = solve(target, torch.zeros(shape))
    assert columns.dtype == torch.int64 and torch.equal(columns, torch.full(shape[:-1], -1))


@DTYPES
def test_strides(target, dtype):
    wide = torch.randn(3, 40, 42, dtype=dtype, device=target.device)
    for cost in (wide.mT, wide[:, ::2, 1::2], wide[:1].expand(2, 3, 40, 42), wide.permute(1, 2, 0)):
        assert torch.equal(solve(target, cost), solve(target, cost.contiguous()))


@pytest.mark.parametrize("shape", [(4, 4), (20, 20), (5, 9), (9, 5)])
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("fault", ["nan", "-?inf", "infeasible"])
def test_an_unsolvable_item_is_named_or_marked(target, fault, maximize, shape):
    sign = -1 if maximize else 1
    cost = torch.randn(2, 9, *shape)
    clean = solve(target, sign * cost, maximize=maximize)
    if fault == "infeasible":  # two of the shorter side can only take the same partner
        (cost[1, 2].T if shape[0] > shape[1] else cost[1, 2])[1:3, 1:] = math.inf
    else:
        cost[1, 2, -1, -1] = math.nan if fault == "nan" else -math.inf
    with pytest.raises(ValueError, match=rf"cost\[1, 2\] (holds|is) {fault};"):
        solve(target, sign * cost, maximize=maximize)
    clean[1, 2] = -1
    assert torch.equal(solve(target, sign * cost, maximize=maximize, check=False), clean)


@pytest.mark.parametrize("n", [1, 3, 20])
def test_wholly_forbidden_rows_and_columns(target, n):
    cost = torch.randn(3, n, n)
    cost[0], cost[1, -1], cost[2, :, -1] = math.inf, math.inf, math.inf
    assert (solve(target, cost, check=False) == -1).all()


@pytest.mark.parametrize("fill", [1e30, -1e18, torch.finfo(torch.float32).max])
@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize("forbidden", [0, 2])
def test_a_padded_row_does_not_round_the_others_away(target, fill, row, forbidden):
    cost = torch.rand(20, 8, 8)
    cost[:, row, :forbidden], cost[:, row, forbidden:] = torch.inf, 0
    expected = solve(target, cost)
    cost[:, row, forbidden:] = fill
    assert torch.equal(solve(target, cost), expected)
