"""The fused SIMD kernels in csrc/summary/cpu/."""

import torch
from torch import Tensor

from bayes_kernels._ops.summary.problem import Problem
from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.op import Optionals, Tensors

DEVICE = "cpu"
DTYPES = (torch.float32,)
LIBRARY = build.Library.simd("summary")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def forward(p: Problem, results: Tensors) -> None:
    _call("forward", p, *results)


def backward(p: Problem, upstream: Optionals, grads: Tensors) -> None:
    wide = [grad.float() if grad.numel() else None for grad in grads]
    _call("backward", p, *native.contiguous(*upstream), *wide)
    for grad, found in zip(grads, wide, strict=True):
        if found is not None and found is not grad:
            grad.copy_(found)


def _call(entry: str, p: Problem, *tensors: Tensor | None) -> None:
    if p.by_token is not None:
        raise ValueError("backend 'cpu' of pass_summary does not support by_token")
    arrays = native.contiguous(*map(native.in_fp32, p[:4]))
    problem = (*p.variance.shape, *p.features.shape[1:], *native.addresses(*arrays))
    native.call(build.load(LIBRARY), entry, problem, *native.addresses(*tensors))
