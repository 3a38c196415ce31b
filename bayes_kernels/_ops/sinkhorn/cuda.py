"""The Triton backend, with hard samples from CUDA C++.

Whole squares take the kernel in csrc/sinkhorn/cuda/, and the others `linear_assignment`'s.
"""

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn import triton
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._ops.sinkhorn.triton import DEVICE, DTYPES, backward, saved_layout
from bayes_kernels._runtime import cuda
from bayes_kernels._runtime.native import view
from bayes_kernels._runtime.triton import on_device_of

__all__ = ["DEVICE", "DTYPES", "backward", "forward", "is_built", "saved_layout", "why_missing"]


def why_missing() -> str | None:
    return triton.why_missing() or cuda.why_missing("sinkhorn") or cuda.why_missing("assignment")


def is_built() -> bool:
    return cuda.is_built("sinkhorn") and cuda.is_built("assignment")


def forward(p: Problem, out: Tensor, error: Tensor | None, saved: Tensor) -> None:
    if not p.hard:
        triton.forward(p, out, error, saved)
    elif triton.is_whole_square(p):
        sample_hard(p.scores, p.key, p.noise_scale, out)
    else:
        from bayes_kernels._ops.sinkhorn.triton import matchings

        with on_device_of(out):
            matchings.sample_hard(p, out, "cuda")


def sample_hard(scores: Tensor, key: Tensor | None, noise_scale: float, out: Tensor) -> None:
    """Fills in contiguous (n_samples, M, n, n) matchings for (M, n, n) scores."""
    # The kernel keeps the noisy scores in its result, which therefore has to be fp32.
    scores = scores.float()
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    key = None if key is None else key.contiguous()
    arguments = view(scores), len(scores), view(key), noise_scale, view(wide)
    cuda.launch("sinkhorn", "sample_hard", wide.flatten(0, 1), *arguments)
    if wide is not out:
        out.copy_(wide)
