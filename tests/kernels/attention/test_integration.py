"""The op among PyTorch's subsystems, and its refusals."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention

from bayes_kernels import permuted_attention
from bayes_kernels._tools.bench.measure import thread_count
from tests.backends import Target, on, opcheck
from tests.kernels.attention.cases import Case

every_backend = on("permuted_attention", every_isa=False)
fused_backends = on("permuted_attention", every_isa=False, reference=False)


def arguments(case, device="cpu"):
    return [x.to(device) for x in (case.query, case.key, case.value, case.positions, case.bias)]


@fused_backends
@pytest.mark.parametrize("reduce", ["mean", "mean_var", "none"])
def test_opcheck(target, reduce):
    case = Case(n=9, d=8, mask="right", queries=0.7)
    query, key, value, positions, bias = arguments(case, target.device)
    query = query.transpose(1, 2).contiguous().transpose(1, 2)
    relaxed = torch.rand(3, 4, 4, device=target.device)
    leaves = [x.requires_grad_() for x in (query, key, value, bias, relaxed)]
    others = (case.ranks, case.attn_mask, case.query_mask, torch.tensor([1, 2]))
    tensors = (*leaves, positions, *(x.to(target.device) for x in others))
    opcheck("permuted_attention", target.backend, *tensors, 0.1, True, 0.3, reduce)


@every_backend
def test_a_zero_bias_is_plain_attention(target):
    case = Case(mask="float_pairs")
    query, key, value, positions, bias = arguments(case, target.device)
    mask = case.attn_mask.to(target.device)
    mean, var = permuted_attention(
        query, key, value, positions, 0 * bias, mask, reduce="mean_var", backend=target.backend
    )
    torch.testing.assert_close(mean, scaled_dot_product_attention(query, key, value, mask))
    assert var.max() < 1e-12


@pytest.mark.slow
@every_backend
def test_compile_at_two_lengths(target):
    def attend(q, k, v, positions, bias):
        options = {"scale": 0.2, "reduce": "mean_var", "backend": target.backend}
        options["query_mask"] = q[:, 0, :, 0] > -1
        mean, var = permuted_attention(q, k, v, positions, bias, None, 0.1, **options)
        return mean.sin() + var

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for n in (9, 20):
        args = arguments(Case(n=n, k=2), target.device)
        leaves = [args[i].requires_grad_() for i in (0, 1, 2, 4)]
        results = []
        for function in (attend, compiled):
            torch.manual_seed(0)
            out = function(*args)
            results.append((out, *torch.autograd.grad(out.sum(), leaves)))
        torch.testing.assert_close(*results)


@pytest.mark.slow
def test_inductor_keeps_the_strides_that_the_kernel_writes():
    def attend(packed, positions, bias):
        query, key, value = packed.mul(2).permute(2, 0, 3, 1, 4)
        return permuted_attention(query, key, value, positions, bias).transpose(1, 2).flatten(2) + 1

    case = Case()
    args = torch.randn(2, 37, 3, 2, 16, requires_grad=True), case.positions, case.bias
    outs = attend(*args), torch.compile(attend, fullgraph=True)(*args)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sin().sum(), args[0])) for x in outs))


@every_backend
def test_export(target):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, positions, bias):
            return permuted_attention(q, k, v, positions, bias, backend=target.backend)

    args = tuple(arguments(Case(), target.device))
    torch.testing.assert_close(
        torch.export.export(Attention(), args).module()(*args), Attention()(*args)
    )


@every_backend
def test_torch_func(target):
    query, key, value, positions, bias = arguments(Case(n=6, d=4), target.device)

    def attend(query, bias, backend=target.backend):
        return sum(
            permuted_attention(
                query, key, value, positions, bias, reduce="mean_var", backend=backend
            )
        )

    def loss(query, bias):
        return attend(query, bias).sin().sum()

    queries = torch.stack([query, -query, 2 * query], dim=1)
    per_item = torch.func.vmap(torch.func.grad(loss, (0, 1)), (1, None))(queries, bias)
    for index in range(3):
        leaves = queries[:, index].clone().requires_grad_(), bias.clone().requires_grad_()
        expected = torch.autograd.grad(loss(*leaves), leaves)
        torch.testing.assert_close(tuple(grad[index] for grad in per_item), expected)
    forward_mode = torch.func.jacfwd(lambda b: attend(query, b, None)[0, 0, 0])(bias)
    torch.testing.assert_close(
        torch.func.jacrev(lambda b: attend(query, b)[0, 0, 0])(bias), forward_mode
    )


@pytest.mark.slow
@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.grad], ids=["jacfwd", "grad"])
def test_torch_func_inside_compile(transform):
    *tensors, bias = arguments(Case(n=4, d=2, k=1, radius=1))
    derivative = transform(lambda b: permuted_attention(*tensors, b).sin().sum())
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(derivative, backend="aot_eager")(bias), derivative(bias)
    )


@fused_backends
def test_a_second_derivative_is_refused(target):
    query, *rest = arguments(Case(), target.device)
    out = permuted_attention(query.requires_grad_(), *rest, backend=target.backend)
    (grad,) = torch.autograd.grad(out.sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        (grad.square().sum() + query.sum()).backward(retain_graph=True)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(out, query, forward_ad.make_dual(out.detach(), grad.detach()))


def test_the_reference_has_second_derivatives_and_a_mask_gradient():
    case = Case(batch=1, heads=1, n=4, d=2, k=2, radius=1)
    leaves = [x.double().requires_grad_() for x in (case.query, case.bias, torch.randn(4, 4))]

    def attend(x, bias, mask):
        return permuted_attention(x, x, x, case.positions, bias, mask, reduce="mean_var")

    assert torch.autograd.gradcheck(attend, leaves)
    assert torch.autograd.gradgradcheck(attend, leaves)


@every_backend
def test_autocast_casts_as_pytorchs_attention_does(target):
    query, key, value, positions, bias = arguments(Case(), target.device)
    halves = [x.bfloat16() for x in (query, key, value)]
    expected = permuted_attention(*halves, positions, bias, backend=target.backend)
    with torch.autocast(target.device, torch.bfloat16):
        actual = permuted_attention(
            query, halves[1], value, positions, bias, backend=target.backend
        )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@on("permuted_attention", reference=False)
@pytest.mark.parametrize("reduce", ["mean", "mean_var"])
@pytest.mark.parametrize(
    "shape",
    [{"batch": 9, "n": 70}, {"batch": 1, "heads": 3, "n": 800}, {"n": 800, "block": 200}],
    ids=str,
)
def test_bits_do_not_depend_on_the_thread_count(target, reduce, shape):
    if target.backend != "cpu":
        pytest.skip("a promise of the CPU kernel")
    case = Case(**{"block": 32} | shape, mask="right", causal=True, dropout=0.1, reduce=reduce)
    results = []
    for threads in (1, 2, 2, 5):
        with thread_count(threads):
            results.append(case.run(target))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_cpu_kernel_converts_every_half_precision_value(dtype):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    finite = bits[bits.isfinite() & (bits.abs() < 1e38) & ((bits.abs() > 1e-30) | (bits == 0))]
    # The mean of two neighbours is a tie for the rounding.
    for value in (
        bits[bits.abs() > 1e-30].view(-1, 1, 1, 1),
        finite.unfold(0, 2, 1)[:, None, :, None],
    ):
        zeros, slots = torch.zeros_like(value), torch.arange(value.shape[2])[None]
        out = permuted_attention(zeros, zeros, value, slots, torch.zeros(1, 1), backend="cpu")
        keep = value.isfinite()
        assert torch.equal(
            out[keep], value.float().mean(2, keepdim=True).to(dtype).expand_as(out)[keep]
        )
        assert not out[~keep].isfinite().any()


def test_what_only_the_reference_supports_is_never_a_silent_fallback(monkeypatch):
    learned_mask = torch.zeros(37, 37, requires_grad=True)
    for case, extra, message in [
        (Case(dtype=torch.float64), [], "torch.float64"),
        (Case(d=257), [], "head size above 256"),
        (Case(), [learned_mask], "attn_mask that requires a gradient"),
    ]:
        assert permuted_attention(*arguments(case), *extra).shape == case.query.shape
        with pytest.raises(ValueError, match=message):
            permuted_attention(*arguments(case), *extra, backend="cpu")
    monkeypatch.setenv("BAYES_KERNELS_BACKEND", "cpu")
    with pytest.raises(ValueError, match=r"torch\.float64"):
        Case(dtype=torch.float64).run(Target(None))


@pytest.mark.parametrize("variable", ["BAYES_KERNELS_BACKEND", "BAYES_KERNELS_ISA"])
def test_a_bad_override_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "quantum")
    with pytest.raises(ValueError, match=f"{variable} is 'quantum'"):
        permuted_attention(*arguments(Case()))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("query", [1.0], "query is a list"),
        ("query", torch.ones(2, 37, 16), r"query has shape \(2, 37, 16\)"),
        ("key", torch.ones(2, 2, 36, 16), "this is self-attention"),
        ("value", torch.ones(2, 2, 37, 16).half(), "value has dtype torch.float16"),
        ("value", torch.ones(2, 2, 37, 16, device="meta"), "value is on meta"),
        ("positions", torch.arange(37), r"positions has shape \(37,\)"),
        ("positions", torch.ones(3, 37), "positions has dtype torch.float32"),
        ("positions", torch.ones(0, 37, dtype=torch.long), "k >= 1"),
        ("bias", torch.ones(2, 4), r"bias has shape \(2, 4\)"),
        ("attn_mask", torch.ones(2, 37, dtype=torch.bool), r"attn_mask has shape \(2, 37\)"),
        ("attn_mask", torch.ones(37, dtype=torch.long), "attn_mask has dtype torch.int64"),
        ("relaxed", torch.ones(3, 4, 5), r"relaxed has shape \(3, 4, 5\)"),
        ("ranks", torch.arange(37), r"ranks has shape \(37,\)"),
        ("query_mask", torch.ones(2, 37), "query_mask has dtype torch.float32"),
        ("query_mask", torch.ones(37, dtype=torch.bool), r"query_mask has shape \(37,\)"),
        ("dropout_p", 1.5, "dropout_p is 1.5"),
        ("scale", math.nan, "scale is nan"),
        ("reduce", "sum", "reduce is 'sum'"),
        ("backend", "cuda", "backend is 'cuda'"),
    ],
)
def test_bad_arguments_are_refused(name, value, message):
    names = ("query", "key", "value", "positions", "bias")
    with pytest.raises((TypeError, ValueError), match=message):
        permuted_attention(**dict(zip(names, arguments(Case()), strict=True)) | {name: value})
