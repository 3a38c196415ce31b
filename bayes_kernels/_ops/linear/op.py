"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for:

- `forward(problem, out, sums)`, which fills them in. `sums`, the rows before the last norm or
  the GELU, is None unless the backward pass will need it;
- `backward(problem, saved, grad_out, grads)`, which fills in those of `grads` that are not None.
  `saved` is `out` after a ReLU and otherwise `sums`. The problem has no bias, residual or
  norm_bias.

What they fill in is contiguous, with zeros outside `mask`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.linear import BACKENDS, checks, cpu, pytorch, reference
from bayes_kernels._ops.linear.dense import DenseOp
from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime.op import NOTHING, Layout, Tensors


class Linear(DenseOp[Problem]):
    name = "fused_linear"
    problem = Problem
    arguments = (
        "Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor? norm_weight, "
        "Tensor? norm_bias, Tensor? input_norm_weight, Tensor? input_norm_bias, Tensor? mask, "
        "Tensor? dropout_key, float input_dropout_p, bool relu, float dropout_p, float eps, "
        "bool gelu, ScalarType? dtype"
    )
    n_differentiable = 8

    def checked(self, p: Problem, mixed: bool = False) -> Problem:
        return checks.checked(p, mixed)

    def suits_kernels(self, p: Problem) -> bool:
        return not p.input.is_cpu or cpu.suits(p)

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        return (reference.run(p) if chosen == "reference" else pytorch.run(p),)

    def autocast(self, p: Problem, dtype: torch.dtype, backend: str) -> Problem:
        """As in PyTorch, a sum is as wide as the widest of its tensors. On a GPU, so is a norm."""
        out = dtype
        for x in (p.residual, None if backend == "cpu" else p.norm_weight):
            out = out if x is None else torch.promote_types(out, x.dtype)
        bias = None if p.bias is None else p.bias.to(dtype)
        residual = None if p.residual is None else p.residual.to(out)
        return p._replace(weight=p.weight.to(dtype), bias=bias, residual=residual, dtype=out)

    def results(self, p: Problem) -> Sequence[Layout]:
        return [Layout((*p.input.shape[:-1], p.weight.shape[0]), p.dtype or p.input.dtype)]

    def saved(self, kernels: Any, p: Problem, for_backward: bool) -> Layout:
        needed = p.gelu or p.norm_weight is not None
        return self.results(p)[0] if for_backward and needed else NOTHING

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        kernels.forward(p, results[0], saved if saved.numel() else None)

    def to_keep(self, p: Problem, results: Tensors, saved: Tensor) -> tuple[Problem, Tensor]:
        return p._replace(bias=None, residual=None, norm_bias=None), results[0] if p.relu else saved

    def kept(self, kernels: Any, p: Problem) -> Layout:
        return self.results(p)[0] if p.relu else super().kept(kernels, p)

    def gradients(self, p: Problem, wanted: Sequence[bool]) -> Sequence[Layout]:
        """Autograd casts those of the norms' biases, if theirs is not their weights' dtype."""
        (out, width), dtype = p.weight.shape, p.weight.dtype
        last, first = (
            dtype if x is None else x.dtype for x in (p.norm_weight, p.input_norm_weight)
        )
        layouts = [Layout(p.input.shape, p.input.dtype), Layout((out, width), dtype)]
        layouts += [Layout((out,), dtype), self.results(p)[0]]
        layouts += [Layout((out,), last)] * 2 + [Layout((width,), first)] * 2
        return [x if needed else NOTHING for x, needed in zip(layouts, wanted, strict=True)]


LINEAR = Linear(*BACKENDS)
