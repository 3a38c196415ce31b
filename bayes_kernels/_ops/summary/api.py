"""The function that the layers call."""

from typing import NamedTuple

from torch import Tensor

from bayes_kernels._ops.summary.op import SUMMARY
from bayes_kernels._ops.summary.problem import Problem


class Summary(NamedTuple):
    """In the variance's dtype. A mean over no token is zero."""

    moments: Tensor  # (B, 2d): the mean's mean over real tokens, and the root of the variance's
    peaks: Tensor  # (B, c): each feature's maximum, and at least 0
    spread: Tensor  # (B,): the variance's mean over real tokens and channels
    token_spread: Tensor  # (B, n): its mean over channels


def pass_summary(
    mean: Tensor,
    variance: Tensor,
    features: Tensor,
    mask: Tensor | None,
    backend: str | None = None,
    by_token: Tensor | None = None,
) -> Summary:
    """Of the (B, n, d) moments over the passes and (B, m, c) features, all zero at padding.

    With `by_token`, the moments are partly summed, as `attention_moments` gives them.
    """
    return Summary(*SUMMARY(Problem(variance, mean, features, mask, by_token), backend))
