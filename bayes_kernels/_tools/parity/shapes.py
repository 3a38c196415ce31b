"""Attention at a shape of the user's, with a layer's local orders and its layout."""

import itertools
from typing import Any

import torch
from torch import Tensor

from bayes_kernels import permuted_attention
from bayes_kernels._private import attention_moments, pass_summary
from bayes_kernels._tools.parity.case import Case, Comparison, Shape, case, exact_noise

# The reference keeps every pass's weights for its gradient: a few GB for so many.
MOST_WEIGHTS = 2**27
_BLOCK = 64


def cases(shape: Shape, dtype: torch.dtype, passes: int, radius: int) -> list[Case]:
    name = "B={} H={} n={} d={}".format(*shape)
    sizes: Any = {"passes": passes, "radius": radius}
    found = [case(f"{name}, pooled variance", (dtype,), pooled_attention, shape, **sizes)]
    if passes * shape[2] ** 2 <= MOST_WEIGHTS:
        found.append(case(f"{name}, gradients", (dtype,), mean_attention, shape, **sizes))
    return found


def _inputs(
    shape: Shape, device: str, dtype: torch.dtype, passes: int, radius: int
) -> list[Tensor]:
    batch, heads, n, d = shape
    packed = torch.randn(batch, n, 3, heads, d, device=device, dtype=dtype)
    positions = (torch.arange(n) + 0.5 * torch.randn(passes, n)).argsort().argsort().to(device)
    return [
        *packed.permute(2, 0, 3, 1, 4),
        positions,
        2 * torch.randn(heads, 2 * radius + 1).to(device),
    ]


def pooled_attention(
    shape: Shape, backend: str, device: str, dtype: torch.dtype, passes: int = 3, radius: int = 4
) -> Comparison:
    """What a layer's inference with uncertainty takes from attention."""
    *qkv, positions, bias = _inputs(shape, device, dtype, passes, radius)
    unused: Any = dict.fromkeys(("relaxed", "ranks", "query_mask"))

    @torch.no_grad()
    def run(chosen: str, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        out, (mean, variance, by_token) = attention_moments(
            q, k, v, positions, bias, None, 0.0, False, **unused, backend=chosen
        )
        found = pass_summary(mean, variance, out[:, :1], None, "reference", by_token)
        return [out, found.moments, found.token_spread]

    return Comparison(lambda: run(backend, *qkv), run("reference", *(x.double() for x in qkv)))


def mean_attention(
    shape: Shape, backend: str, device: str, dtype: torch.dtype, passes: int, radius: int
) -> Comparison:
    """What a layer's training step does. The reference takes one head at a time."""
    *qkv, positions, bias = _inputs(shape, device, dtype, passes, radius)
    relaxed, upstream = (
        torch.zeros(passes, _BLOCK, _BLOCK).to(device),
        exact_noise(shape).to(qkv[0]),
    )

    def run(chosen: str, grad: Tensor, *given: Tensor) -> list[Tensor]:
        q, k, v, band, moves = leaves = [x.detach().requires_grad_() for x in given]
        out = permuted_attention(q, k, v, positions, band, relaxed=moves, backend=chosen)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    exact = [torch.zeros_like(x, dtype=torch.float64) for x in (upstream, *qkv, bias, relaxed)]
    for b, h in itertools.product(range(shape[0]), range(shape[1])):
        head = (x[b, h, None, None].double() for x in (upstream, *qkv))
        *own, of_bias, of_moves = run("reference", *head, bias[h, None].double(), relaxed.double())
        for total, x in zip(exact, own, strict=False):
            total[b, h] = x[0, 0]
        exact[4][h] += of_bias[0]
        exact[5] += of_moves
    return Comparison(lambda: run(backend, upstream, *qkv, bias, relaxed), exact)
