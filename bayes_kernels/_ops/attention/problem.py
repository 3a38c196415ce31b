"""The arguments of one call, and its gradients."""

from typing import NamedTuple

from torch import Tensor

MAX_FUSED_HEAD_SIZE = 256
# In the gradient of `relaxed`, the bias and the log of a key's bias-free weight are capped at this.
RELAXED_LOG_CAP = 8.0


class Problem(NamedTuple):
    """The comments give the checked form, which backends receive. Strides are arbitrary."""

    query: Tensor  # (B, H, n, d), as are key and value
    key: Tensor
    value: Tensor
    bias: Tensor  # (H, 2R+1), in at least fp32
    relaxed: Tensor | None  # (k, N, N), absent when gradients are off
    positions: Tensor  # (k, B or 1, n) int64. The values are not yet checked
    ranks: Tensor | None  # (B, n) int64, present exactly when relaxed is. Likewise unchecked
    mask: Tensor | None  # (B or 1, H or 1, n or 1, n or 1), boolean or additive
    query_mask: Tensor | None  # (B, n) boolean
    dropout_key: Tensor | None  # (2,) int64, present exactly when dropout_p > 0
    dropout_p: float
    is_causal: bool
    scale: float
    reduce: str


class Gradients(NamedTuple):
    """Uninitialised. `bias` and `relaxed` are contiguous fp32; `relaxed` is empty if unwanted."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    relaxed: Tensor
