"""Noise, matching, sorting and padding in one launch. Triton is imported on the first call."""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.triton import tuning_key
from bayes_kernels._ops.orders.problem import Problem
from bayes_kernels._runtime import native
from bayes_kernels._runtime.checks import FLOATS
from bayes_kernels._runtime.triton import DEVICE, ceil_div, on_device_of, why_missing

__all__ = ["DEVICE", "DTYPES", "draw", "why_missing"]

DTYPES = (*FLOATS, torch.int64)
TILE = 64  # tokens
_LARGEST_NORMAL = 6.34  # that a 32-bit word can give
# Programs cannot wait for each other, so each that needs a pass's matching finds it for itself.
_MOST_SOLVERS, _MOST_SCRATCH = 128, 2**22


def draw(p: Problem, positions: Tensor, ranks: Tensor) -> None:
    from bayes_kernels._ops.orders.triton.kernels import draw_orders

    block, reach, size, scratch, programs = 0, 0, 0, None, p.k * _tiles(ranks)
    if p.logits is not None:
        block, scratch = p.logits.shape[1], solver_scratch(p.logits, ranks)
        size, programs = tuning_key(block).size, len(scratch)
    elif p.kind == "slots":
        block = p.source.shape[1]
    else:
        reach = int(min(2 * _LARGEST_NORMAL * p.spread + 1, p.n))
    with on_device_of(positions):
        draw_orders[(programs,)](
            *native.contiguous(*p[:3]), scratch, positions, ranks, p.k, len(ranks), p.n, block,
            reach, p.spread, p.kind, size, **options(size),
        )  # fmt: skip


def solver_scratch(logits: Tensor, ranks: Tensor) -> Tensor:
    """For each program: a matrix of noisy scores, and a row of slots."""
    k, block, _ = logits.shape
    copies = max(min(_tiles(ranks), _MOST_SOLVERS // k, _MOST_SCRATCH // logits.numel()), 1)
    return logits.new_empty(copies * k, block + 1, block, dtype=torch.float32)


def options(size: int) -> dict[str, Any]:
    """A fused multiply-add would round the noisy scores otherwise than the reference does."""
    return {"num_warps": min(max(size // 256, 4), 32), "num_stages": 1, "enable_fp_fusion": False}


def _tiles(ranks: Tensor) -> int:
    return len(ranks) * ceil_div(ranks.shape[1], TILE)
