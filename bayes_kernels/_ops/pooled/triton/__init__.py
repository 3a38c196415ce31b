"""cuBLAS for the product, and a kernel for the maximum. Triton is imported on the first call."""

import torch
from torch import Tensor

from bayes_kernels._ops.pooled.problem import Problem
from bayes_kernels._runtime import native, tuning
from bayes_kernels._runtime.triton import (
    DEVICE,
    DTYPES,
    ceil_div,
    dot_precision,
    on_device_of,
    why_missing,
)

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "why_missing"]

PEAKS = tuning.Key("token_peaks", 1)


def forward(p: Problem, out: Tensor, saved: Tensor) -> None:
    from bayes_kernels._ops.pooled.triton.kernels import COLS, pooled_peaks

    (batch, n, width), size = p.input.shape, len(p.weight)
    x, features = p.input.reshape(-1, width), p.input.new_empty(batch * n, size)
    if p.bias is None:
        torch.mm(x, p.weight.T, out=features)
    else:
        torch.addmm(p.bias, x, p.weight.T, out=features)
    run = pooled_peaks[(batch * ceil_div(size, COLS.value),)]
    arguments = features, *native.contiguous(p.mask), out, saved, n, size
    with on_device_of(out):
        tuning.launch(PEAKS, out, lambda tiles: run(*arguments, tiles.width, **tiles.options()))


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grads: list[Tensor | None]) -> None:
    from bayes_kernels._ops.pooled.triton.kernels import COLS, FEATURES, pooled_gradients

    (batch, n, width), size = p.input.shape, len(p.weight)
    chunks = ceil_div(width, COLS.value)
    of_weights = ceil_div(size, FEATURES.value) * chunks
    of_tokens = 0 if grads[0] is None else batch * ceil_div(n, COLS.value) * chunks
    with on_device_of(grad_out):
        pooled_gradients[(of_weights + of_tokens,)](
            *native.contiguous(p.input, p.weight, saved, grad_out), *grads, batch, n, width, size,
            dot_precision(p.input.dtype), **tuning.Tiles(0, stages=2).options(),
        )  # fmt: skip
