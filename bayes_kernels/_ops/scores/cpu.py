"""The fused SIMD kernels in csrc/scores/cpu/."""

from collections.abc import Sequence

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
    _call("distance_scores", p, *native.addresses(total, distance, token_total))


def estimates(p: Batch, eps: float, given: Sequence[Tensor], *results: Tensor) -> None:
    """`given` has the fp32 arrays of `Heads` in api.h. Nothing is checked."""
    arrays = native.contiguous(*given)
    width, features = given[4].shape
    _call(
        "estimates", p, features, width, eps, native.addresses(*arrays), *native.addresses(*results)
    )


def batch_moments(p: Batch, out: Tensor) -> None:
    _call("batch_moments", p, out.data_ptr())


def merged_moments(p: Merge, out: Tensor) -> None:
    arrays = native.contiguous(p.state, p.batch)
    native.call(build.load(LIBRARY), "merged_moments", p.d, *native.addresses(*arrays, out))


def _call(entry: str, p: Batch, *arguments: object) -> None:
    arrays = native.contiguous(*map(native.in_fp32, p))
    problem = (*p.tokens.shape, *native.addresses(*arrays))
    native.call(build.load(LIBRARY), entry, problem, *arguments)
