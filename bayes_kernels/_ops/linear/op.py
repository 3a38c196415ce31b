"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for:

- `forward(problem, out, sums)`, which fills them in. `sums`, the rows before normalisation, is
  None unless the backward pass will need it;
- `backward(problem, saved, grad_out, grads)`, which fills in those of `grads` that are not None.
  `saved` is `out` after a ReLU and `sums` after normalisation. The problem has no bias,
  residual or norm_bias.

What they fill in is contiguous, with zeros outside `mask`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.linear import BACKENDS, checks, pytorch, reference
from bayes_kernels._ops.linear.dense import DenseOp
from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime.op import NOTHING, Layout, Tensors

# A larger weight leaves the cache, and PyTorch's own products are then as fast or faster.
LARGEST_FUSED_WEIGHT = 2**18


class Linear(DenseOp[Problem]):
    name = "fused_linear"
    problem = Problem
    arguments = (
        "Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor? norm_weight, "
        "Tensor? norm_bias, Tensor? mask, Tensor? dropout_key, float input_dropout_p, bool relu, "
        "float dropout_p, float eps"
    )
    n_differentiable = 6

    def checked(self, p: Problem, mixed: bool = False) -> Problem:
        return checks.checked(p, mixed)

    def suits_kernels(self, p: Problem) -> bool:
        # An exported program chooses as it runs. A branch makes a traced size a plain bool.
        if not torch.compiler.is_exporting() and p.weight.numel() > LARGEST_FUSED_WEIGHT:
            return False
        return super().suits_kernels(p)

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        return (reference.run(p) if chosen == "reference" else pytorch.run(p),)

    def results(self, p: Problem) -> Sequence[Layout]:
        return [Layout((*p.input.shape[:-1], p.weight.shape[0]), p.input.dtype)]

    def saved(self, kernels: Any, p: Problem, for_backward: bool) -> Layout:
        return self.results(p)[0] if for_backward and p.norm_weight is not None else NOTHING

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        kernels.forward(p, results[0], saved if saved.numel() else None)

    def to_keep(self, p: Problem, results: Tensors, saved: Tensor) -> tuple[Problem, Tensor]:
        return p._replace(bias=None, residual=None, norm_bias=None), results[0] if p.relu else saved

    def kept(self, kernels: Any, p: Problem) -> Layout:
        return self.results(p)[0] if p.relu else super().kept(kernels, p)

    def gradients(self, p: Problem, wanted: Sequence[bool]) -> Sequence[Layout]:
        vector = p.weight.shape[:1]
        shapes = (p.input.shape, p.weight.shape, vector, self.results(p)[0].shape, vector, vector)
        pairs = zip(shapes, wanted, strict=True)
        return [Layout(shape, p.input.dtype) if needed else NOTHING for shape, needed in pairs]


LINEAR = Linear(*BACKENDS)
