"""Awkward inputs, on every backend."""

import math

import pytest
import torch

from bayes_kernels import permuted_attention
from tests.backends import on
from tests.kernels.attention.cases import Case, check_masked_queries

pytestmark = on("permuted_attention", every_isa=False)


@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
def test_rows_with_nothing_to_attend_to_are_zero(target, reduce):
    case = Case(mask="left", causal=True, reduce=reduce, block=8)
    case.attn_mask[0], case.attn_mask[1, ..., :5] = False, False
    results = case.check(target)
    for name in {"out", "var", "query"} & results.keys():
        assert not results[name][0].any()
        assert not results[name][1, :, :5].any()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("form", ["boolean", "additive", "expanded"])
@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
def test_padded_keys_and_values_may_hold_anything(target, poison, form, reduce):
    case = Case(mask="holes", block=16, reduce=reduce)
    padded = ~case.attn_mask[:, :, 0, :, None]
    if form == "additive":
        case.attn_mask = case.attn_mask.float().log()
    elif form == "expanded":
        case.attn_mask = case.attn_mask.repeat(1, 1, case.n, 1)
    clean = case.run(target)
    case.key, case.value = (x.masked_fill(padded, poison) for x in (case.key, case.value))
    torch.testing.assert_close(case.run(target), clean)


@pytest.mark.parametrize("reduce", ["mean", "mean_var", "none"])
def test_masked_queries_and_their_upstream_gradients_may_hold_anything(target, reduce):
    case = Case(queries=0.5, block=16, reduce=reduce)
    case.query_mask[0] = False
    check_masked_queries(case, target)


def test_one_element_is_enough_for_a_row_to_have_a_gradient(target):
    case = Case(d=19, reduce="mean")
    case.weigh = lambda outputs: outputs[0].diagonal(dim1=2, dim2=3).sum()
    case.check(target)


@pytest.mark.parametrize("name", ["query", "key", "value", "bias"])
def test_nan_in_a_real_token_is_not_hidden(target, name):
    case = Case()
    getattr(case, name)[0, 1] = math.nan
    assert case.run(target)["out"].isnan().any()


@pytest.mark.parametrize("empty", [{"batch": 0}, {"heads": 0}, {"n": 0}], ids=str)
@pytest.mark.parametrize("reduce", ["mean_var", "none"])
def test_empty_inputs(target, empty, reduce):
    case = Case(**empty, reduce=reduce, dropout=0.1, block=4)
    results = case.run(target)
    assert results["out"].shape[-4:] == case.query.shape
    assert not results["bias"].any()
    assert not results["relaxed"].any()


