import pytest
import torch
from torch import nn

from bayesian_transformer._layers.pooling import linear_peaks


def by_definition(linear, x, real):
    zero, bias = x.new_zeros(1, linear.out_features), 0 if linear.bias is None else linear.bias
    pairs = zip(x, real, strict=True)
    return torch.stack(
        [
            torch.cat([tokens[kept].double() @ linear.weight.double().T + bias, zero]).amax(0)
            for tokens, kept in pairs
        ]
    )


@pytest.mark.parametrize("n", [5, 64, 700])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_values_and_gradients(n, masked, bias):
    linear = nn.Linear(6, 20, bias)
    x = torch.randn(4, n, 6)
    real = torch.ones(4, n, dtype=torch.bool)
    if masked:
        real[0, n // 2 :], real[1, :-1], real[2] = False, False, False
        x[~real] *= 100
    inputs = (x.requires_grad_(), *linear.parameters())
    ours = linear_peaks(linear, x, real if masked else None)
    exact, upstream = by_definition(linear, x, real).float(), torch.randn_like(ours)
    torch.testing.assert_close(ours, exact)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (ours, exact)))
    with torch.no_grad():
        torch.testing.assert_close(linear_peaks(linear, x, real if masked else None), exact)


def test_a_hooked_module_is_called():
    linear, x = nn.Linear(6, 20), torch.randn(2, 100, 6)
    plain = linear_peaks(linear, x, None)
    linear.register_forward_hook(lambda module, inputs, output: 2 * output)
    torch.testing.assert_close(linear_peaks(linear, x, None), 2 * plain)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:torch.searchsorted")
def test_gradients_of_each_sample_under_vmap():
    linear, x = nn.Linear(6, 20), torch.randn(3, 1, 9, 6, requires_grad=True)
    each = torch.vmap(torch.func.grad(lambda one: linear_peaks(linear, one, None).sum()))(x)
    (expected,) = torch.autograd.grad(linear(x).relu().amax(2).sum(), x)
    torch.testing.assert_close(each, expected)


def test_forward_mode():
    linear, x, real = nn.Linear(6, 20), torch.randn(2, 9, 6), torch.ones(2, 9, dtype=torch.bool)
    ours = torch.func.hessian(lambda x: linear_peaks(linear, x, real).square().sum())(x)
    exact = torch.func.hessian(lambda x: by_definition(linear, x, real).square().sum())(x)
    torch.testing.assert_close(ours, exact)


def test_the_default_device_is_ignored():
    linear, x = nn.Linear(6, 20), torch.randn(2, 9, 6, requires_grad=True)
    expected = torch.autograd.grad(linear(x).relu().amax(1).sum(), x)
    with torch.device("meta"):
        found = torch.autograd.grad(linear_peaks(linear, x, None).sum(), x)
    torch.testing.assert_close(found, expected)


def test_nan_is_not_hidden():
    x = torch.randn(2, 9, 6)
    x[0, 4] = torch.nan
    assert linear_peaks(nn.Linear(6, 20), x, None).isnan().all(1).tolist() == [True, False]
