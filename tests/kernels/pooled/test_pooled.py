"""`pooled_linear` on every backend against float64, and under PyTorch's machinery."""

import functools
import math

import pytest
import torch

from bayes_kernels._private import pooled_linear
from bayes_kernels._tools.bench.measure import thread_count
from tests.backends import assert_close_to_oracle, on, opcheck

each_target = on("pooled_linear")


def oracle(x, weight, bias, mask):
    """Sample by sample, on the real tokens alone."""
    zero, rows = weight.new_zeros(1, len(weight)), [weight.new_zeros(0, len(weight))]
    for b, tokens in enumerate(x):
        features = (tokens if mask is None else tokens[mask[b].cpu()]) @ weight.T
        features = features if bias is None else features + bias
        rows.append(torch.cat([zero, features]).max(0, keepdim=True).values)
    return torch.cat(rows) + 0 * sum(
        t.nan_to_num().sum() for t in (x, weight, bias) if t is not None
    )


def results(function, tensors, mask, **options):
    leaves = [None if x is None else x.detach().requires_grad_() for x in tensors]
    out = function(*leaves, mask, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    return [out, *torch.autograd.grad(out, [x for x in leaves if x is not None], upstream)]


def make(batch, n, width, out):
    return [torch.randn(batch, n, width), torch.randn(out, width), torch.randn(out)]


def check(target, tensors, mask):
    def moved(to):
        return [None if x is None else x.to(to) for x in tensors]

    mask = None if mask is None else mask.to(target.device)
    actual = results(pooled_linear, moved(target.device), mask, backend=target.backend)
    exact, plain = (results(oracle, moved(to), mask) for to in (torch.float64, torch.float32))
    for parts in zip(actual, exact, plain, strict=True):
        assert_close_to_oracle(*parts)


@each_target
@pytest.mark.parametrize(
    "sizes",
    [(0, 3, 4, 5), (2, 0, 4, 5), (1, 1, 1, 1), (70, 3, 6, 20), (4, 300, 9, 65), (3, 13, 700, 200)],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
def test_values_and_gradients(target, sizes, masked):
    tensors, mask = make(*sizes), None
    if masked:
        mask = torch.rand(sizes[:2]) < torch.rand(sizes[0], 1)
        mask[1:2] = False
        tensors[0][~mask], tensors[2] = math.nan, None
    check(target, tensors, mask)


@each_target
def test_any_strides_and_no_gradients(target):
    tensors = [torch.stack([x, x], -1)[..., 0] for x in make(3, 45, 5, 7)]
    mask = (torch.arange(45) % 3 > 0).expand(3, 45)
    check(target, tensors, mask)
    with torch.no_grad():
        out = pooled_linear(
            *(x.to(target.device) for x in (*tensors, mask)), backend=target.backend
        )
    torch.testing.assert_close(out.cpu(), oracle(*tensors, mask))


@each_target
@pytest.mark.parametrize("token", [0, 100, 199])
def test_nan_is_not_hidden(target, token):
    x, weight, bias = (t.to(target.device) for t in make(2, 200, 6, 20))
    x[0, token] = math.nan
    out = pooled_linear(x, weight, bias, backend=target.backend)
    assert out.isnan().sum(1).tolist() == [20, 0]


@each_target
def test_tied_tokens_share_one_gradient(target):
    x = torch.ones(1, 200, 2, device=target.device, requires_grad=True)
    pooled_linear(
        x, torch.ones(3, 2, device=target.device), backend=target.backend
    ).sum().backward()
    assert x.grad.sum(1).tolist() == [[3, 3]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_named_kernel_takes_16_bits_in_fp32(dtype):
    narrow, mask = [x.to(dtype) for x in make(3, 20, 6, 9)], torch.rand(3, 20) < 0.7
    found = results(pooled_linear, narrow, mask, backend="cpu")
    assert {x.dtype for x in found} == {dtype}
    exact = results(oracle, [x.double() for x in narrow], mask)
    torch.testing.assert_close(found, exact, atol=0.05, rtol=0.02, check_dtype=False)


def test_every_thread_count_gives_the_same_bits():
    tensors, found = make(9, 300, 20, 70), []
    for threads in (1, 2, 5):
        with thread_count(threads):
            found.append(results(pooled_linear, tensors, None, backend="cpu"))
        torch.testing.assert_close(found[-1], found[0], atol=0, rtol=0)


def test_opcheck():
    leaves = (x.requires_grad_() for x in make(3, 9, 6, 20))
    opcheck("pooled_linear", "cpu", *leaves, torch.rand(3, 9) < 0.5)


def test_torch_func():
    x, weight, bias = make(3, 9, 6, 20)

    def loss(function, x):
        return function(x, weight, bias, None).square().sum()

    ours, exact = (functools.partial(loss, function) for function in (pooled_linear, oracle))
    each = torch.vmap(torch.func.grad(ours))(x.unsqueeze(1))
    torch.testing.assert_close(each.squeeze(1), torch.func.grad(exact)(x))
    torch.testing.assert_close(torch.func.hessian(ours)(x), torch.func.hessian(exact)(x))


def test_the_default_device_is_ignored():
    tensors = make(2, 9, 6, 20)
    expected = pooled_linear(*tensors)
    with torch.device("meta"):
        assert torch.equal(pooled_linear(*tensors), expected)
