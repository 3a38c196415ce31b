"""The arguments of one call."""

from typing import NamedTuple

from torch import Tensor

VARIANCE_FLOOR = 1e-8  # keeps the square root's gradient finite where the passes agree


class Problem(NamedTuple):
    """Strides are arbitrary. The first three hold zeros at padding."""

    variance: Tensor  # (B, n, d), in fp32 or float64, which is what all is computed in
    mean: Tensor  # (B, n, d)
    features: Tensor  # (B, m, c)
    mask: Tensor | None  # (B, n) boolean
