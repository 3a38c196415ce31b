"""The arguments of one call."""

from typing import NamedTuple

from torch import Tensor


class Problem(NamedTuple):
    """The comments give the checked form, which backends receive. Strides are arbitrary.

    The result is (n_samples, M, r, c). `sinkhorn` is the case of one soft sample with no key, and
    only it has sums, `log`, `tol` or `return_error`.
    """

    scores: Tensor  # (M, r, c), with M below 2**31
    row_sums: Tensor | None = None  # (M, r) in at least fp32, or None for columns over rows
    col_sums: Tensor | None = None  # (M, c), present with `row_sums`, or None for 1
    sizes: Tensor | None = None  # (M,) int64. Checked on the CPU; a GPU kernel clamps them
    column_sizes: Tensor | None = None  # likewise. Without it, the blocks of `sizes` are square
    key: Tensor | None = None  # (2,) int64, present exactly when noise_scale > 0
    tau_tensor: Tensor | None = None  # (), for `tau`. Checked on the CPU; a bad one gives NaN
    n_samples: int = 1  # below 2**31
    tau: float = 1.0
    n_iters: int = 1  # at least 1
    noise_scale: float = 0.0
    hard: bool = False
    log: bool = False
    tol: float | None = None
    return_error: bool = False

    def has_plan_options(self) -> bool:
        """Whether it uses anything that only `sinkhorn` takes."""
        return self.row_sums is not None or self.log or self.tol is not None or self.return_error
