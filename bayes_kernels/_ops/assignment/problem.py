"""The op's arguments."""

from typing import NamedTuple

from torch import Tensor

UNSOLVED = -2  # -1 cannot mark a failure, since a good item may have no pairs


class Problem(NamedTuple):
    cost: Tensor  # (..., r, c)
    sizes: Tensor | None  # see _runtime/sizes.py
    column_sizes: Tensor | None
    maximize: bool
    check: bool
    max_cost: float | None

    @property
    def gate(self) -> float | None:
        """`max_cost` for the solvers, which negate the costs to maximise."""
        return -self.max_cost if self.maximize and self.max_cost is not None else self.max_cost

    @property
    def unsolved(self) -> int:
        """What a backend writes for each row of an item that has no solution."""
        return UNSOLVED if self.check else -1

    def flat(self) -> "Problem":
        """With one batch axis, and contiguous sizes."""
        if self.sizes is None and self.cost.dim() == 3:
            return self
        cost = self.cost.reshape(-1, *self.cost.shape[-2:])
        sizes, column_sizes = (x if x is None else x.contiguous().view(-1) for x in self[1:3])
        return Problem(cost, sizes, column_sizes, *self[3:])

    def wide_cost(self) -> Tensor:
        """With the longer side last and adjacent: a GPU reads such a line many times over."""
        cost = self.cost.mT if self.cost.shape[-2] > self.cost.shape[-1] else self.cost
        return cost if cost.stride(-1) == 1 else cost.contiguous()
