"""The checked arguments of one call, as every backend receives them."""

from typing import NamedTuple

from torch import Tensor

MAX_FUSED_HEAD_SIZE = 256
# In the gradient of `relaxed`, the bias and the log of a key's bias-free weight are capped at this.
RELAXED_LOG_CAP = 8.0


class Problem(NamedTuple):
    """Shapes and dtypes are checked; strides are arbitrary."""

    query: Tensor  # (B, H, n, d), as are key and value
    key: Tensor
    value: Tensor
    bias: Tensor  # (H, 2R+1), in at least fp32
    relaxed: Tensor | None  # (k, N, N), absent when gradients are off
    positions: Tensor  # (k, B or 1, n) int64. The values are not yet checked
    ranks: Tensor | None  # (B, n) int64, present exactly when relaxed is. Likewise unchecked
    mask: Tensor | None  # (B or 1, H or 1, n or 1, n or 1), boolean or additive
    dropout_key: Tensor | None  # (2,) int64, present exactly when dropout_p > 0
    dropout_p: float
    is_causal: bool
    scale: float
    reduce: str
    query_mask: Tensor | None = None  # (B, n) boolean


def dropout_threshold(p: float) -> int:
    """A weight is kept if its 16 random bits are at least this."""
    return round(p * 65536)


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0
