"""The torch.library op that every backend sits behind.

The reference does too, since its loops depend on the data. A backend module defines, besides what
`backends` asks for, `solve(cost, maximize, out)`:

- `cost` is (M, r, c) with M >= 1 and 1 <= r <= c, in fp32 or fp64, with any strides;
- `out` is (M, r) int64, contiguous and uninitialised. It receives each row's column, or all -1 for
  an item that is infeasible or holds NaN or the wrong infinity.

The matching must be as good as float64 arithmetic finds. Ties may be broken in any fixed way.
"""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.checks import check_solved
from bayes_kernels._runtime import backends
from bayes_kernels._runtime.library import define_op


def _empty_columns(cost: Tensor, *options: Any) -> Tensor:
    return cost.new_empty(cost.shape[:-1], dtype=torch.int64)


def _solve(cost: Tensor, maximize: bool, check: bool, backend: str) -> Tensor:
    if not cost.numel():
        return _empty_columns(cost).fill_(-1)
    rows, columns = cost.shape[-2:]
    flat = cost.reshape(-1, rows, columns)
    wide = flat.mT if rows > columns else flat
    matches = _empty_columns(wide)
    backends.module("linear_assignment", backend).solve(wide, maximize, matches)
    if check:
        check_solved(cost, maximize, matches[:, 0])
    return (_inverse(matches, rows) if rows > columns else matches).view(cost.shape[:-1])


def _inverse(matches: Tensor, rows: int) -> Tensor:
    """Each row's column, from each column's row."""
    columns = torch.arange(matches.shape[1], device=matches.device).where(matches >= 0, -1)
    return matches.new_full((len(matches), rows), -1).scatter_(1, matches.clamp(min=0), columns)


def _batched(info: Any, dims: tuple[Any, ...], cost: Tensor, *options: Any) -> tuple[Tensor, int]:
    return run(cost.movedim(dims[0], 0), *options), 0


run = define_op(
    "linear_assignment",
    "(Tensor cost, bool maximize, bool check, str backend) -> Tensor",
    _solve,
    _empty_columns,
    vmap=_batched,
)
