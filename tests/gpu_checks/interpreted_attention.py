"""The attention kernels in the strict interpreter, against the float64 oracle.

A tile step takes tens of milliseconds here, so these are few cases that reach every path.
"""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from bayes_kernels._attention import triton as backend
from bayes_kernels._attention.triton import launch, layout, prepare, softmax, tiles
from tests.backends import Target
from tests.kernels.attention.cases import Case

TRITON = Target("triton")
BF16, FP16 = torch.bfloat16, torch.float16


def small(**options):
    return Case(**{"batch": 1, "heads": 1, "k": 2, "radius": 1} | options)


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """Uninitialised memory holds NaN, and a program sums several items, as at full size."""
    monkeypatch.setattr(launch, "SUMMING_PROGRAMS", 4)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def direct(monkeypatch):
    """Shares the far field at any length, and collects the flags that forward returns."""
    monkeypatch.setattr(layout, "SHARE_FROM", 0)
    monkeypatch.setattr(layout, "GATHER_COST", 0)
    flags, forward = [], backend.forward
    monkeypatch.setattr(backend, "forward", lambda *args: flags.append(forward(*args)))
    return flags


def swap(case, m, first, second):
    case.positions[m, :, [first, second]] = case.positions[m, :, [second, first]]


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "heads": 2, "n": 20, "mask": "holes", "dropout": 0.3, "block": 8},
        {"dtype": BF16, "n": 70, "d": 31, "mask": "left", "causal": True, "reduce": "mean"},
        {"dtype": FP16, "heads": 2, "n": 20, "mask": "float_pairs", "reduce": "none", "block": 32},
        {"n": 33, "mask": "pairs", "causal": True, "radius": 20, "block": 33, "scale": -0.7},
        {"dtype": BF16, "n": 9, "d": 256, "radius": 130, "k": 1, "mask": "queries"},
        {"n": 1, "d": 1, "radius": 0, "batch": 2, "per_sample": False},
    ],
    ids=str,
)
def test_short_sequences(options):
    small(**options).check(TRITON)


def test_local_orders_never_take_the_direct_formula(direct):
    case = small(dtype=BF16, n=192, spread=1.0, reduce="mean")
    case.query = 2 * (case.key + case.key.roll(1, 2))
    case.bias.fill_(-30)
    case.check(TRITON)
    assert not direct[0].any()


@pytest.mark.parametrize(
    "options",
    [
        {"n": 96, "dropout": 0.2},
        {"n": 100, "mask": "left", "causal": True, "reduce": "mean", "seed": 1},
        {"n": 170, "dtype": FP16, "mask": "float_pairs", "reduce": "none"},
    ],
    ids=str,
)
def test_strays_are_gathered(direct, options):
    case = small(**options)
    case.bias = torch.tensor([[100.0 if case.causal else 3.0, 0.5, -0.5]])
    case.check(TRITON)
    assert not direct[0].any()


def cancelling():
    """In the second pass, query 5 looks only at key 70, which a bias of -inf takes away."""
    case = small(n=75, spread=0.0)
    swap(case, 1, 6, 70)
    case.query[:, :, 5] = 8 * case.key[:, :, 70]
    case.bias[0, 2] = -math.inf
    return case


def test_only_a_tile_that_would_cancel_takes_the_direct_formula(direct):
    cancelling().check(TRITON)
    assert direct[0].nonzero().tolist() == [[0, 0, 1, 0]]


def test_a_wide_band_widens_the_window_and_is_not_gathered(direct, monkeypatch):
    monkeypatch.setattr(layout, "GATHER_COST", 32)
    case = small(n=130, radius=14, k=1, spread=0.0, reduce="mean")
    swap(case, 0, 0, 129)
    case.check(TRITON)
    assert direct[0].flatten().tolist() == [1, 0, 0, 0, 1]


def test_nan_in_padding_changes_nothing(direct):
    case = small(n=50, k=1, mask="holes", block=16)
    clean = case.run(TRITON)
    padding = ~case.attn_mask[:, :, 0]
    case.key[padding], case.value[padding] = math.nan, math.inf
    case.attn_mask = case.attn_mask.repeat(1, 1, case.n, 1)
    torch.testing.assert_close(case.run(TRITON), clean, rtol=0, atol=0)


def test_a_sample_of_only_padding_gives_zeros(direct):
    case = small(n=20, mask="right", block=8)
    case.attn_mask[:], case.ranks[:] = False, -1
    assert not any(x.any() for x in case.run(TRITON).values())


def spread_out(x, axis):
    """The same values, with one axis so strided that its offsets pass 2**31."""
    x = x.movedim(axis, 0).contiguous()
    step = 2**31 // (len(x) - 1) + 1
    torch.use_deterministic_algorithms(False)  # or every page would be filled
    wide = torch.empty_strided(x.shape, (step, *x.stride()[1:]), dtype=x.dtype)
    return wide.copy_(x).movedim(0, axis)


def test_any_strides_and_offsets_past_2_to_the_31():
    case = small(dtype=FP16, heads=3, n=5, d=4, mask="pairs", reduce="mean")
    plain = case.run(TRITON)
    case.query, case.key = spread_out(case.query, 1), spread_out(case.key, 2)
    case.value, case.attn_mask = spread_out(case.value, 3), spread_out(case.attn_mask, 2)
    case.bias, case.positions = (
        case.bias.mT.contiguous().mT,
        case.positions.repeat(1, 1, 2)[..., :5],
    )
    torch.testing.assert_close(case.run(TRITON), plain, rtol=0, atol=0)


def with_bad_indices():
    case = small(n=50, k=1, block=16)
    case.positions[0, 0, :6] = torch.tensor([-1, -(2**40), 50, 2**32 + 3, 2**31 - 1, 7])
    case.positions[0, 0, 30:] = 7
    case.ranks = case.positions[0].flip(1)
    return case


def test_bad_indices_are_refused_on_the_cpu():
    with pytest.raises(ValueError, match="positions"):
        with_bad_indices().run(TRITON)


def test_bad_indices_stay_in_bounds_where_nothing_checks_them(direct, monkeypatch):
    monkeypatch.setattr(backend, "check_index_values", lambda *args: None)
    assert with_bad_indices().run(TRITON)["out"].isfinite().all()


def test_planted_bug_trusting_positions(monkeypatch):
    @triton.jit
    def unchecked(places, tokens, n):
        return tl.load(tiles.address(places, 0, tokens), mask=tokens < n, other=-1).to(tl.int32)

    monkeypatch.setattr(prepare, "_load_places", unchecked)
    monkeypatch.setattr(backend, "check_index_values", lambda *args: None)
    with pytest.raises(InterpreterError, match="OutOfBounds"):
        with_bad_indices().run(TRITON)


def test_planted_bug_ignoring_cancellation(direct, monkeypatch):
    monkeypatch.setattr(softmax, "MIN_REMAINING", tl.constexpr(-math.inf))
    with pytest.raises(AssertionError, match="out: error"):
        cancelling().check(TRITON)
