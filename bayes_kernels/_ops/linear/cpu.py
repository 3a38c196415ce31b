"""The fused SIMD kernels in csrc/linear/cpu/."""

import torch
from torch import Tensor

from bayes_kernels._ops.attention.problem import dropout_scale, dropout_threshold
from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime import build, native

DEVICE = "cpu"
DTYPES = (torch.float32,)
LIBRARY = build.Library.simd("linear")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def forward(p: Problem, out: Tensor, sums: Tensor | None) -> None:
    _call("forward", p, out, sums)


def backward(
    p: Problem, saved: Tensor | None, grad_out: Tensor, grads: list[Tensor | None]
) -> None:
    _call("backward", p, _contiguous(saved), grad_out.contiguous(), *grads)


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _call(entry: str, p: Problem, *tensors: Tensor | None) -> None:
    module = build.load(LIBRARY)
    given = (p.input, p.weight, p.bias, p.residual, p.norm_weight, p.norm_bias, p.mask)
    arrays = [_contiguous(x) for x in given]  # keeps the copies alive
    problem = (
        p.input.shape[:-1].numel(),
        *reversed(p.weight.shape),
        tuple(map(_address, arrays)),
        p.relu,
        p.eps,
        *((dropout_threshold(x), dropout_scale(x)) for x in (p.input_dropout_p, p.dropout_p)),
        (0, 0) if p.dropout_key is None else tuple(p.dropout_key.tolist()),
    )
    addresses = map(_address, tensors)
    getattr(module, entry)(problem, *addresses, native.isa(module), native.threads())


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
