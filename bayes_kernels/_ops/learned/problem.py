"""The arguments of one call."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Strides are arbitrary."""

    scores: Tensor  # (k, N, N)
    key: Tensor  # (2,) int64
    tau: Tensor  # (). Annealing or DDP may write to it before the backward pass
    mask: Tensor | None  # (B, n) boolean
    n: int
