"""The fused SIMD kernels in csrc/sinkhorn/."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from bayes_kernels import _build, _native
from bayes_kernels._native import view
from bayes_kernels._sinkhorn.problem import Problem

DEVICE = "cpu"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Hard samples use the assignment solver.
LIBRARY = dataclasses.replace(
    _build.Library.simd("sinkhorn"), folders=("sinkhorn", "assignment", "isa")
)


def why_missing() -> str | None:
    return _build.why_missing(LIBRARY)


def empty_saved(p: Problem) -> Tensor:
    return p.scores.new_empty(0)  # the backward pass runs the iterations again, in cache


def forward(p: Problem, out: Tensor, saved: Tensor) -> None:
    if p.sizes is not None:
        out.zero_()
    _call("forward", p, p.hard, view(out))


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grad: Tensor) -> None:
    direct = p.n_samples == 1 and grad.dtype == torch.float32
    each = grad.unsqueeze(0) if direct else grad.new_empty(grad_out.shape, dtype=torch.float32)
    if p.sizes is not None:
        each.zero_()
    _call("backward", p, view(grad_out), view(each), view(None if direct else grad))


def _call(entry: str, p: Problem, *arguments: Any) -> None:
    module = _build.load(LIBRARY)
    scores = p.scores.expand(p.n_samples, -1, -1, -1)
    key = (0, 0) if p.key is None else p.key.tolist()
    problem = module.Problem(
        *scores.shape[:3], view(scores), view(p.sizes), *key, p.noise_scale, p.tau, p.n_iters
    )
    getattr(module, entry)(problem, *arguments, _native.isa(module), _native.threads())
