"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for:

- `forward(problem, out, saved)`, which fills them in. `saved` is each feature's winning token;
- `backward(problem, saved, grad_out, grads)`, which fills in those of `grads` that are not None.

What they fill in is contiguous.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.linear.checks import check_linear
from bayes_kernels._ops.linear.dense import DenseOp, is_narrow
from bayes_kernels._ops.pooled import BACKENDS, reference
from bayes_kernels._ops.pooled.problem import Problem
from bayes_kernels._runtime import limits, native
from bayes_kernels._runtime.checks import bad_shape
from bayes_kernels._runtime.op import Layout, Tensors


class Pooled(DenseOp[Problem]):
    name = "pooled_linear"
    problem = Problem
    arguments = "Tensor input, Tensor weight, Tensor? bias, Tensor? mask"
    n_differentiable = 3

    def checked(self, p: Problem, mixed: bool = False) -> Problem:
        if p.input.dim() != 3 or p.input.shape[1] > limits.SIDE:
            raise bad_shape("input", p.input, "(B, n, in) with n <= 2**30")
        check_linear(p, mixed)
        return p

    def suits_kernels(self, p: Problem) -> bool:
        return not (p.input.is_cpu and is_narrow(p.input))

    def launch_narrow(self, p: Problem, backend: str, mixed: bool) -> Tensors:
        if backend != "cpu":
            return super().launch_narrow(p, backend, mixed)
        # 16 bits are faster in PyTorch, so the CPU's kernel takes them only by name, in fp32.
        wide: list[Any] = [native.in_fp32(x) for x in self.checked(p, mixed)]
        (out,) = self.launch(Problem(*wide), backend)
        return (out if mixed else out.to(p.input.dtype),)

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        return (reference.run(p),)

    def results(self, p: Problem) -> Sequence[Layout]:
        return [Layout((p.input.shape[0], p.weight.shape[0]), p.input.dtype)]

    def saved(self, kernels: Any, p: Problem, for_backward: bool) -> Layout:
        return Layout(self.results(p)[0].shape, torch.int32)

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        kernels.forward(p, results[0], saved)


POOLED = Pooled(*BACKENDS)
