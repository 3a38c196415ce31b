"""The functions that the layers call, one for each way to order the ranks 0...n-1.

The batch shares the orders. A sample ranks its real tokens, which keep the relative order of their
ranks, and its padding takes the last slots. So no sample depends on its padding or on n.
"""

from typing import NamedTuple

from torch import Tensor

from bayes_kernels._ops.orders.op import ORDERS
from bayes_kernels._ops.orders.problem import Problem


class Orders(NamedTuple):
    """As `permuted_attention` takes them. Without a mask, B is 1."""

    positions: Tensor  # (k, B, n)
    ranks: Tensor  # (B, n), with -1 for padding


def jittered_orders(
    key: Tensor, k: int, spread: float, n: int, mask: Tensor | None, backend: str | None = None
) -> Orders:
    """Sorts `rank + spread * N(0, 1)`. The key is from `draw_key`, or is a saved one, of floats."""
    kind = "fixed" if key.is_floating_point() else "fresh"
    return Orders(*ORDERS(Problem(key, None, mask, kind, k, n, spread), backend))


def repeated_orders(
    slots: Tensor, n: int, mask: Tensor | None, backend: str | None = None
) -> Orders:
    """Repeats the (k, N) `slots` in each block of N ranks."""
    return Orders(*ORDERS(Problem(slots, None, mask, "slots", slots.shape[0], n, 0.0), backend))


def matched_orders(
    logits: Tensor,
    saved_key: Tensor,
    n: int,
    mask: Tensor | None,
    backend: str | None = None,
    unit: float = 1.0,
) -> Orders:
    """Repeats the best matchings of `unit * logits`, (k, N, N), plus the key's Gumbel noise."""
    problem = Problem(saved_key, logits.detach(), mask, "fixed", logits.shape[0], n, unit)
    return Orders(*ORDERS(problem, backend))
