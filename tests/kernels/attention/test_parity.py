"""Every backend against the float64 oracle, in values and gradients."""

import math
import random

import pytest
import torch

from tests.backends import on
from tests.kernels.attention.cases import Case

pytestmark = on("permuted_attention")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
REDUCTIONS = ["mean", "mean_var", "none"]
MASKS = "right left holes float_keys head_keys queries pairs square float_pairs".split()  # noqa: SIM905


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_reductions(target, dtype, reduce):
    results = Case(dtype=dtype, reduce=reduce).check(target)
    assert reduce != "mean_var" or results["var"].dtype == torch.float32


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, *MASKS])
def test_masks(target, mask, causal):
    Case(mask=mask, causal=causal, reduce="mean" if causal else "mean_var").check(target)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("mask", [None, "holes"])
def test_dropout_draws_the_documented_mask(target, mask, reduce):
    Case(mask=mask, reduce=reduce, dropout=0.3).check(target)


SHAPES = [
    *({"d": d} for d in (1, 8, 31, 80, 96, 256)),
    *({"n": n} for n in (1, 2, 65, 129, 300)),
    *({"radius": radius} for radius in (0, 36, 37, 50)),
    {"k": 1},
    {"k": 64, "n": 20, "batch": 1},
    {"per_sample": False, "spread": 0.5},
    {"scale": -0.7},
]


@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(target, shape, reduce):
    Case(**shape, reduce=reduce).check(target)


@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
@pytest.mark.parametrize("value", [-30, -math.inf, 25, 100])
@pytest.mark.parametrize("where", [slice(None), slice(2, 4)], ids=["band", "two_offsets"])
def test_extreme_bias(target, value, where, reduce):
    case = Case(reduce=reduce, causal=value < 0, dropout=0.1, spread=1.0)
    case.bias[0, where] = value
    case.check(target)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [-1, -3, -6, -30])
def test_negative_bias_where_scores_peak_on_near_keys(target, value, dtype):
    case = Case(dtype=dtype, spread=0.5, reduce="mean" if value == -6 else "mean_var")
    case.query = 2 * (case.key + case.key.roll(1, 2))
    case.bias.fill_(value)
    case.check(target)


@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
@pytest.mark.parametrize("level", [-60, -30, 30, 60, 85])
def test_scores_far_from_zero_with_values_far_from_one(target, level, reduce):
    """The CPU kernel subtracts nothing from scores that are sure to be within about 66."""
    case = Case(scale=1.0, causal=True, spread=1.0, block=8, reduce=reduce)
    case.query, case.key = case.query / 4, case.key / 4
    case.query[..., 0], case.key[..., 0] = level / 8, 8
    case.bias[0] -= 4
    results = case.check(target, floor=256)  # a score's rounding error grows with its size
    if reduce == "mean":
        factor = 2.0 ** math.copysign(80, level)
        case.value = case.value * factor
        torch.testing.assert_close(case.run(target)["out"] / factor, results["out"])


@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
def test_long_sequences_that_threads_share(target, reduce):
    case = Case(n=780, d=4, heads=1, k=1 + (reduce == "mean_var"), mask="right", reduce=reduce)
    case.attn_mask = torch.arange(case.n) < torch.tensor([500, 780]).view(2, 1, 1, 1)
    case.check(target)


@pytest.mark.parametrize("value", [None, -math.inf, 100])
def test_scores_in_the_thousands(target, value):
    case = Case(scale=1.0)
    # Integers make the scores exact, so that a lucky rounding cannot set the tolerance.
    case.query, case.key = (torch.randint(-3, 4, case.query.shape).float() for _ in range(2))
    case.query[..., 0], case.key[..., 0] = 4, 1000
    if value is not None:
        case.bias[:, 2:5] = value
    case.check(target, floor=1000)  # the query's gradient cancels terms of the keys' size


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask", ["holes", "pairs"])
def test_mask_of_the_lowest_float(target, mask, dtype):
    case = Case(mask=mask, dtype=dtype)
    case.attn_mask[0] = False  # PyTorch's attention averages such a sample's values
    case.attn_mask = torch.where(case.attn_mask, 0, torch.finfo(dtype).min).to(dtype)
    case.check(target)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    "options",
    [
        {"block": 37},
        {"block": 64, "mask": "right", "dropout": 0.2},
        {"block": 8, "mask": "left", "causal": True, "spread": 1.0},
        {"block": 20, "mask": "holes", "n": 70},
        {"block": 1, "n": 5},
        {"block": 16, "mask": "float_pairs", "per_sample": False},
        {"block": 16, "dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_relaxed_gradient(target, options, reduce):
    Case(**options, reduce=reduce).check(target)


def test_relaxed_gradient_with_ranks_in_any_order(target):
    case = Case(block=8)
    case.ranks = torch.stack([torch.randperm(case.n) for _ in range(case.batch)])
    case.ranks[:, ::5] = -1
    case.check(target)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("rows", [{"live": 0.3}, {"queries": 0.5}, {"live": 0.0}], ids=str)
def test_rows_without_a_gradient_or_a_query(target, rows, reduce):
    case = Case(**rows, n=70, block=12, mask="right", dropout=0.2, spread=1.0, reduce=reduce)
    case.bias[0] -= 4  # some rows then take the direct formula
    case.check(target)


@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
def test_relaxed_gradient_of_an_order_that_repeats_block_by_block(target, reduce):
    case = Case(n=70, block=16, live=0.5, reduce=reduce)
    index, within = torch.arange(case.n), torch.rand(case.k, 16)
    case.positions = (index // 16 + within[:, index % 16]).argsort().argsort()
    case.check(target)


@pytest.mark.parametrize("heads", [2, 9])
def test_relaxed_gradient_too_large_to_copy_for_each_head(target, heads):
    """A task of the CPU kernel then takes several heads, with one bias or with several."""
    Case(batch=5, heads=heads, n=20, block=170, per_sample=False, reduce="mean").check(target)


@pytest.mark.parametrize("seed", range(24))
def test_random_combinations(target, seed):
    pick = random.Random(seed).choice
    Case(
        batch=pick([1, 3]),
        heads=pick([1, 2, 3]),
        n=pick(range(1, 80)),
        d=pick(range(1, 70)),
        k=pick(range(1, 7)),
        radius=pick(range(12)),
        dtype=pick([torch.float32, *DTYPES]),
        reduce=pick(REDUCTIONS),
        mask=pick([None, *MASKS]),
        causal=pick([False, True]),
        dropout=pick([0.0, 0.25]),
        spread=pick([0.5, 1e6]),
        per_sample=pick([False, True]),
        block=pick([0, 0, 7, 32]),
        queries=pick([1.0, 0.6]),
        live=pick([1.0, 0.4]),
        seed=seed,
    ).check(target)
