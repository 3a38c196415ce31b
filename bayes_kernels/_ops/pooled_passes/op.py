"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for, `forward(problem, results)`,
which fills in contiguous tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.linear.dense import is_narrow
from bayes_kernels._ops.pooled_passes import BACKENDS, reference
from bayes_kernels._ops.pooled_passes.problem import Problem
from bayes_kernels._runtime import backends
from bayes_kernels._runtime.checks import (
    FLOATS,
    bad_shape,
    check_devices,
    check_dtype,
    check_tensor,
)
from bayes_kernels._runtime.op import Layout, Op, Tensors


class PooledPasses(Op[Problem]):
    name = "pooled_passes"
    problem = Problem
    arguments = (
        "Tensor passes, Tensor residual, Tensor projection, Tensor projection_bias, "
        "Tensor norm_weight, Tensor norm_bias, Tensor weight, Tensor bias, Tensor? mask, float eps"
    )
    n_results = 4

    def checked(self, p: Problem) -> Problem:
        check_devices(p)
        check_dtype("passes", p.passes, FLOATS)
        if p.passes.dim() != 4 or 0 in p.passes.shape[::3]:
            raise bad_shape("passes", p.passes, "(k, B, n, d) with k, d >= 1")
        if p.weight.dim() != 2 or not len(p.weight):
            raise bad_shape("weight", p.weight, "(out, d) with out >= 1")
        (_, batch, n, d), out = p.passes.shape, len(p.weight)
        shapes = (batch, n, d), (d, d), (d,), (d,), (d,), (out, d), (out,)
        for name, shape in zip(p._fields[1:], shapes, strict=False):
            check_tensor(name, getattr(p, name), FLOATS, shape)
        check_tensor("mask", p.mask, (torch.bool,), (batch, n))
        return p

    def suits_kernels(self, p: Problem) -> bool:
        return not is_narrow(p.passes)

    def run(self, p: Problem, backend: str | None) -> Tensors:
        """16 bits are faster in PyTorch, so only a kernel that was named takes them, in fp32."""
        dtype = p.passes.dtype
        chosen = self.choose(p, backend, torch.promote_types(dtype, torch.float32))
        if chosen in backends.IN_PYTORCH:
            return reference.run(self.checked(p))
        mean, variance, *rest = self.launch(p._replace(passes=p.passes.float()), chosen)
        return mean.to(dtype), variance, *(x.to(dtype) for x in rest)

    def results(self, p: Problem) -> Sequence[Layout]:
        k, batch, n, d = p.passes.shape
        shapes = *[(batch, n, d)] * 3, (batch, 1 + k, len(p.weight))
        return [Layout(shape, p.passes.dtype) for shape in shapes]

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        kernels.forward(p, results)


POOLED_PASSES = PooledPasses(*BACKENDS)
