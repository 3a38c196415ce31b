"""Inputs for `fused_linear`, and its definition in float64."""

import math

import torch

from bayes_kernels import fused_linear
from bayes_kernels._ops.linear import cpu
from bayes_kernels._runtime.philox import draw_key

STEPS = {
    "plain": ((), {}),
    "relu": (("bias",), {"relu": True}),
    "relu-dropout": (("bias",), {"relu": True, "dropout_p": 0.3, "input_dropout_p": 0.1}),
    "residual": (("bias", "residual"), {"dropout_p": 0.2}),
    "gelu": (("bias",), {"gelu": True, "dropout_p": 0.2}),
    "pre-norm": (
        ("input_norm_weight", "input_norm_bias"),
        {"gelu": True, "input_dropout_p": 0.3, "eps": 0.1},
    ),
    "norm": (("norm_weight",), {"eps": 0.1}),
    "all": (
        ("bias", "residual", "norm_weight", "norm_bias"),
        {"input_dropout_p": 0.2, "dropout_p": 0.4},
    ),
}


def use_products(monkeypatch, whose):
    """Makes the CPU's products in fp32 "ours" or "pytorch's", at any size and on any CPU."""
    monkeypatch.setattr(cpu, "LARGEST_NARROW_WEIGHT", {"ours": math.inf, "pytorch's": 0}[whose])
    monkeypatch.setattr(cpu, "beats_pytorch_when_wide", lambda: False)


def make(steps, rows=(3, 7), width=20, out=24, device="cpu"):
    """Leaves by name, and options. Products of eighths are exact: none crosses the ReLU's kink."""
    names, options = STEPS[steps]
    shapes = {"input": (*rows, width), "weight": (out, width), "residual": (*rows, out)}
    shapes |= {"input_norm_weight": width, "input_norm_bias": width}
    leaves = {name: torch.randn(shapes.get(name, out)) for name in ("input", "weight", *names)}
    if options.get("relu"):
        leaves = {name: (8 * x).round() / 8 for name, x in leaves.items()}
        leaves["bias"] += 2**-9
    return {name: x.to(device).requires_grad_() for name, x in leaves.items()}, dict(options)


def results(function, leaves, **options):
    """The value, then each leaf's gradient. One seed gives each call the same dropout."""
    torch.manual_seed(1)
    out = function(**leaves, **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    wanted = {name: x for name, x in leaves.items() if x.requires_grad}
    grads = torch.autograd.grad(out, list(wanted.values()), upstream)
    return {"out": out, **dict(zip(wanted, grads, strict=True))}


def factors(target, input_shape, shape, input_dropout_p, dropout_p):
    """What the two dropouts multiply by, under the seed of `results`."""
    torch.manual_seed(1)
    ones = [torch.ones(size, device=target.device) for size in (input_shape, shape)]
    if target.backend == "pytorch":
        draw_key(ones[0].device)  # which the op draws for every backend
        pairs = zip(ones, (input_dropout_p, dropout_p), strict=True)
        return [torch.nn.functional.dropout(x, p).cpu().double() for x, p in pairs]
    found = []
    for x, (name, p) in zip(
        ones, {"input_dropout_p": input_dropout_p, "dropout_p": dropout_p}.items(), strict=True
    ):
        torch.manual_seed(1)
        identity = torch.eye(x.shape[-1], device=x.device)
        kept = fused_linear(x, identity, **{name: p}, backend="reference") != 0
        found.append(kept.cpu().double() / (1 - p))
    return found


def normalised(x, weight, bias, eps):
    if weight is None:
        return x
    x = x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


def oracle(
    input, weight, bias=0, *, input_dropout_p=0, relu=False, dropout_p=0, residual=0,
    norm_weight=None, norm_bias=0, eps=1e-5, mask=None, gelu=False, input_norm_weight=None,
    input_norm_bias=0, target,
):  # fmt: skip
    shape = (*input.shape[:-1], len(weight))
    before, after = factors(target, input.shape, shape, input_dropout_p, dropout_p)
    x = normalised(input, input_norm_weight, input_norm_bias, eps) * before.to(input)
    x = torch.einsum("...i,oi->...o", x, weight) + bias
    x = x.clamp(min=0) if relu else x
    x = x * (1 + torch.erf(x / 2**0.5)) / 2 if gelu else x
    x = normalised(x * after.to(x) + residual, norm_weight, norm_bias, eps)
    return x if mask is None else x * mask.cpu()[..., None]
