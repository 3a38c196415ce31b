"""The arguments of one call."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """Strides are arbitrary. The `kind` says what the source is:

    - "fresh": a Philox key, (2,) int64;
    - "fixed": the saved key of `eval()`, (4,) floats that each hold a byte;
    - "slots": each rank's slot within a block, (k, N) int64.
    """

    source: Tensor
    logits: Tensor | None  # (k, N, N) floats, with "fixed" alone
    mask: Tensor | None  # (B, n) boolean
    kind: str
    k: int
    n: int
    spread: float  # of the jitter, or the unit of the logits
