"""Hands a problem to the compiled library."""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LIBRARY = build.Library.simd("linear")


class Call:
    """Calls entry points on one problem, and holds the copies that they read."""

    def __init__(self, p: Problem, *tensors: Tensor | None) -> None:
        """`tensors` stand for the problem's, from `input` to `mask`.

        The input and the residual may be of any of DTYPES. The parameters are fp32.
        """
        self._held = native.contiguous(*tensors)
        arrays: list[Any] = [0 if x is None else x.data_ptr() for x in self._held]
        if p.dtype is not None or p.input.dtype != torch.float32:
            arrays[0], arrays[3] = native.view(self._held[0]), native.view(self._held[3])
        out, width = p.weight.shape
        self._problem = (
            p.input.numel() // width,
            width,
            out,
            tuple(arrays),
            p.relu,
            p.gelu,
            p.eps,
            (dropout_threshold(p.input_dropout_p), dropout_scale(p.input_dropout_p)),
            (dropout_threshold(p.dropout_p), dropout_scale(p.dropout_p)),
            native.words(p.dropout_key),
        )

    def __call__(self, entry: str, *arguments: Any) -> None:
        native.call(build.load(LIBRARY), entry, self._problem, *arguments)
