"""The fused SIMD kernels in csrc/linear/cpu/."""

import torch
from torch import Tensor

from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold

DEVICE = "cpu"
DTYPES = (torch.float32,)
LIBRARY = build.Library.simd("linear")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def forward(p: Problem, out: Tensor, sums: Tensor | None) -> None:
    _call("forward", p, out, sums)


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grads: list[Tensor | None]) -> None:
    _call("backward", p, saved.contiguous(), grad_out.contiguous(), *grads[:6])


def _call(entry: str, p: Problem, *tensors: Tensor | None) -> None:
    if p.gelu or p.input_norm_weight is not None or p.dtype is not None:
        raise ValueError("the CPU's kernel has no GELU, input norm or dtype; call fused_linear")
    given = (p.input, p.weight, p.bias, p.residual, p.norm_weight, p.norm_bias, p.mask)
    arrays = native.contiguous(*given)
    problem = (
        p.input.shape[:-1].numel(),
        *reversed(p.weight.shape),
        native.addresses(*arrays),
        p.relu,
        p.eps,
        *((dropout_threshold(x), dropout_scale(x)) for x in (p.input_dropout_p, p.dropout_p)),
        native.words(p.dropout_key),
    )
    native.call(build.load(LIBRARY), entry, problem, *native.addresses(*tensors))
