"""One launch forward and two backward. Triton is imported on the first call."""

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.triton import tuning_key
from bayes_kernels._ops.learned.problem import Problem
from bayes_kernels._ops.orders import triton as orders
from bayes_kernels._ops.sinkhorn import triton as sinkhorn
from bayes_kernels._ops.sinkhorn.api import N_ITERS
from bayes_kernels._ops.sinkhorn.problem import Problem as Samples
from bayes_kernels._runtime import native
from bayes_kernels._runtime.triton import DEVICE, DTYPES, on_device_of, why_missing

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "why_missing"]


def forward(p: Problem, positions: Tensor, ranks: Tensor, relaxed: Tensor, saved: Tensor) -> None:
    from bayes_kernels._ops.learned.triton.kernel import sample_orders

    k, block, _ = p.scores.shape
    scratch, size = orders.solver_scratch(p.scores, ranks), tuning_key(block).size
    with on_device_of(saved):
        sample_orders[(len(scratch),)](
            *native.contiguous(*p[:4]), scratch, positions, ranks, relaxed, saved,
            k, len(ranks), p.n, block, size, **orders.options(size),
        )  # fmt: skip


def backward(p: Problem, saved: Tensor, grad_relaxed: Tensor, grad: Tensor) -> None:
    holders, tau = saved[:-1].view(len(grad), 1, -1), saved[-1:].view(torch.float64)[0]
    upstream = grad_relaxed.gather(2, holders.expand_as(grad)).unsqueeze(0)
    samples = Samples(p.scores, key=p.key, tau_tensor=tau, n_iters=N_ITERS, noise_scale=1.0)
    sinkhorn.backward(samples, saved, upstream, grad, None)
