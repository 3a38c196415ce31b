"""The fused SIMD kernels in csrc/sinkhorn/cpu/."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.native import view
from bayes_kernels._runtime.op import Layout

DEVICE = "cpu"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Hard samples use the assignment solver.
LIBRARY = build.Library.simd("sinkhorn", "assignment")
_LARGEST_ACROSS_BATCH = 16  # that layout keeps no vectors
_NOTHING = 2  # the size of `saved` without vectors: tracing would put a guard on 0 or 1


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def saved_layout(p: Problem) -> Layout:
    """Room for each iteration's two vectors, if they take a quarter of the matrix at most.

    Otherwise the backward pass runs the iterations again, and with `tol` it is told how many each
    matrix took. The size is arithmetic, not a branch, so that tracing puts no guard on the shape.
    """
    count, r, c = p.scores.shape
    vectors = p.n_iters * (r + c)
    size = p.n_samples * count * vectors
    # The symbolic functions would take a tenth of a small call's time.
    lower, higher = (min, max) if isinstance(size, int) else (torch.sym_min, torch.sym_max)
    if p.tol is not None:
        return Layout((higher(count, _NOTHING),), torch.float32)
    kept = 0 if p.hard else lower(1, r * c // higher(4 * vectors, 1))
    return Layout((higher(kept * size, _NOTHING),), torch.float32)


def forward(p: Problem, out: Tensor, error: Tensor | None, saved: Tensor) -> None:
    if p.sizes is not None:
        out.fill_(-math.inf if p.log else 0)
    if p.sizes is not None or p.tol is not None or len(saved) == _NOTHING or _is_small(p):
        saved.zero_()  # the kernel may leave some of it
    _call("forward", p, saved, p.hard, view(out), view(error))


def _is_small(p: Problem) -> bool:
    return max(p.scores.shape[1:]) <= _LARGEST_ACROSS_BATCH


def backward(
    p: Problem, saved: Tensor, grad_out: Tensor, grad: Tensor, grad_sums: Sequence[Tensor] | None
) -> None:
    direct = p.n_samples == 1 and grad.dtype == torch.float32
    each = grad.unsqueeze(0) if direct else grad.new_empty(grad_out.shape, dtype=torch.float32)
    if p.sizes is not None:
        for x in (each, *(grad_sums or ())):
            x.zero_()
    grads = each, None if direct else grad, *(grad_sums or (None, None))
    _call("backward", p, saved.contiguous(), view(grad_out), *map(view, grads))


def _call(entry: str, p: Problem, saved: Tensor, *arguments: Any) -> None:
    module = build.load(LIBRARY)
    tau = p.tau if p.tau_tensor is None else p.tau_tensor.item()
    counts = None if p.tol is None else saved
    history = saved if counts is None and len(saved) != _NOTHING else None
    given = map(view, (p.scores, p.row_sums, p.col_sums, p.sizes, p.column_sizes))
    options = *native.words(p.key), p.noise_scale, tau, p.n_iters, p.log, p.tol or 0.0
    problem = module.Problem(
        p.n_samples, *p.scores.shape, *given, *options, view(history), view(counts)
    )
    native.call(module, entry, problem, *arguments)
