"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for, `forward(problem, results)` and
`backward(problem, upstream, grads)`. They fill in contiguous tensors, apart from empty gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.summary import BACKENDS, reference
from bayes_kernels._ops.summary.problem import Problem
from bayes_kernels._runtime import limits
from bayes_kernels._runtime.checks import (
    FLOATS,
    bad_shape,
    check_devices,
    check_dtype,
    check_tensor,
)
from bayes_kernels._runtime.op import NOTHING, Layout, Op, Optionals, Tensors


class PassSummary(Op[Problem]):
    name = "pass_summary"
    problem = Problem
    arguments = "Tensor variance, Tensor mean, Tensor features, Tensor? mask, Tensor? by_token"
    n_results = 4
    n_differentiable = 3

    def checked(self, p: Problem) -> Problem:
        check_devices(p)
        check_dtype("variance", p.variance, (torch.float32, torch.float64))
        if p.variance.dim() != 3 or not p.variance.shape[2]:
            raise bad_shape("variance", p.variance, "(B, n, d) with d >= 1")
        batch, n, d = p.variance.shape
        check_tensor("mean", p.mean, FLOATS, (batch, n, d))
        check_dtype("features", p.features, FLOATS)
        if (
            p.features.dim() != 3
            or p.features.shape[0] != batch
            or p.features.shape[1] > limits.SIDE
        ):
            raise bad_shape("features", p.features, f"({batch}, m, c) with m <= 2**30")
        if p.by_token is not None:
            check_dtype("by_token", p.by_token, (p.variance.dtype,))
            if p.by_token.dim() != 3 or p.by_token.shape[0] != batch or not p.by_token.shape[2]:
                raise bad_shape("by_token", p.by_token, f"({batch}, n, parts) with parts >= 1")
        check_tensor("mask", p.mask, (torch.bool,), (batch, p.tokens()))
        return p

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        return reference.run(p)

    def results(self, p: Problem) -> Sequence[Layout]:
        batch, _, d = p.variance.shape
        shapes = (batch, 2 * d), (batch, p.features.shape[2]), (batch,), (batch, p.tokens())
        return [Layout(shape, p.variance.dtype) for shape in shapes]

    def saved(self, kernels: Any, p: Problem, for_backward: bool) -> Layout:
        return NOTHING

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        kernels.forward(p, results)

    def backward(
        self, kernels: Any, p: Problem, saved: Tensor, upstream: Optionals, grads: Tensors
    ) -> None:
        if p.by_token is not None:
            raise ValueError("by_token is a tensor; expected None where a gradient is needed")
        kernels.backward(p, upstream, grads)


SUMMARY = PassSummary(*BACKENDS)
