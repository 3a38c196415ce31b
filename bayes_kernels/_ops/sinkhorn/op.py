"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for:

- `saved_layout(problem)`: of the tensor that forward hands to backward. It holds vectors at
  most, never a matrix or the noise;
- `forward(problem, out, saved)`, which fills them in. `out` is (n_samples, M, n, n). A hard sample
  needs no iterations: it is `reference.matching(reference.noisy_scores(problem), ...)`;
- `backward(problem, saved, grad_out, grad)`, which fills in `grad` (M, n, n) with the soft samples'
  gradient, hard or not, summed over the samples. It draws the noise again from the key.

`out` and `grad` are contiguous, in the dtype of the scores; `grad_out` has that dtype and any
strides. Neither function is called on empty inputs. A row or column that is all `-inf` gives zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.triton import LARGE
from bayes_kernels._ops.sinkhorn import BACKENDS, checks, reference
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime.op import Layout, Op, Optionals, Tensors


class Sinkhorn(Op[Problem]):
    name = "sinkhorn"
    problem = Problem
    arguments = (
        "Tensor scores, Tensor? sizes, Tensor? key, Tensor? tau_tensor, SymInt n_samples, "
        "float tau, int n_iters, float noise_scale, bool hard"
    )
    n_differentiable = 1

    def checked(self, p: Problem) -> Problem:
        return checks.checked(p)

    def obstacle(self, p: Problem) -> str | None:
        learned = p.tau_tensor is not None and p.tau_tensor.requires_grad
        return "a tau that requires a gradient" if learned and torch.is_grad_enabled() else None

    def preferred(self, p: Problem) -> str | None:
        return "cuda" if p.hard and p.scores.dim() and p.scores.shape[-1] > LARGE else None

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        if p.sizes is not None:
            p = p._replace(sizes=checks.checked_sizes(p.sizes, p.scores.shape[-1]).reshape(-1))
        # Unless the reference was asked for, as with float64, hard samples get the fastest solver.
        return (reference.run(p, solver=named),)

    def results(self, p: Problem) -> Sequence[Layout]:
        return [Layout((p.n_samples, *p.scores.shape), p.scores.dtype)]

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        p = _with_checked_values(p)
        if results[0].numel():
            kernels.forward(p, results[0], saved)

    def gradients(self, p: Problem, wanted: Sequence[bool]) -> Sequence[Layout]:
        return [Layout(p.scores.shape, p.scores.dtype)]

    def backward(
        self, kernels: Any, p: Problem, saved: Tensor, upstream: Optionals, grads: Tensors
    ) -> None:
        if p.n_samples and p.scores.numel():
            kernels.backward(_with_checked_values(p), saved, upstream[0], grads[0])
        else:
            grads[0].zero_()


def _with_checked_values(p: Problem) -> Problem:
    checks.check_values(p.sizes, p.tau_tensor, p.scores.shape[-1])
    return p if p.sizes is None else p._replace(sizes=p.sizes.reshape(-1))


SINKHORN = Sinkhorn(*BACKENDS)
