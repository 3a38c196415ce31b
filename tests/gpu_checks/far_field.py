"""Cases for each way through the attention kernels. They run in the interpreter and on a GPU."""

import math

import pytest
import torch

from bayes_kernels._ops.attention.triton import layout
from bayes_kernels._private import attention_moments, pass_summary
from tests.backends import assert_close_to_oracle
from tests.kernels.attention import oracle
from tests.kernels.attention.cases import Case, check_masked_queries

BF16, FP16 = torch.bfloat16, torch.float16


def small(**options):
    return Case(**{"batch": 1, "heads": 1, "k": 2, "radius": 1} | options)


def swap(case, m, first, second):
    case.positions[m, ..., [first, second]] = case.positions[m, ..., [second, first]]


def cancelling(n=140, spread=0.0, **options):
    """In the second pass, query 5 looks only at a far key, which a bias of -inf takes away."""
    case, far = small(n=n, spread=spread, **options), n - 5
    slots = case.positions[1].flatten().tolist()
    swap(case, 1, slots.index(slots[5] + 1), far)
    case.query[:, :, 5] = 8 * case.key[:, :, far]
    case.bias[0, case.radius + 1] = -math.inf
    return case


def spy(monkeypatch, module, name):
    """A list that receives what each call returns."""
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: results.append(function(*args)) or results[-1])
    return results


