"""The fused SIMD kernel in csrc/pooled_passes/cpu/."""

import torch

from bayes_kernels._ops.pooled_passes.problem import Problem
from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.op import Tensors

DEVICE = "cpu"
DTYPES = (torch.float32,)
LIBRARY = build.Library.simd("pooled_passes", "linear")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def forward(p: Problem, results: Tensors) -> None:
    arrays = native.contiguous(*map(native.in_fp32, p[:-1]))
    problem = (*p.passes.shape, len(p.weight), *native.addresses(*arrays), p.eps)
    native.call(build.load(LIBRARY), "forward", problem, *native.addresses(*results))
