"""The SIMD kernels in csrc/linear/cpu/: the whole op, or the steps around PyTorch's products."""

import os

import torch
from torch import Tensor

from bayes_kernels._ops.linear.cpu import around
from bayes_kernels._ops.linear.cpu.library import DTYPES, LIBRARY, Call
from bayes_kernels._ops.linear.problem import Gradients, Problem
from bayes_kernels._runtime import build, native

__all__ = ["DEVICE", "DTYPES", "LIBRARY", "backward", "forward", "suits", "why_missing"]

DEVICE = "cpu"
# As `is_wide` in panel.h. Up to this size a weight stays in cache, and the products are ours.
LARGEST_NARROW_WEIGHT = 2**18
# Packing a wider one pays if each CPU has a panel of rows. Threads do not count, or their number
# would change the results.
_FEWEST_PACKED_ROWS = 96 * max(os.cpu_count() or 1, 4)
_UNPACKED_ROWS = range(4, 513)  # which the forward pass multiplies without packing it
# With fewer numbers in its rows, PyTorch runs the steps in less time than it takes to call ours.
_FEWEST_NUMBERS = 2**17


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def suits(p: Problem) -> bool:
    """Whether this backend is the fastest for a problem that is not checked yet."""
    if p.residual is not None and p.residual.dtype == torch.float64:
        return False  # as autocast's result then is
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or p.dropout_key is not None:
        return True
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else p.input.dtype
    if dtype == torch.float32 and p.weight.numel() <= LARGEST_NARROW_WEIGHT:
        return True
    rows = p.input.shape[:-1].numel()
    if rows * sum(p.weight.shape) >= _FEWEST_NUMBERS:
        return True
    if dtype != torch.float32:
        return around.widens(dtype, rows)
    return rows in _UNPACKED_ROWS and not why_missing() and beats_pytorch_when_wide()


def forward(p: Problem, out: Tensor, sums: Tensor | None) -> None:
    if _has_own_products(p, _UNPACKED_ROWS):
        Call(p, *p[:9])("forward", *native.addresses(out, sums))
    else:
        around.forward(p, out, sums)


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grads: list[Tensor | None]) -> None:
    saved, grad_out = saved.contiguous(), grad_out.contiguous()
    if _has_own_products(p):
        Call(p, *p[:9])("backward", *native.addresses(saved, grad_out), native.addresses(*grads))
    else:
        around.backward(p, saved, grad_out, Gradients(*grads))


def _has_own_products(p: Problem, few_rows: range = range(0)) -> bool:
    if p.dtype is not None or p.input.dtype != torch.float32:
        return False
    if p.weight.numel() <= LARGEST_NARROW_WEIGHT:
        return True
    if not beats_pytorch_when_wide():
        return False
    rows = around.live_rows(p)
    return rows >= _FEWEST_PACKED_ROWS or rows in few_rows


def beats_pytorch_when_wide() -> bool:
    """It beats MKL on AMD with AVX2. Where nothing is measured, PyTorch is taken to be faster."""
    library = build.load(LIBRARY)
    return library.is_amd() and torch.backends.mkl.is_available() and native.isa(library) == "avx2"
