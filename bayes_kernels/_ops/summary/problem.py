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
    # (B, n, parts): the variance's sums over channels. With it, the first two are summed over runs
    # of tokens already, and so have fewer rows; and the fused backends give no gradient.
    by_token: Tensor | None

    def tokens(self) -> int:
        return (self.variance if self.by_token is None else self.by_token).shape[1]
