"""Connects the definition to the backends.

The reference is registered as a kernel too, since its loops depend on the data. A backend's module
defines, besides what `backends` asks for, `solve(cost, maximize, out)`:

- `cost` is (M, r, c) with M >= 1 and 1 <= r <= c, in fp32 or fp64, with any strides;
- `out` is (M, r) int64, contiguous and uninitialised. It receives each row's column, or all -1 for
  an item that is infeasible or holds NaN or the wrong infinity.

The matching must be as good as float64 arithmetic finds. Ties may be broken in any fixed way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_kernels._ops.assignment import BACKENDS
from bayes_kernels._ops.assignment.checks import check_cost, check_solved
from bayes_kernels._ops.assignment.triton import LARGE, MOST_COLUMNS
from bayes_kernels._runtime.checks import check_devices
from bayes_kernels._runtime.op import Layout, Op, Tensors


class Problem(NamedTuple):
    cost: Tensor  # (..., r, c)
    maximize: bool
    check: bool


class Assignment(Op[Problem]):
    name = "linear_assignment"
    problem = Problem
    arguments = "Tensor cost, bool maximize, bool check"
    waiting_backends = ("reference", "triton", "cuda")  # with `check`

    def checked(self, p: Problem) -> Problem:
        check_devices(p)
        check_cost(p.cost)
        return p

    def suits_kernels(self, p: Problem) -> bool:
        return p.cost.is_cpu or max(p.cost.shape[-2:], default=0) <= MOST_COLUMNS

    def preferred(self, p: Problem) -> str | None:
        return "cuda" if p.cost.dim() > 1 and max(p.cost.shape[-2:]) > LARGE else None

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        if p.cost.is_cuda and named is None:
            # Without a kernel for the GPU. The reference would wait at every step of every path.
            return (self.run(p._replace(cost=p.cost.cpu()), None)[0].to(p.cost.device),)
        return self.launch(p, "reference")

    def results(self, p: Problem) -> Sequence[Layout]:
        return [Layout(p.cost.shape[:-1], torch.int64)]

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        if not p.cost.numel():
            results[0].fill_(-1)
            return
        rows, columns = p.cost.shape[-2:]
        flat, out = p.cost.reshape(-1, rows, columns), results[0].view(-1, rows)
        tall = rows > columns
        matches = out.new_empty(len(out), columns) if tall else out
        kernels.solve(flat.mT if tall else flat, p.maximize, matches)
        if p.check:
            check_solved(p.cost, p.maximize, matches[:, 0])
        if tall:  # from each column's row to each row's column
            column = torch.arange(columns, device=out.device).where(matches >= 0, -1)
            out.fill_(-1).scatter_(1, matches.clamp(min=0), column)

    def batched(self, kernel: Any, info: Any, dims: Any, cost: Tensor, *options: Any) -> Any:
        return kernel(cost.movedim(dims[0], 0), *options), (0, None)


ASSIGNMENT = Assignment("reference", *BACKENDS)
