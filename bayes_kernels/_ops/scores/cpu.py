"""The fused SIMD kernels in csrc/scores/cpu/."""

import torch
from torch import Tensor

from bayes_kernels._ops.scores.problem import Batch, Merge
from bayes_kernels._runtime import build, native

DEVICE = "cpu"
DTYPES = (torch.float32,)
LIBRARY = build.Library.simd("scores", "linear")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def distance_scores(p: Batch, total: Tensor, distance: Tensor, token_total: Tensor) -> None:
    _call("distance_scores", p, total, distance, token_total)


def batch_moments(p: Batch, out: Tensor) -> None:
    _call("batch_moments", p, out)


def merged_moments(p: Merge, out: Tensor) -> None:
    arrays = native.contiguous(p.state, p.batch)
    native.call(build.load(LIBRARY), "merged_moments", p.d, *native.addresses(*arrays, out))


def _call(entry: str, p: Batch, *results: Tensor) -> None:
    arrays = native.contiguous(*map(native.in_fp32, p))
    problem = (*p.tokens.shape, *native.addresses(*arrays))
    native.call(build.load(LIBRARY), entry, problem, *native.addresses(*results))