def direct_tiles(monkeypatch):
    """A function that lists, after a backward pass, the first head's tiles that swept every key."""
    from bayes_kernels._ops.attention.triton import launch

    made = spy(monkeypatch, launch, "_empty_upstream")
    return lambda n: made[-1].direct.ptr[0, 0, 0, : -(-n // 64)].nonzero().flatten().tolist()


class Windows:
    """A subclass sets `target`."""

    @pytest.mark.parametrize(
        "options",
        [
            {"n": 300, "dtype": BF16, "reduce": "mean", "radius": 8, "k": 3},
            {"n": 200, "dtype": FP16, "dropout": 0.2, "radius": 14, "mask": "left", "seed": 1},
            {"n": 170, "reduce": "mean", "dropout": 0.2, "block": 32, "mask": "float_keys"},
            {"n": 170, "reduce": "mean", "causal": True, "mask": "head_keys", "scale": -0.3},
            {"n": 130, "dtype": BF16, "reduce": "none", "mask": "pairs", "causal": True},
            {"n": 200, "dtype": BF16, "reduce": "mean", "spread": 12.0, "block": 70},
        ],
        ids=str,
    )
    def test_local_orders(self, options):
        small(**{"spread": 0.5} | options).check(self.target)

    @pytest.mark.parametrize("bias", [-30.0, 30.0, -math.inf, 100.0])
    @pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
    def test_a_strong_bias_on_the_keys_that_matter(self, bias, dtype):
        case = small(dtype=dtype, n=100, spread=0.5, reduce="mean" if dtype == BF16 else "mean_var")
        case.query = 2 * (case.key + case.key.roll(1, 2))
        case.bias[0, :2] = bias
        case.check(self.target)

    def test_far_tiles_on_one_side_of_the_window(self, monkeypatch):
        """As from n = 1,024."""
        configure = layout.configure
        changes = {"straddles": False, "cols": 32}
        monkeypatch.setattr(layout, "configure", lambda *args: configure(*args)._replace(**changes))
        small(n=230, dtype=BF16, spread=0.5, reduce="mean", mask="left", seed=3).check(self.target)

    def test_padding_does_not_widen_a_window(self, monkeypatch):
        """Left padding takes the last slots, next to the last real tokens."""
        tables = spy(monkeypatch, layout, "unpack")
        case = small(n=260, k=1, mask="left", queries=0.5, reduce="mean")
        case.query_mask = torch.arange(260)[None] >= 70
        case.attn_mask, case.positions = (
            case.query_mask[:, None, None],
            torch.arange(260).roll(70)[None],
        )
        check_masked_queries(case, self.target)
        low, high = tables[0].plan[0, 0, :, :2].T
        assert (high - low).max() <= 96

    @pytest.mark.parametrize("options", [{"dtype": BF16, "spread": 0.5}, {"queries": 0.7}], ids=str)
    def test_pooled_moments(self, options):
        case = small(n=100, heads=2, d=20, k=3, **options)
        real = case.query_mask if case.query_mask is not None else torch.ones(1, 100).bool()
        tensors = case.query, case.key, case.value, case.positions, case.bias

        def moved(x):
            return None if x is None else x.to(self.target.device)

        with torch.no_grad():
            out, (mean, variance, by_token) = attention_moments(
                *map(moved, tensors), None, 0.0, False,
                relaxed=None, ranks=None, query_mask=moved(case.query_mask), backend="triton",
            )  # fmt: skip
            found = pass_summary(mean, variance, out, moved(real), "triton", by_token)
        assert variance.shape == (1, 7, 40)

        def expected(dtype):
            passes = oracle.passes(*(x.to(dtype) for x in tensors[:3]), *tensors[3:])
            reduced = oracle.reduced(passes * real[:, None, :, None], "mean_var")
            mean, variance = (x.transpose(1, 2).flatten(2) for x in reduced)
            moments = [mean.sum(1) / real.sum(), (variance.sum(1) / real.sum() + 1e-8).sqrt()]
            return mean, torch.cat(moments, 1), variance.mean(2)

        ours = out, found.moments, found.token_spread
        for three in zip(ours, expected(torch.float64), expected(case.dtype), strict=True):
            assert_close_to_oracle(*three)


class Strays:
    """A subclass sets `target`."""

    @pytest.fixture
    def direct(self, monkeypatch):
        """Gathers strays at any length."""
        import triton.language as tl

        from bayes_kernels._ops.attention.triton import prepare

        monkeypatch.setattr(layout, "GATHER_FROM", 0)
        monkeypatch.setattr(layout, "GATHER_COST", 0)
        if self.target.device == "cpu":  # a compiled kernel keeps its constants
            monkeypatch.setattr(prepare, "GATHER_COST", tl.constexpr(0))
        return direct_tiles(monkeypatch)

    @pytest.mark.parametrize(
        "options",
        [
            {"n": 192, "dropout": 0.2},
            {"n": 200, "mask": "left", "causal": True, "reduce": "mean", "seed": 1},
            {"n": 170, "dtype": FP16, "mask": "float_pairs", "reduce": "none"},
        ],
        ids=str,
    )
    def test_strays_are_gathered(self, direct, options):
        case = small(**options)
        case.bias = torch.tensor([[100.0 if case.causal else 3.0, 0.5, -0.2]])
        case.check(self.target)
        assert not direct(case.n)

    @pytest.mark.parametrize("bias", [-math.inf, -25])
    def test_only_a_tile_that_would_cancel_sweeps_every_key(self, direct, bias):
        case = cancelling(n=200, spread=1e6, reduce="mean_var" if bias < -30 else "mean")
        case.bias[0, 2] = bias
        case.check(self.target)
        assert direct(200) == [0]

    def test_nan_in_padding_changes_nothing(self, direct):
        case = small(n=70, k=1, mask="holes", block=16)
        clean = case.run(self.target)
        padding = ~case.attn_mask[:, :, 0]
        case.key[padding], case.value[padding] = math.nan, math.inf
        case.attn_mask = case.attn_mask.repeat(1, 1, case.n, 1)
        # The new mask takes another kernel, which a compiler may round in another way.
        torch.testing.assert_close(case.run(self.target), clean, rtol=1e-5, atol=1e-5)

    @pytest.mark.parametrize("reduce", ["mean", "mean_var"])
    def test_masked_queries_stay_out_of_the_far_field_and_the_strays(self, direct, reduce):
        check_masked_queries(small(n=130, queries=0.6, reduce=reduce), self.target)

    def test_a_sample_of_only_padding_gives_zeros(self, direct):
        case = small(n=20, mask="right", block=8)
        case.attn_mask[:], case.ranks[:] = False, -1
        assert not any(x.any() for x in case.run(self.target).values())
