"""The arguments of one call."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Strides are arbitrary."""

    input: Tensor  # (B, n, in)
    weight: Tensor  # (out, in)
    bias: Tensor | None  # (out,)
    mask: Tensor | None  # (B, n) boolean
