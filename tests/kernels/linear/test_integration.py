"""Refusals, threads, and the op under PyTorch's machinery."""

import functools
import math

import pytest
import torch

from bayes_kernels import fused_linear
from bayes_kernels._runtime.philox import draw_key
from bayes_kernels._tools.bench.measure import thread_count
from tests.backends import opcheck
from tests.calls import calls
from tests.kernels.linear.cases import make, results

on_cpu = functools.partial(fused_linear, backend="cpu")
reference = functools.partial(fused_linear, backend="reference")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": None}, "weight is a NoneType"),
        ({"input": torch.ones(3, 7, 20).to_sparse()}, "input is sparse"),
        ({"input": torch.ones(3, 7, 20).long()}, "input has dtype torch.int64"),
        ({"input": torch.ones(3, 7, 19)}, r"input has shape \(3, 7, 19\); expected \(3, 7, 20\)"),
        ({"input": torch.ones(())}, r"input has shape \(\)"),
        ({"weight": torch.ones(0, 20)}, r"weight has shape \(0, 20\)"),
        ({"bias": torch.ones(24).double()}, "bias has dtype torch.float64"),
        ({"residual": torch.ones(7, 24)}, r"residual has shape \(7, 24\)"),
        ({"norm_bias": torch.ones(24, device="meta")}, "norm_bias is on meta"),
        ({"norm_weight": None}, "norm_weight is None"),
        ({"mask": torch.ones(3, 7)}, "mask has dtype torch.float32"),
        ({"mask": torch.ones(7).bool()}, r"mask has shape \(7,\)"),
        ({"relu": True}, "relu is True"),
        ({"gelu": True}, "gelu is True"),
        ({"input_norm_weight": torch.ones(24)}, r"input_norm_weight has shape \(24,\)"),
        ({"input_norm_bias": torch.ones(20)}, "input_norm_weight is None"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5"),
        ({"input_dropout_p": "0.1"}, "input_dropout_p is '0.1'"),
        ({"eps": math.nan}, "eps is nan"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fused_linear(**make("all")[0] | change)


def test_every_thread_count_gives_the_same_bits():
    leaves, options = make("all", (3000,), 40, 50)
    options["mask"], found = torch.rand(3000) < 0.9, []
    for threads in (1, 2, 5):
        with thread_count(threads):
            found.append(results(on_cpu, leaves, **options))
        torch.testing.assert_close(found[-1], found[0], atol=0, rtol=0)


def test_each_call_drops_afresh():
    leaves, options = make("residual")
    assert not torch.equal(on_cpu(**leaves, **options), on_cpu(**leaves, **options))


@pytest.mark.parametrize("relu", [False, True])
def test_opcheck(relu):
    leaves, _ = make("relu" if relu else "all")
    names = ("input", "weight", "bias", "residual", "norm_weight", "norm_bias")
    rest = (None, None, torch.rand(3, 7) < 0.5, draw_key(torch.device("cpu")), 0.1, relu, 0.2, 1e-5)
    rest += (False, None)
    opcheck("fused_linear", "cpu", *map(leaves.get, names), *rest)


def test_compiles_at_two_lengths():
    torch.compiler.reset()
    compiled = torch.compile(fused_linear, fullgraph=True, backend="aot_eager")
    for n in (5, 9):
        leaves, options = make("all", (2, n))
        expected = results(on_cpu, leaves, **options)
        torch.testing.assert_close(results(compiled, leaves, **options), expected, atol=0, rtol=0)


def test_compiles_with_a_weight_of_any_size():
    torch.compiler.reset()
    compiled = torch.compile(fused_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (20, 600):
        x, weight = torch.randn(3, size), torch.randn(size, size)
        torch.testing.assert_close(compiled(x, weight), fused_linear(x, weight))


def test_a_graph_traced_without_gradients_refuses_them():
    leaves, _ = make("norm")
    x, weight, norm_weight = leaves.values()
    rest = (*[None] * 5, 0.0, False, 0.0, 1e-5, False, None, False)
    out, _ = torch.ops.bayes_kernels_cpu.fused_linear(x, weight, None, None, norm_weight, *rest)
    with pytest.raises(RuntimeError, match="traced with gradients off"):
        out.sum().backward()


def test_torch_func():
    leaves, _ = make("all")
    x, weight, residual = (leaves.pop(name) for name in ("input", "weight", "residual"))

    def loss(function, weight, x, residual):
        return function(x, weight, residual=residual, **leaves).sin().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss, 1), (None, None, 0, 0))
    expected = per_sample(reference, weight, x, residual)
    torch.testing.assert_close(per_sample(on_cpu, weight, x, residual), expected)
    slope = torch.func.jvp(
        lambda w: loss(fused_linear, w, x, residual), (weight,), (weight.sign(),)
    )
    torch.testing.assert_close(slope[1], (expected * weight.sign()).sum(), atol=1e-4, rtol=1e-4)


def test_a_second_derivative_is_refused():
    leaves, _ = make("norm")
    (grad,) = torch.autograd.grad(on_cpu(**leaves).sin().sum(), leaves["input"], create_graph=True)
    with pytest.raises(RuntimeError, match="no derivative"):
        grad.square().sum().backward()


@pytest.mark.parametrize("name", ["bias", "residual"])
def test_a_second_derivative_through_the_norm_alone_is_refused(name):
    constants = {key: x.detach() for key, x in make("all")[0].items()}
    with pytest.raises(RuntimeError, match="no derivative"):
        torch.autograd.functional.vhp(
            lambda x: on_cpu(**constants | {name: x}).sum(), constants[name], constants[name]
        )


def test_autocast_is_that_of_pytorch():
    x, weight = make("plain")[0].values()
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.nn.functional.linear(x, weight)
        torch.testing.assert_close(fused_linear(x.bfloat16(), weight), expected)
        named = on_cpu(x.bfloat16(), weight)
    torch.testing.assert_close(named, on_cpu(x.bfloat16().float(), weight), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_named_kernel_takes_16_bits_in_fp32(dtype):
    leaves, options = make("all")
    narrow = {name: x.detach().to(dtype).requires_grad_() for name, x in leaves.items()}
    wide = {name: x.detach().float().requires_grad_() for name, x in narrow.items()}
    found = results(on_cpu, narrow, **options)
    assert {x.dtype for x in found.values()} == {dtype}
    expected = results(on_cpu, wide, **options)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.02, check_dtype=False)


@pytest.mark.parametrize(
    ("sizes", "dtype", "kernels"),
    [((512, 512), torch.float32, 1), ((513, 512), torch.float32, 0), ((8, 8), torch.bfloat16, 0)],
)
def test_the_kernel_is_the_default_only_where_it_is_the_fastest(sizes, dtype, kernels):
    x, weight = torch.randn(2, sizes[1], dtype=dtype), torch.randn(sizes, dtype=dtype)
    assert (
        calls(lambda: fused_linear(x, weight)).count("bayes_kernels_cpu::fused_linear") == kernels
    )
