"""The arguments of one call, and its gradients."""

import math
from typing import NamedTuple

from torch import Tensor

MAX_FUSED_HEAD_SIZE = 256
# In the gradient of `relaxed`, the bias and the log of a key's bias-free weight are capped at this.
RELAXED_LOG_CAP = 8.0
POOLED_TOKENS = 16  # in a row of the pooled sums: those that one warp holds


class Problem(NamedTuple):
    """The comments give the checked form, which backends receive. Strides are arbitrary."""

    query: Tensor  # (B, H, n, d), as are key and value
    key: Tensor
    value: Tensor
    bias: Tensor  # (H, 2R+1), of any floating dtype
    relaxed: Tensor | None  # (k, N, N), absent when gradients are off
    positions: Tensor  # (k, B or 1, n) int64. The values are not yet checked
    ranks: Tensor | None  # (B, n) int64, present exactly when relaxed is. Likewise unchecked
    mask: Tensor | None  # (B or 1, H or 1, n or 1, n or 1), boolean or additive
    query_mask: Tensor | None  # (B, n) boolean
    dropout_key: Tensor | None  # (2,) int64, present exactly when dropout_p > 0
    dropout_p: float
    is_causal: bool
    scale: float
    reduce: str  # a public one, or "pooled": see `split_sums`


class Gradients(NamedTuple):
    """Uninitialised. `bias` and `relaxed` are contiguous; `relaxed` is empty if unwanted."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    relaxed: Tensor


def sum_shapes(p: Problem) -> list[tuple[int, ...]]:
    batch, heads, n, d = p.query.shape
    by_tile = batch, (n + POOLED_TOKENS - 1) // POOLED_TOKENS, heads, d
    return [by_tile, by_tile, (batch, n, heads)]


def split_sums(p: Problem, flat: Tensor) -> list[Tensor]:
    """What "pooled" gives in place of the variance. It has no gradient.

    These are the mean's and the variance's sums over each run of tokens, and then the variance's
    over each head's channels. Where the runs are cut is up to the backend.
    """
    shapes = sum_shapes(p)
    parts = flat.split([math.prod(list(shape)) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