def reversed_layout(x):
    """The same values, with the strides in the opposite order and gaps between elements."""
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).repeat_interleave(2, -1)[..., ::2].permute(axes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("reduce", ["mean", "mean_var", "none"])
def test_any_strides(target, reduce, dtype):
    case = Case(mask="float_pairs", reduce=reduce, block=8, dtype=dtype, queries=0.8)
    expected = case.run(target)
    for name in ("query", "key", "value", "bias", "positions", "attn_mask", "ranks", "query_mask"):
        setattr(case, name, reversed_layout(getattr(case, name)))
    weigh = case.weigh

    def with_strided_gradients(outputs):
        for x in outputs:
            x.register_hook(reversed_layout)
        return weigh(outputs)

    case.weigh = with_strided_gradients
    torch.testing.assert_close(case.run(target), expected)


def test_expanded_inputs_and_gradients(target):
    case = Case()
    case.key, case.bias = case.key[:1, :1].expand_as(case.key), case.bias[:1].expand_as(case.bias)
    case.positions = case.positions.to(torch.int16)
    case.weigh = lambda outputs: sum(x.sum() for x in outputs)
    case.check(target)


def test_only_the_variance_is_differentiated(target):
    case = Case()
    weigh = case.weigh
    case.weigh = lambda outputs: weigh(outputs[1:])
    # The bias gradient is small here, but still sums the rounding of every row's g.v - g.o.
    case.check(target, floor=128)


def test_offsets_past_two_to_the_31(target):
    case = Case(batch=3, dtype=torch.float16)
    expected = case.run(target)
    # Pages that are never touched cost no memory.
    storage = torch.empty(2**31 + 2**20, dtype=case.dtype, device=target.device)
    spread_out = storage.as_strided(case.key.shape, (2**30 + 2**10, *case.key.stride()[1:]))
    case.key = spread_out.copy_(case.key)
    torch.testing.assert_close(case.run(target), expected)


def test_more_heads_than_a_grid_axis_holds(target):
    if target.backend == "triton" and target.device == "cpu":
        pytest.skip("too slow for the interpreter")
    one = Case(batch=1, n=3, d=2, k=2, radius=1, per_sample=False)
    inputs = [x.to(target.device) for x in (one.query, one.key, one.value, one.positions, one.bias)]
    expected = permuted_attention(*inputs, backend="reference")
    inputs[:3] = (x.repeat(33000, 1, 1, 1) for x in inputs[:3])
    actual = permuted_attention(*inputs, backend=target.backend)
    torch.testing.assert_close(actual, expected.expand_as(actual))


def test_dropout_rate_and_its_extreme(target):
    zeros = torch.zeros(2, 2, 64, 64, device=target.device)
    value, slots = torch.eye(64).to(zeros).expand_as(zeros), torch.arange(64)[None].to(zeros.device)
    args = (zeros, zeros, value, slots, zeros[0, :, 0, :1], None)
    first, second = (permuted_attention(*args, 0.3, backend=target.backend) for _ in range(2))
    assert (first == 0).float().mean().item() == pytest.approx(0.3, abs=0.015)
    assert first.max().item() == pytest.approx(1 / 64 / 0.7)
    assert not torch.equal(first, second)
    assert not permuted_attention(*args, 1.0, backend=target.backend).any()


def test_relaxed_gradient_stays_finite_at_any_bias(target):
    case = Case(block=16, spread=1.0)
    case.query = 8 * case.key
    case.bias[0], case.bias[1, 3] = 100, -math.inf
    actual = case.run(target)["relaxed"]
    expected = case.run(type(target)("reference", target.device))["relaxed"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("positions", 37, r"positions\[1, 0\] holds 37"),
        ("positions", -1, r"positions\[1, 0\] holds -1"),
        ("positions", 2**40, r"positions\[1, 0\] holds 1099511627776"),
        ("positions", 5, r"positions\[1, 0\] repeats 5"),
        ("ranks", 5, r"ranks\[1\] repeats 5"),
        ("ranks", -2, r"ranks\[1\] holds -2"),
    ],
)
def test_bad_indices(target, name, value, message):
    if target.device != "cpu" and target.backend == "reference":
        pytest.skip("only the kernels promise anything for bad indices on a GPU")
    case = Case(block=8)
    case.ranks = case.ranks.clone()
    (case.positions[1, 0] if name == "positions" else case.ranks[1])[:2] = value
    if target.device == "cpu":
        with pytest.raises(ValueError, match=message):
            case.run(target)
    else:  # not refused, which would wait for the GPU, but it must not fault
        assert case.run(target)["out"].shape == case.query.shape


def test_dropout_is_unrelated_between_queries_and_between_keys(target):
    zeros = torch.zeros(1, 1, 128, 128, device=target.device)
    value, slots = torch.eye(128).to(zeros)[None, None], torch.arange(128)[None].to(zeros.device)
    args = (zeros, zeros, value, slots, zeros[0, :, 0, :1], None, 0.5)
    signs = 2.0 * (permuted_attention(*args, backend=target.backend)[0, 0] > 0) - 1
    for agreement in (signs @ signs.T, signs.T @ signs):  # each is a sum of 128 fair signs
        scores = agreement[~value[0, 0].bool()] / 128**0.5
        assert scores.std().item() == pytest.approx(1, abs=0.05) and scores.abs().max() < 5
