"""The Triton kernels, which docs/gpu.md explains. Triton is imported on the first call."""

from torch import Tensor

from bayes_kernels._ops.attention.checks import check_index_values
from bayes_kernels._ops.attention.problem import Gradients, Problem
from bayes_kernels._ops.attention.triton.layout import saved_layout
from bayes_kernels._runtime.triton import DEVICE, DTYPES, on_device_of, why_missing

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "saved_layout", "why_missing"]


def forward(p: Problem, out: Tensor, var: Tensor | None, saved: Tensor) -> None:
    from bayes_kernels._ops.attention.triton import launch

    if p.positions.is_cpu:
        check_index_values(p.positions, p.ranks)
    with on_device_of(p.query):
        launch.forward(p, out, var, saved)


def backward(
    p: Problem, saved: Tensor, grad_out: Tensor, grad_var: Tensor | None, grads: Gradients
) -> None:
    from bayes_kernels._ops.attention.triton import launch

    with on_device_of(p.query):
        launch.backward(p, saved.contiguous(), grad_out, grad_var, grads)
