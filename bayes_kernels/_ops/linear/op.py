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
from torch.nn import functional

from bayes_kernels._ops.linear import BACKENDS, checks, pytorch, reference
from bayes_kernels._ops.linear.dense import DenseOp
from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._ops.linear.tokens import zero_padding
from bayes_kernels._runtime.op import NOTHING, Layout, Tensors

# A larger weight leaves the CPU's cache, and PyTorch's own products are then as fast or faster.
LARGEST_FUSED_WEIGHT = 2**18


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
        # An exported program chooses as it runs. A branch makes a traced size a plain bool.
        if (
            p.input.is_cpu
            and not torch.compiler.is_exporting()
            and p.weight.numel() > LARGEST_FUSED_WEIGHT
        ):
            return False
        return super().suits_kernels(p)

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        return (reference.run(p) if chosen == "reference" else pytorch.run(p),)

    def autocast(self, p: Problem, dtype: torch.dtype) -> Problem:
        """As in PyTorch, a sum or a norm is as wide as the widest of its tensors."""
        out = dtype
        for x in (p.residual, p.norm_weight):
            out = out if x is None else torch.promote_types(out, x.dtype)
        bias = None if p.bias is None else p.bias.to(dtype)
        residual = None if p.residual is None else p.residual.to(out)
        return p._replace(weight=p.weight.to(dtype), bias=bias, residual=residual, dtype=out)

    def on_cpu(self, p: Problem) -> Tensor:
        """Its kernel has no input norm and no GELU, so PyTorch runs those around it."""
        if p.input_norm_weight is not None or p.input_norm_bias is not None:
            x = reference.normalised(self.checked(p), zero_padding(p.input, p.mask))
            p = p._replace(input=x, input_norm_weight=None, input_norm_bias=None)
        if not p.gelu:
            return super().on_cpu(p)
        key = self.checked(p).dropout_key if p.input_dropout_p else None
        out = super().on_cpu(p._replace(gelu=False, dropout_p=0.0, dropout_key=key))
        return reference.dropout(functional.gelu(out), p.dropout_p, p.dropout_key, stream=1)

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
