"""The arguments of one call, and its gradients."""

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


def sums_size(p: Problem) -> int:
    batch, heads, n, d = p.query.shape
    return batch * heads * (2 * _runs(n) * d + n)


def split_sums(p: Problem, flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What "pooled" gives in place of the variance. It has no gradient.

    These are the mean's and the variance's sums over each run of tokens, (B, runs, H * d), and then
    the variance's over each head's channels, (B, n, H). Where runs are cut is up to the backend.
    """
    batch, heads, n, d = p.query.shape
    by_run, size = (batch, _runs(n), heads * d), batch * _runs(n) * heads * d
    means, variances, by_token = flat.split_with_sizes([size, size, batch * n * heads])
    return means.view(by_run), variances.view(by_run), by_token.view(batch, n, heads)


def _runs(n: int) -> int:
    return (n + POOLED_TOKENS - 1) // POOLED_TOKENS
