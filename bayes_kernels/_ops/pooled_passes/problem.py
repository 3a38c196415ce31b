"""The arguments of one call."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Strides are arbitrary, and padding may hold anything."""

    passes: Tensor  # (k, B, n, d)
    residual: Tensor  # (B, n, d)
    projection: Tensor  # (d, d)
    projection_bias: Tensor  # (d,), as are the next two
    norm_weight: Tensor
    norm_bias: Tensor
    weight: Tensor  # (out, d)
    bias: Tensor  # (out,)
    mask: Tensor | None  # (B, n) boolean
    eps: float
