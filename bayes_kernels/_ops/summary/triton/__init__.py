"""One launch each way. Triton is imported on the first call."""

from typing import Any

import torch

from bayes_kernels._ops.pooled.triton import PEAKS
from bayes_kernels._ops.summary.problem import Problem
from bayes_kernels._runtime import native, tuning
from bayes_kernels._runtime.op import Optionals, Tensors
from bayes_kernels._runtime.triton import DEVICE, ceil_div, on_device_of, why_missing

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "why_missing"]

DTYPES = (torch.float32,)


def forward(p: Problem, results: Tensors) -> None:
    from bayes_kernels._ops.summary.triton.kernels import summary_forward

    by_token = p.variance if p.by_token is None else p.by_token
    tensors = *native.contiguous(*p[:4], by_token), *results
    _launch(summary_forward, p, 1, *tensors, p.variance.shape[1], by_token.shape[2])


def backward(p: Problem, upstream: Optionals, grads: Tensors) -> None:
    from bayes_kernels._ops.summary.triton.kernels import summary_backward

    given = native.contiguous(p.variance, p.features, p.mask, *upstream)
    _launch(summary_backward, p, 0, *given, *(x if x.numel() else None for x in grads))


def _launch(kernel: Any, p: Problem, more: int, *arguments: object) -> None:
    from bayes_kernels._ops.pooled.triton.kernels import COLS

    (batch, _, d), (_, m, c) = p.variance.shape, p.features.shape
    run = kernel[(batch * (ceil_div(d, COLS.value) + ceil_div(c, COLS.value) + more),)]
    sizes = p.tokens(), d, m, c
    with on_device_of(p.variance):
        tuning.launch(PEAKS, p.variance, lambda x: run(*arguments, *sizes, x.width, **x.options()))
