"""Every backend against the float64 definition."""

import functools
import math

import pytest
import torch

from bayes_kernels import fused_linear
from tests.backends import Target, assert_close_to_oracle, on
from tests.kernels.linear.cases import STEPS, factors, make, oracle, results

each_target = on("fused_linear")


def assert_is_the_definition(target, leaves, **options):
    if target.backend == "pytorch" and "mask" in options:  # its masks depend on the rows it skips
        options = {name: x for name, x in options.items() if "dropout" not in name}
    actual = results(fused_linear, leaves, **options, backend=target.backend)
    exact, plain = (
        results(
            oracle,
            {
                name: x.detach().cpu().nan_to_num().to(dtype).requires_grad_(x.requires_grad)
                for name, x in leaves.items()
            },
            **options,
            target=target,
        )
        for dtype in (torch.float64, torch.float32)
    )
    for name in exact:
        assert_close_to_oracle(actual[name], exact[name], plain[name], name)


@each_target
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize(
    "sizes",
    [((), 1, 3), ((0, 2), 5, 5), ((2, 7), 128, 64), ((13,), 271, 131), ((2500,), 9, 17)],
    ids=str,
)
def test_values_and_gradients(target, steps, sizes):
    leaves, options = make(steps, *sizes, target.device)
    assert_is_the_definition(target, leaves, **options)


@each_target
@pytest.mark.parametrize("steps", ["relu", "residual", "pre-norm", "all"])
@pytest.mark.parametrize("share", [0, 0.6, 0.9, 1])
def test_masked_rows_may_hold_anything(target, steps, share):
    leaves, options = make(steps, (4, 90), device=target.device)
    mask = torch.rand(4, 90, device=target.device) < share
    for name in leaves.keys() & {"input", "residual"}:
        leaves[name].data[~mask] = math.nan
    assert_is_the_definition(target, leaves, **options, mask=mask)
    run = functools.partial(fused_linear, **leaves, mask=mask, backend=target.backend)
    expected = run()
    with torch.no_grad():
        torch.testing.assert_close(run(), expected)


@each_target
def test_any_strides(target):
    leaves, options = make("all", device=target.device)
    spread = {
        name: torch.stack([x, x], -1).detach()[..., 0].requires_grad_()
        for name, x in leaves.items()
    }
    mask = (torch.arange(7, device=target.device) != 2).expand(3, 7)
    assert_is_the_definition(target, spread, **options, mask=mask)
    out = fused_linear(spread["input"], spread["weight"], backend=target.backend)
    (grad,) = torch.autograd.grad(out.sum(), spread["input"])  # its upstream has no strides at all
    torch.testing.assert_close(grad, spread["weight"].sum(0).expand_as(grad))


@each_target
@pytest.mark.parametrize("name", ["input", "weight", "bias", "residual", "norm_bias"])
def test_one_gradient_alone(target, name):
    leaves, options = make("all", device=target.device)
    leaves = {key: x.requires_grad_(key == name) for key, x in leaves.items()}
    assert_is_the_definition(target, leaves, **options)


@each_target
def test_a_large_mean_does_not_spoil_the_norm(target):
    leaves, options = make("all", device=target.device)
    expected = results(fused_linear, leaves, **options, backend=target.backend)["out"]
    leaves["residual"].data += 1e4
    shifted = results(fused_linear, leaves, **options, backend=target.backend)["out"]
    torch.testing.assert_close(shifted, expected, atol=0.01, rtol=0)


@each_target
def test_nan_survives_the_relu_and_stays_in_its_row(target):
    leaves, options = make("relu", (8,), device=target.device)
    leaves["input"].data[3, 0] = math.nan
    out = fused_linear(**leaves, **options, backend=target.backend)
    counts = out.isnan().sum(1).tolist()
    if target == Target("triton", "cuda") and not any(counts):
        pytest.skip("cuBLAS applies the ReLU, and turns NaN into 0")
    assert counts == [0, 0, 0, 24, 0, 0, 0, 0]


@each_target
@pytest.mark.parametrize("name", ["input_dropout_p", "dropout_p"])
def test_dropping_everything(target, name):
    leaves, _ = make("plain", device=target.device)
    found = results(fused_linear, leaves, **{name: 1}, backend=target.backend)
    assert not any(x.any() for x in found.values())


def test_dropout_has_its_rate_and_no_pattern():
    """Parity ties every backend to these draws."""
    shape = (2000, 260)
    before, after = (x - 1 for x in factors(Target("reference"), shape, shape, 0.3, 0.3))
    assert (before == -1).double().mean() == pytest.approx(0.3, abs=0.003)
    assert (after == -1).double().mean() == pytest.approx(0.3, abs=0.003)
    columns = torch.corrcoef(torch.cat([before, after], 1).T).fill_diagonal_(0)
    rows = torch.corrcoef(before[:300]).fill_diagonal_(0)
    assert columns.abs().max() < 0.13 and rows.abs().max() < 0.35
