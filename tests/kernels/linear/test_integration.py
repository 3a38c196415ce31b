"""Refusals, threads, and the op under PyTorch's machinery."""

import functools
import math

import pytest
import torch

from bayes_kernels import fused_linear
from bayes_kernels._ops.linear import cpu
from bayes_kernels._runtime.philox import draw_key
from bayes_kernels._tools.bench.measure import thread_count
from tests.backends import opcheck
from tests.calls import calls
from tests.kernels.linear.cases import make, results, use_products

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


@pytest.mark.parametrize("steps", ["all", "pre-norm"])
@pytest.mark.parametrize(
    "sizes", [(3000, 40, 50), (35, 128, 300), (100, 520, 510), (1900, 520, 510)], ids=str
)
def test_every_thread_count_gives_the_same_bits(monkeypatch, steps, sizes):
    use_products(monkeypatch, "ours")
    leaves, options = make(steps, sizes[:1], *sizes[1:])
    options["mask"], found = torch.arange(sizes[0]) % 11 < 10, []
    for threads in (1, 2, 17):
        with thread_count(threads):
            found.append(results(on_cpu, leaves, **options))
        torch.testing.assert_close(found[-1], found[0], atol=0, rtol=0)


@pytest.mark.parametrize("sizes", [(300, 128), (520, 510)], ids=str)
def test_a_row_has_the_same_bits_in_a_batch_of_any_size(monkeypatch, sizes):
    use_products(monkeypatch, "ours")
    x, *rest = make("gelu", (600,), *sizes)[0].values()
    whole = on_cpu(x, *rest, gelu=True)
    for rows in (1, 16, 32, 33, 150, 520):
        assert torch.equal(on_cpu(x[:rows], *rest, gelu=True), whole[:rows])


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


def test_opcheck_under_autocast():
    x, weight, *norm = make("pre-norm")[0].values()
    tensors = (x, weight.detach().bfloat16().requires_grad_(), *[None] * 4, *norm, None, None)
    opcheck("fused_linear", "cpu", *tensors, 0.0, False, 0.0, 1e-5, True, torch.bfloat16)


@pytest.mark.parametrize("dtypes", [(torch.float64, torch.float32), (torch.float32, torch.int8)])
def test_the_kernel_refuses_a_product_or_a_result_of_another_dtype(dtypes):
    x, weight = make("plain")[0].values()
    rest = (*[None] * 8, 0.0, True, 0.0, 1e-5, False, dtypes[1], False)
    with pytest.raises(ValueError, match="has dtype"):
        torch.ops.bayes_kernels_cpu.fused_linear(x, weight.to(dtypes[0]), *rest)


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


@pytest.mark.parametrize("steps", ["plain", "residual", "norm", "all"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_the_dtype_of_pytorch(steps, dtype):
    leaves, _ = make(steps)
    leaves |= {name: leaves[name].to(dtype) for name in leaves.keys() & {"input", "residual"}}
    with torch.autocast("cpu", torch.bfloat16):
        assert fused_linear(**leaves).dtype == fused_linear(**leaves, backend="pytorch").dtype


def test_a_float64_residual_under_autocast_is_left_to_pytorch():
    leaves, _ = make("residual")
    with torch.autocast("cpu", torch.bfloat16):
        out = fused_linear(**leaves | {"residual": leaves["residual"].double()})
    assert out.dtype == torch.float64


@pytest.mark.parametrize("sizes", [(8, 8), (513, 512)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_kernel_is_the_default_at_any_width_and_in_16_bits(sizes, dtype):
    x, weight = torch.randn(2, sizes[1], dtype=dtype), torch.randn(sizes, dtype=dtype)
    assert "bayes_kernels_cpu::fused_linear" in calls(lambda: fused_linear(x, weight))


@pytest.mark.parametrize(
    ("rows", "options", "fused"), [(2, {}, False), (2, {"dropout_p": 0.1}, True), (200, {}, True)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_tiny_inference_with_the_products_of_pytorch_is_left_to_it(dtype, rows, options, fused):
    x, weight = torch.randn(rows, 512, dtype=dtype), torch.randn(513, 512, dtype=dtype)
    found = calls(lambda: fused_linear(x, weight, **options))
    assert ("bayes_kernels_cpu::fused_linear" in found) == fused


@pytest.mark.parametrize(
    ("wins", "rows", "ours"), [(False, 32, False), (True, 32, True), (True, 1, False)]
)
def test_wide_products_are_ours_only_where_they_win(monkeypatch, wins, rows, ours):
    monkeypatch.setattr(cpu, "beats_pytorch_when_wide", lambda: wins)
    x, weight = torch.randn(rows, 512), torch.randn(513, 512)
    assert ("aten::mm" not in calls(lambda: fused_linear(x, weight))) == ours


def test_the_products_of_pytorch_skip_masked_rows(monkeypatch):
    use_products(monkeypatch, "pytorch's")
    leaves, options = make("all")
    mask, sides, mm = torch.arange(21).view(3, 7) < 19, [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: sides.append(a.shape) or mm(a, b, out=out))
    results(on_cpu, leaves, **options, mask=mask)
    assert sides == [(19, 20), (19, 24), (24, 19)]
