"""The definition."""

from torch import Tensor

from bayes_kernels._ops.learned.problem import Problem
from bayes_kernels._ops.orders.api import repeated_orders
from bayes_kernels._ops.sinkhorn.api import keyed_gumbel_sinkhorn


def run(p: Problem, backend: str | None) -> tuple[Tensor, ...]:
    drawn = keyed_gumbel_sinkhorn(p.scores, p.key, 1, p.tau.clone(), True, backend).squeeze(0)
    slots = drawn.argmax(2)
    relaxed = drawn.gather(2, slots.unsqueeze(1).expand_as(drawn))
    return *repeated_orders(slots, p.n, p.mask, backend), relaxed
