"""The kernel in csrc/orders/cpu/: noise, matching, sorting and padding in one call."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.orders.problem import Problem
from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.checks import FLOATS

DEVICE = "cpu"
DTYPES = (*FLOATS, torch.int64)
LIBRARY = build.Library.simd("orders", "assignment")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def draw(p: Problem, positions: Tensor, ranks: Tensor) -> None:
    slots = p.source if p.kind == "slots" else None
    blocks = slots if p.logits is None else p.logits
    sizes = (*positions.shape, 0 if blocks is None else blocks.shape[1])
    arrays = native.contiguous(slots, native.in_fp32(p.logits), p.mask)
    problem = sizes, native.addresses(*arrays), p.spread, p.kind == "fixed", _words(p)
    native.call(build.load(LIBRARY), "draw", *problem, *native.addresses(positions, ranks))


def _words(p: Problem) -> tuple[int, ...]:
    if p.kind != "fixed":
        return native.words(p.source if p.kind == "fresh" else None)
    saved = p.source.tolist()
    if not all(map(math.isfinite, saved)):
        raise ValueError(f"the saved key holds {saved}; expected four bytes")
    return sum(round(byte) << 8 * place for place, byte in enumerate(saved)) % 2**32, 0
