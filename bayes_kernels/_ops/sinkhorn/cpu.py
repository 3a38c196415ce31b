"""The fused SIMD kernels in csrc/sinkhorn/cpu/."""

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

    Otherwise the backward pass runs the iterations again. The size is arithmetic, not a branch,
    so that tracing puts no guard on n.
    """
    count, n, _ = p.scores.shape
    smallest = max(8 * p.n_iters, _LARGEST_ACROSS_BATCH + 1)
    size = p.n_samples * count * 2 * p.n_iters * n
    # The symbolic functions would take a tenth of a small call's time.
    lower, higher = (min, max) if isinstance(size, int) else (torch.sym_min, torch.sym_max)
    kept = 0 if p.hard else lower(1, n // smallest)
    return Layout((higher(kept * size, _NOTHING),), torch.float32)


def forward(p: Problem, out: Tensor, saved: Tensor) -> None:
    if p.sizes is not None:
        out.zero_()
    if p.sizes is not None or len(saved) == _NOTHING:
        saved.zero_()
    _call("forward", p, saved, p.hard, view(out))


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grad: Tensor) -> None:
    direct = p.n_samples == 1 and grad.dtype == torch.float32
    each = grad.unsqueeze(0) if direct else grad.new_empty(grad_out.shape, dtype=torch.float32)
    if p.sizes is not None:
        each.zero_()
    _call("backward", p, saved, view(grad_out), view(each), view(None if direct else grad))


def _call(entry: str, p: Problem, saved: Tensor, *arguments: Any) -> None:
    module = build.load(LIBRARY)
    scores = p.scores.expand(p.n_samples, -1, -1, -1)
    tau = p.tau if p.tau_tensor is None else p.tau_tensor.item()
    samples, count, n, _ = scores.shape
    history = None if len(saved) == _NOTHING else saved.contiguous().view(samples, count, -1, n)
    options = *native.words(p.key), p.noise_scale, tau, p.n_iters
    problem = module.Problem(
        samples, count, n, view(scores), view(p.sizes), *options, view(history)
    )
    native.call(module, entry, problem, *arguments)
