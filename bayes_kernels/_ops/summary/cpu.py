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
    parts = 0 if p.by_token is None else p.by_token.shape[2]
    arrays = native.contiguous(*map(native.in_fp32, p))
    problem = (
        *p.variance.shape,
        *p.features.shape[1:],
        p.tokens(),
        parts,
        *native.addresses(*arrays),
    )
    native.call(build.load(LIBRARY), entry, problem, *native.addresses(*tensors))
