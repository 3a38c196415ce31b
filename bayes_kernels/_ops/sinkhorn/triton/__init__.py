"""The Triton kernels, which docs/gpu.md explains. Triton is imported on the first call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime.op import NOTHING, Layout
from bayes_kernels._runtime.triton import DEVICE, DTYPES, on_device_of, why_missing

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "saved_layout", "why_missing"]


def saved_layout(p: Problem) -> Layout:
    """The backward pass runs the iterations again. Under `tol` it is told how many they were."""
    return NOTHING if p.tol is None else Layout(p.scores.shape[:1], torch.float32)


def forward(p: Problem, out: Tensor, error: Tensor | None, saved: Tensor) -> None:
    from bayes_kernels._ops.sinkhorn.triton import launch, matchings
    from bayes_kernels._ops.sinkhorn.triton.plans import launch as plans

    with on_device_of(out):
        if p.hard and is_whole_square(p):
            launch.sample_hard(p, out)
        elif p.hard:
            matchings.sample_hard(p, out, "triton")
        elif _is_doubly_stochastic(p):
            launch.forward(p, out)
        else:
            plans.forward(p, out, error, saved)


def backward(
    p: Problem, saved: Tensor, grad_out: Tensor, grad: Tensor, grad_sums: Sequence[Tensor] | None
) -> None:
    """Samples run side by side, and are summed afterwards: atomics would not be reproducible."""
    from bayes_kernels._ops.sinkhorn.triton import launch
    from bayes_kernels._ops.sinkhorn.triton.plans import launch as plans

    several = p.n_samples > 1
    each = grad.new_empty(grad_out.shape, dtype=torch.float32) if several else grad.unsqueeze(0)
    with on_device_of(grad):
        if _is_doubly_stochastic(p):
            launch.backward(p, grad_out, each)
        else:
            plans.backward(p, saved, grad_out, each, grad_sums)
    if several and grad.dtype == each.dtype:
        torch.sum(each, 0, out=grad)
    elif several:
        grad.copy_(each.sum(0))


def is_whole_square(p: Problem) -> bool:
    """Hard samples of these draw their noise in the solver's own kernel."""
    return p.scores.shape[1] == p.scores.shape[2] and p.sizes is None


def _is_doubly_stochastic(p: Problem) -> bool:
    """Whether scaling vectors will do, which take half the exponentials."""
    square = p.scores.shape[1] == p.scores.shape[2] and p.column_sizes is None
    return square and not p.has_plan_options()
