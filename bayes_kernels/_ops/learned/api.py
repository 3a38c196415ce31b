"""The function that the layers call."""

from torch import Tensor

from bayes_kernels._ops.learned.op import LEARNED
from bayes_kernels._ops.learned.problem import Problem


def learned_orders(
    scores: Tensor,
    key: Tensor,
    tau: Tensor,
    n: int,
    mask: Tensor | None,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """`repeated_orders` of the samples P, and then `relaxed`: `P @ P.detach().mT`."""
    return LEARNED(Problem(scores, key, tau, mask, n), backend)
