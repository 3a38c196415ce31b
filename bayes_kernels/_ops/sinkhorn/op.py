"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for:

- `saved_layout(problem)`: of the tensor that forward hands to backward. It holds vectors at
  most, never a matrix or the noise;
- `forward(problem, out, error, saved)`, which fills them in. `out` is (n_samples, M, r, c), and
  `error` is (M,) fp32, or None unless `return_error`. A hard sample needs no iterations: it is
  `reference.matching(reference.noisy_scores(problem), ...)`;
- `backward(problem, saved, grad_out, grad, grad_sums)`, which fills in `grad` (M, r, c) with the
  soft samples' gradient, hard or not, summed over the samples. It draws the noise again from the
  key. `grad_sums` is None, or the pair (M, r) and (M, c) for the sums, contiguous in fp32.

`out` and `grad` are contiguous, in the dtype of the scores; `grad_out` has that dtype and any
strides. Neither function is called on empty inputs. A row or column that is all `-inf` gives zeros.
With `log`, the zeros of forbidden pairs, of sums of 0 and outside `sizes` are `-inf`, and
`grad_out` is ignored there, whatever it holds. An empty block has an error of 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.triton import LARGE, MOST_COLUMNS
from bayes_kernels._ops.sinkhorn import BACKENDS, checks, reference
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime.op import NOTHING, Layout, Op, Optionals, Tensors


class Sinkhorn(Op[Problem]):
    name = "sinkhorn"
    problem = Problem
    arguments = (
        "Tensor scores, Tensor? row_sums, Tensor? col_sums, Tensor? sizes, Tensor? column_sizes, "
        "Tensor? key, Tensor? tau_tensor, SymInt n_samples, float tau, int n_iters, "
        "float noise_scale, bool hard, bool log, float? tol, bool return_error"
    )
    n_results = 2
    n_differentiable = 3

    def checked(self, p: Problem) -> Problem:
        return checks.checked(p)

    def obstacle(self, p: Problem) -> str | None:
        learned = p.tau_tensor is not None and p.tau_tensor.requires_grad
        return "a tau that requires a gradient" if learned and torch.is_grad_enabled() else None

    def suits_kernels(self, p: Problem) -> bool:
        return not p.hard or p.scores.is_cpu or max(p.scores.shape[-2:], default=0) <= MOST_COLUMNS

    def preferred(self, p: Problem) -> str | None:
        return (
            "cuda" if p.hard and p.scores.dim() > 1 and max(p.scores.shape[-2:]) > LARGE else None
        )

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        # Unless the reference was asked for, as with float64, hard samples get the fastest solver.
        return reference.run(p, solver=named)

    def results(self, p: Problem) -> Sequence[Layout]:
        error = Layout(p.scores.shape[:1], torch.float32) if p.return_error else NOTHING
        return [Layout((p.n_samples, *p.scores.shape), p.scores.dtype), error]

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        p, (out, error) = _with_checked_values(p), results
        if out.numel():
            kernels.forward(p, out, error if p.return_error else None, saved)
        else:
            error.zero_()

    def gradients(self, p: Problem, wanted: Sequence[bool]) -> Sequence[Layout]:
        either = wanted[1] or wanted[2]
        return super().gradients(p, (True, either, either))

    def backward(
        self, kernels: Any, p: Problem, saved: Tensor, upstream: Optionals, grads: Tensors
    ) -> None:
        if p.n_samples and p.scores.numel() and upstream[0] is not None:
            of_sums = grads[1:] if grads[1].numel() else None
            kernels.backward(_with_checked_values(p), saved, upstream[0], grads[0], of_sums)
        else:
            for grad in grads:
                grad.zero_()


def _with_checked_values(p: Problem) -> Problem:
    checks.check_values(p)
    if p.sizes is None:
        return p
    column_sizes = None if p.column_sizes is None else p.column_sizes.reshape(-1)
    return p._replace(sizes=p.sizes.reshape(-1), column_sizes=column_sizes)


SINKHORN = Sinkhorn(*BACKENDS)
