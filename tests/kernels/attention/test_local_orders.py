"""Orders that keep tokens near their places, as a layer's do. The kernels then share a window."""

import pytest
import torch

from bayes_kernels._private import attention_moments, pass_summary
from tests.backends import assert_close_to_oracle, on
from tests.kernels.attention.cases import Case
from tests.kernels.attention.test_parity import MASKS, REDUCTIONS

pytestmark = on("permuted_attention")


def local(**options):
    return Case(**{"n": 70, "radius": 8, "spread": 0.5, "k": 5} | options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, *MASKS])
def test_masks(target, mask, causal):
    local(mask=mask, causal=causal, reduce="mean_var" if causal else "mean").check(target)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    "options",
    [{"k": k} for k in (1, 2, 4, 7, 13)]
    + [{"d": d} for d in (3, 24, 48)]
    + [{"radius": 0}, {"radius": 90}, {"spread": 4.0}, {"dropout": 0.3, "block": 16}],
    ids=str,
)
def test_shapes(target, options, reduce):
    local(**options, reduce=reduce).check(target)


@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
@pytest.mark.parametrize("height", [8, 25])
def test_a_peak_that_only_some_passes_put_on_a_key(target, height, reduce):
    case = local(reduce=reduce)
    case.bias.zero_()[:, 0] = height  # at the band's edge, which a swap takes a key across
    case.check(target, floor=128)  # where one key has all the weight, the bias's gradient cancels


@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
@pytest.mark.parametrize("rows", [{}, {"queries": 0.9}, {"live": 0.9, "block": 16}], ids=str)
def test_many_samples_with_one_set_of_orders(target, rows, reduce):
    """The CPU kernel keeps a head's windows from one sample to the next."""
    local(batch=40, n=36, d=4, per_sample=False, reduce=reduce, **rows).check(target)


def test_equal_passes_have_no_variance_at_all(target):
    case = local()
    case.positions = case.positions[:1].expand_as(case.positions)
    assert not case.run(target)["var"].any()


@pytest.mark.parametrize("spread", [0.5, 1e6])
@pytest.mark.parametrize("options", [{}, {"n": 150, "d": 11, "queries": 0.6}, {"n": 1}], ids=str)
@torch.no_grad()
def test_pooled_moments(target, options, spread):
    case = local(spread=spread, mask="holes", **options)
    given = case.query, case.key, case.value, case.positions, case.bias, case.attn_mask
    real = None if case.query_mask is None else case.query_mask.to(target.device)
    out, moments = attention_moments(
        *(x.to(target.device) for x in given), 0.0, False,
        relaxed=None, ranks=None, query_mask=real, backend=target.backend,
    )  # fmt: skip
    summary = pass_summary(*moments[:2], out, real, by_token=moments.by_token)

    def expected(dtype):
        with torch.enable_grad():
            results = case.expected(dtype)
        mean, variance = (results[x].transpose(1, 2).flatten(2) for x in ("out", "var"))
        count = case.n if real is None else case.query_mask.sum(1, keepdim=True)
        return mean, mean.sum(1) / count, variance.sum(1) / count + 1e-8, variance.mean(2)

    means, deviations = summary.moments.chunk(2, 1)
    found = out, means, deviations.square(), summary.token_spread
    for index, three in enumerate(
        zip(found, expected(torch.float64), expected(case.dtype), strict=True)
    ):
        assert_close_to_oracle(three[0].cpu(), *three[1:], str(index))
