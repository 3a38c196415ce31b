"""Each route of the CPU's backend, in each dtype, against the float64 definition."""

import math

import pytest
import torch

from bayes_kernels import fused_linear
from bayes_kernels._ops.linear.cpu import around
from tests.backends import assert_close_to_oracle, targets
from tests.kernels.linear import test_parity as parity
from tests.kernels.linear.cases import STEPS, make, oracle, results, use_products

on_cpu = pytest.mark.parametrize(
    "target", [x for x in targets("fused_linear") if x.id.startswith("cpu")], indirect=True
)
WIDE = (531, 499)  # a weight that leaves L2, and fills no tile


def masked(leaves, share):
    """A mask, and NaN outside it."""
    mask = torch.rand(leaves["input"].shape[:-1]) < share
    for name in leaves.keys() & {"input", "residual"}:
        leaves[name].data[~mask] = math.nan
    return mask


@on_cpu
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("sizes", [((), 1, 3), ((0, 2), 5, 5), ((2, 50), 271, 131)], ids=str)
@pytest.mark.parametrize("share", [0, 0.7, None])
def test_around_the_products_of_pytorch(monkeypatch, target, steps, sizes, share):
    use_products(monkeypatch, "pytorch's")
    leaves, options = make(steps, *sizes)
    if share is not None:
        options["mask"] = masked(leaves, share)
    parity.assert_is_the_definition(target, leaves, **options)


@on_cpu
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("sizes", [((31,), 271, 131), ((75,), *WIDE), ((521,), *WIDE)], ids=str)
def test_our_products_of_few_rows_and_wide_weights(monkeypatch, target, steps, sizes):
    use_products(monkeypatch, "ours")
    leaves, options = make(steps, *sizes)
    parity.assert_is_the_definition(target, leaves, **options)


@on_cpu
@pytest.mark.parametrize("steps", ["pre-norm", "all"])
@pytest.mark.parametrize(("rows", "share"), [(9, 0), (2000, 0.85)])
def test_our_wide_products_of_masked_rows(monkeypatch, target, steps, rows, share):
    use_products(monkeypatch, "ours")
    leaves, options = make(steps, (rows,), *WIDE)
    parity.assert_is_the_definition(target, leaves, **options, mask=masked(leaves, share))


@on_cpu
@pytest.mark.parametrize(
    ("whose", "sizes"), [("ours", (20, 24)), ("ours", WIDE), ("pytorch's", (20, 24))], ids=str
)
@pytest.mark.parametrize("steps", ["plain", "pre-norm", "all"])
def test_each_gradient_alone(monkeypatch, target, whose, sizes, steps):
    use_products(monkeypatch, whose)
    leaves, options = make(steps, (3, 7), *sizes)
    for name in leaves:
        alone = {key: x.requires_grad_(key == name) for key, x in leaves.items()}
        parity.assert_is_the_definition(target, alone, **options)


@on_cpu
@pytest.mark.parametrize("whose", ["ours", "pytorch's"])
def test_both_norms_at_once(monkeypatch, target, whose):
    use_products(monkeypatch, whose)
    leaves, options = make("all")
    parity.assert_is_the_definition(target, make("pre-norm")[0] | leaves, **options)


@on_cpu
def test_any_strides_around_the_products_of_pytorch(monkeypatch, target):
    use_products(monkeypatch, "pytorch's")
    parity.test_any_strides(target)


@on_cpu
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize("fast", [False, True], ids=["widened", "narrow"])
@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
def test_16_bits(monkeypatch, target, steps, dtype, autocast, fast, padded):
    monkeypatch.setattr(around, "has_fast_products", lambda _: fast)
    leaves, options = make(steps, (2, 23), 45, 131)
    if padded:
        options["mask"] = masked(leaves, 0.7)
    narrow = {name: x.detach().to(dtype) for name, x in leaves.items()}

    def run(backend):
        given = {name: x.float() if autocast else x.clone() for name, x in narrow.items()}
        with torch.autocast("cpu", dtype, autocast):
            given = {name: x.requires_grad_() for name, x in given.items()}
            return results(fused_linear, given, **options, backend=backend)

    found, plain = run("cpu"), run("reference")
    wide = {name: x.double().nan_to_num().requires_grad_() for name, x in narrow.items()}
    for name, exact in results(oracle, wide, **options, target=target).items():
        assert found[name].dtype == plain[name].dtype, name
        assert_close_to_oracle(found[name].to(dtype), exact, plain[name], name, floor=1)


@on_cpu
def test_the_gelu_is_exact_everywhere(target):
    far = torch.tensor([0, 1e-30, 30, 1e4, 1e30])
    x = torch.cat([torch.linspace(-15, 15, 20001), far, -far])[:, None].requires_grad_()
    out, wide = fused_linear(x, torch.ones(1, 1), gelu=True, backend="cpu"), x.double()
    exact = wide * torch.special.ndtr(wide)
    assert ((out - exact).abs() <= 4e-7 * wide.abs()).all()
    slopes = (torch.autograd.grad(y.sum(), x) for y in (out, exact))
    torch.testing.assert_close(*slopes, atol=5e-7, rtol=0)
    assert fused_linear(x * math.nan, torch.ones(1, 1), gelu=True, backend="cpu").isnan().all()
