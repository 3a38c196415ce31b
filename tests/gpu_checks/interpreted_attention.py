"""The attention kernels in the strict interpreter, against the float64 oracle.

A tile step takes tens of milliseconds here, so these are few cases that reach every path.
"""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from bayes_kernels._ops.attention import triton as backend
from bayes_kernels._ops.attention.triton import launch, prepare, softmax, tiles
from tests.backends import Target
from tests.gpu_checks.far_field import BF16, FP16, Strays, Windows, cancelling, small
from tests.kernels.attention.cases import check_masked_queries

TRITON = Target("triton")


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """Uninitialised memory holds NaN, and a program sums several items, as at full size."""
    monkeypatch.setattr(launch, "SUMMING_WARPS", 4)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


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


@pytest.mark.parametrize("reduce", ["mean_var", "none"])
def test_rows_outside_the_query_mask(reduce):
    check_masked_queries(
        small(n=20, k=2, mask="holes", block=8, queries=0.6, reduce=reduce), TRITON
    )


def test_no_saved_entry_is_left_uninitialised(monkeypatch):
    """Deterministic mode fills new memory with this value."""
    tables, forward = [], backend.forward
    monkeypatch.setattr(backend, "forward", lambda *args: tables.append(args[-1]) or forward(*args))
    small(n=70, k=1, mask="holes", block=8, dropout=0.1, queries=0.02).run(TRITON)
    assert (tables[0] != torch.iinfo(torch.int32).max).all()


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
    case = small(n=70, k=1, block=16)
    case.positions[0, 0, :6] = torch.tensor([-1, -(2**40), 70, 2**32 + 3, 2**31 - 1, 7])
    case.positions[0, 0, 30:] = 7
    case.ranks = case.positions[0].flip(1)
    return case


def test_bad_indices_are_refused_on_the_cpu():
    with pytest.raises(ValueError, match="positions"):
        with_bad_indices().run(TRITON)


def test_planted_bug_trusting_positions(monkeypatch):
    @triton.jit
    def unchecked(places, tokens, n):
        return tl.load(tiles.address(places, 0, tokens), mask=tokens < n, other=-1).to(tl.int32)

    monkeypatch.setattr(prepare, "_load_places", unchecked)
    monkeypatch.setattr(backend, "check_index_values", lambda *args: None)
    with pytest.raises(InterpreterError, match="OutOfBounds"):
        with_bad_indices().run(TRITON)


class TestWindows(Windows):
    target = TRITON


class TestStrays(Strays):
    target = TRITON

    def test_bad_indices_stay_in_bounds_where_nothing_checks_them(self, direct, monkeypatch):
        monkeypatch.setattr(backend, "check_index_values", lambda *args: None)
        assert with_bad_indices().run(TRITON)["out"].isfinite().all()

    def test_planted_bug_ignoring_cancellation(self, direct, monkeypatch):
        monkeypatch.setattr(softmax, "MIN_REMAINING", tl.constexpr(-math.inf))
        with pytest.raises(AssertionError, match="out: error"):
            cancelling().check(TRITON)
