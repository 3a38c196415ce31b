"""The Triton kernels, which docs/gpu.md explains. Triton is imported on the first call."""

from torch import Tensor

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime.op import NOTHING, Layout
from bayes_kernels._runtime.triton import DEVICE, DTYPES, on_device_of, why_missing

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "saved_layout", "why_missing"]


def saved_layout(p: Problem) -> Layout:
    return NOTHING  # the backward pass runs the iterations again


def forward(p: Problem, out: Tensor, saved: Tensor) -> None:
    from bayes_kernels._ops.sinkhorn.triton import launch

    with on_device_of(out):
        (launch.sample_hard if p.hard else launch.forward)(p, out)


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grad: Tensor) -> None:
    from bayes_kernels._ops.sinkhorn.triton import launch

    with on_device_of(grad):
        launch.backward(p, grad_out, grad)
