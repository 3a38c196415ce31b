"""The arguments of one call."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """The comments give the checked form, which backends receive. Strides are arbitrary.

    The result is (n_samples, M, n, n). `sinkhorn` is the case of one soft sample with no key, and
    only it has `sizes`.
    """

    scores: Tensor  # (M, n, n), with M below 2**31
    sizes: Tensor | None  # (M,) int64. Checked on the CPU; a GPU kernel clamps them to 0...n
    key: Tensor | None  # (2,) int64, present exactly when noise_scale > 0
    tau_tensor: Tensor | None  # (), in place of `tau`. Checked on the CPU; a bad one gives NaN
    n_samples: int  # below 2**31
    tau: float
    n_iters: int  # at least 1
    noise_scale: float
    hard: bool
