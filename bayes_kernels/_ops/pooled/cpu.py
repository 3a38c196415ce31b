"""The fused SIMD kernels in csrc/pooled/cpu/."""

import torch
from torch import Tensor

from bayes_kernels._ops.pooled.problem import Problem
from bayes_kernels._runtime import build, native

DEVICE = "cpu"
DTYPES = (torch.float32,)
LIBRARY = build.Library.simd("pooled", "linear")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def forward(p: Problem, out: Tensor, saved: Tensor) -> None:
    _call("forward", p, out, saved)


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grads: list[Tensor | None]) -> None:
    _call("backward", p, saved.contiguous(), grad_out.contiguous(), *grads)


def _call(entry: str, p: Problem, *tensors: Tensor | None) -> None:
    arrays = native.contiguous(*p)
    problem = (*p.input.shape, p.weight.shape[0], *native.addresses(*arrays))
    native.call(build.load(LIBRARY), entry, problem, *native.addresses(*tensors))
