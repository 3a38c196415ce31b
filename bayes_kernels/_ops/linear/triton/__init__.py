"""cuBLAS for the products, and one kernel for the steps on each side of one.

Triton is imported on the first call.
"""

from torch import Tensor

from bayes_kernels._ops.linear.problem import Gradients, Problem
from bayes_kernels._runtime.triton import DEVICE, DTYPES, on_device_of, why_missing

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "why_missing"]


def forward(p: Problem, out: Tensor, sums: Tensor | None) -> None:
    from bayes_kernels._ops.linear.triton import launch

    if out.numel():
        with on_device_of(out):
            launch.forward(p, out, sums)


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grads: list[Tensor | None]) -> None:
    from bayes_kernels._ops.linear.triton import launch

    if grad_out.numel():
        with on_device_of(grad_out):
            launch.backward(p, saved, grad_out, Gradients(*grads))
    else:
        for grad in grads:
            if grad is not None:
                grad.zero_()
