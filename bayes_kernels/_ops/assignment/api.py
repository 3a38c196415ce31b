"""The public function."""

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.checks import as_max_cost
from bayes_kernels._ops.assignment.op import ASSIGNMENT
from bayes_kernels._ops.assignment.problem import Problem
from bayes_kernels._runtime.checks import FLOATS, INTEGERS, check_dense, check_dtype
from bayes_kernels._runtime.sizes import Sizes, split


def linear_assignment(
    cost: Tensor,
    *,
    maximize: bool = False,
    check: bool = True,
    sizes: Sizes = None,
    max_cost: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """The exact minimum-cost matching of rows to columns, for each matrix of a batch.

    Args:
        cost: (..., r, c), of any real dtype. As in SciPy, `inf` forbids a pair (`-inf` when
            maximising), and integers are read as float64.
        maximize: find the largest total instead.
        check: refuse a matrix that is infeasible, or holds NaN or the other infinity. With False
            such a matrix gives all -1, and nothing waits for a GPU.
        sizes: (...) integers, or a pair of such tensors, `(rows, columns)`. Each matrix is then
            its top-left block of that size, which may be empty, and the rest is ignored.
        max_cost: makes the matching partial, so that none is infeasible. It has the least sum of
            `cost - max_cost`, and each pair costs less than `max_cost`. When maximising it has the
            largest sum, and each pair scores more. With `inf` (`-inf` when maximising) it is the
            best of the matchings with the most pairs.
        backend: None for the fastest that fits, or the name of one, which never falls back.

    Returns:
        (..., r) int64: each row's column, or -1 for a row that is left out.
    """
    check_dense({"cost": cost}, {})
    check_dtype("cost", cost, (*FLOATS, *INTEGERS, torch.bool))
    exact = torch.float32 if cost.is_floating_point() else torch.float64
    cost = cost.detach()
    if cost.dtype not in (exact, torch.float64):
        cost = cost.to(exact)
    p = Problem(cost, *split(sizes, cost), bool(maximize), bool(check), as_max_cost(max_cost))
    return ASSIGNMENT(p, backend)[0]
