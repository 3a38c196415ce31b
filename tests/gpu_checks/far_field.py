"""Cases for the shared far field, which run both in the interpreter and on a GPU."""

import math

import pytest
import torch

from bayes_kernels._ops.attention import triton as backend
from bayes_kernels._ops.attention.triton import layout
from tests.kernels.attention.cases import Case, check_masked_queries

BF16, FP16 = torch.bfloat16, torch.float16


def small(**options):
    return Case(**{"batch": 1, "heads": 1, "k": 2, "radius": 1} | options)


def swap(case, m, first, second):
    case.positions[m, ..., [first, second]] = case.positions[m, ..., [second, first]]


def cancelling(n=75, spread=0.0, **options):
    """In the second pass, query 5 looks only at a far key, which a bias of -inf takes away."""
    case, far = small(n=n, spread=spread, **options), n - 5
    slots = case.positions[1].flatten().tolist()
    swap(case, 1, slots.index(slots[5] + 1), far)
    case.query[:, :, 5] = 8 * case.key[:, :, far]
    case.bias[0, case.radius + 1] = -math.inf
    return case


def collect_flags(monkeypatch):
    """A list that receives what each forward call returns: the tiles on the direct formula."""
    flags, forward = [], backend.forward
    monkeypatch.setattr(backend, "forward", lambda *args: flags.append(forward(*args)))
    return flags


class FarField:
    """A subclass sets `target`."""

    @pytest.fixture
    def direct(self, monkeypatch):
        """Shares the far field at any length, and collects the flags."""
        monkeypatch.setattr(layout, "SHARE_FROM", 0)
        monkeypatch.setattr(layout, "GATHER_COST", 0)
        return collect_flags(monkeypatch)

    def test_local_orders_never_take_the_direct_formula(self, direct):
        case = small(dtype=BF16, n=192, spread=1.0, reduce="mean")
        case.query = 2 * (case.key + case.key.roll(1, 2))
        case.bias.fill_(-30)
        case.check(self.target)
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
    def test_strays_are_gathered(self, direct, options):
        case = small(**options)
        case.bias = torch.tensor([[100.0 if case.causal else 3.0, 0.5, -0.5]])
        case.check(self.target)
        assert not direct[0].any()

    def test_only_a_tile_that_would_cancel_takes_the_direct_formula(self, direct):
        cancelling().check(self.target)
        assert direct[0].nonzero().tolist() == [[0, 0, 1, 0]]

    def test_a_wide_band_widens_the_window_and_is_not_gathered(self, direct, monkeypatch):
        monkeypatch.setattr(layout, "GATHER_COST", 32)
        case = small(n=130, radius=14, k=1, spread=0.0, reduce="mean")
        swap(case, 0, 0, 129)
        case.check(self.target)
        assert direct[0].flatten().tolist() == [1, 0, 0, 0, 1]

    def test_nan_in_padding_changes_nothing(self, direct):
        case = small(n=50, k=1, mask="holes", block=16)
        clean = case.run(self.target)
        padding = ~case.attn_mask[:, :, 0]
        case.key[padding], case.value[padding] = math.nan, math.inf
        case.attn_mask = case.attn_mask.repeat(1, 1, case.n, 1)
        # The new mask takes another kernel, which a compiler may round in another way.
        slack = 0 if self.target.device == "cpu" else 1e-5
        torch.testing.assert_close(case.run(self.target), clean, rtol=slack, atol=slack)

    @pytest.mark.parametrize("reduce", ["mean", "mean_var"])
    def test_masked_queries_stay_out_of_the_far_field_and_the_strays(self, direct, reduce):
        check_masked_queries(small(n=80, queries=0.6, reduce=reduce), self.target)
        assert not direct[0].any()

    def test_a_sample_of_only_padding_gives_zeros(self, direct):
        case = small(n=20, mask="right", block=8)
        case.attn_mask[:], case.ranks[:] = False, -1
        assert not any(x.any() for x in case.run(self.target).values())
