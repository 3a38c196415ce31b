"""The public function."""

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.op import ASSIGNMENT, Problem
from bayes_kernels._runtime.checks import FLOATS, INTEGERS, check_dense, check_dtype


def linear_assignment(
    cost: Tensor, *, maximize: bool = False, check: bool = True, backend: str | None = None
) -> Tensor:
    """The exact minimum-cost matching of rows to columns, for each matrix of a batch.

    Args:
        cost: (..., r, c), of any real dtype. As in SciPy, `inf` forbids a pair (`-inf` when
            maximising), and integers are read as float64.
        maximize: find the largest total instead.
        check: refuse a matrix that is infeasible, or holds NaN or the other infinity. With False
            such a matrix gives all -1, and nothing waits for a GPU.
        backend: None for the fastest that fits, or the name of one, which never falls back.

    Returns:
        (..., r) int64: each row's column, or -1 for the rows left out when r > c.
    """
    check_dense({"cost": cost}, {})
    check_dtype("cost", cost, (*FLOATS, *INTEGERS, torch.bool))
    exact = torch.float32 if cost.is_floating_point() else torch.float64
    cost = cost.detach().to(torch.promote_types(cost.dtype, exact))
    return ASSIGNMENT(Problem(cost, bool(maximize), bool(check)), backend)[0]
