"""Connects the definition to the backends.

The reference is registered as a kernel too, since its loops depend on the data. A backend's module
defines, besides what `backends` asks for, `solve(p, out)`:

- `p.cost` is (M, r, c), with each at least 1, in fp32 or fp64, with any strides;
- `p.sizes` and `p.column_sizes` are None, or (M,) int64 and contiguous. A GPU must clamp them;
- `out` is (M, r) int64, contiguous and uninitialised. It receives each row's column or -1, or all
  `p.unsolved` for an item that is infeasible or holds NaN or the wrong infinity;
- it may return True if it knows that there is no such item, which saves `check` a look at `out`.

The matching must be as good as float64 arithmetic finds, at any size of `p.gate`. Every pair must
cost less than that. Ties may be broken in any fixed way.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.assignment import BACKENDS, checks, cpu
from bayes_kernels._ops.assignment.problem import Problem
from bayes_kernels._ops.assignment.triton import LARGE, MOST_COLUMNS
from bayes_kernels._runtime import sizes
from bayes_kernels._runtime.library import is_watched
from bayes_kernels._runtime.op import Layout, Op, Tensors


class Assignment(Op[Problem]):
    name = "linear_assignment"
    problem = Problem
    arguments = (
        "Tensor cost, Tensor? sizes, Tensor? column_sizes, bool maximize, bool check, "
        "float? max_cost"
    )
    waiting_backends = ("reference", "triton", "cuda")  # with `check`

    def checked(self, p: Problem) -> Problem:
        return checks.checked(p)

    def suits_kernels(self, p: Problem) -> bool:
        return p.cost.is_cpu or max(p.cost.shape[-2:], default=0) <= MOST_COLUMNS

    def preferred(self, p: Problem) -> str | None:
        return "cuda" if p.cost.dim() > 1 and max(p.cost.shape[-2:]) > LARGE else None

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        if p.cost.is_cuda and named is None:
            # Without a kernel for the GPU. The reference would wait at every step of every path.
            on_cpu = Problem._make(x.cpu() if isinstance(x, Tensor) else x for x in p)
            return (self.run(on_cpu, None)[0].to(p.cost.device),)
        return self.launch(p, "reference")

    def launch(self, p: Problem, backend: str) -> Tensors:
        """Skips the dispatcher where it can: that takes as long as a tracker's matchings."""
        if backend != "cpu" or is_watched() or not all(map(_is_plain, p[:3])):
            return super().launch(p, backend)
        p = checks.checked(p)
        out = p.cost.new_empty(p.cost.shape[:-1], dtype=torch.int64)
        self.forward(cpu, p, (out,), out)
        return (out,)

    def results(self, p: Problem) -> Sequence[Layout]:
        return [Layout(p.cost.shape[:-1], torch.int64)]

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        out, (rows, columns) = results[0], p.cost.shape[-2:]
        sizes.check_values(p.sizes, p.column_sizes, rows, columns)
        if not p.cost.numel():
            out.fill_(-1)
            return
        known_solved = kernels.solve(p.flat(), out if out.dim() == 2 else out.view(-1, rows))
        if p.check and not known_solved:
            checks.check_solved(p, out)

    def batched(self, kernel: Any, info: Any, dims: Any, *arguments: Any) -> Any:
        def in_front(x: Any, dim: int | None) -> Any:
            if not isinstance(x, Tensor):
                return x
            return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

        return kernel(*map(in_front, arguments, dims)), (0, None)


def _is_plain(x: Tensor | None) -> bool:
    return x is None or (type(x) is Tensor and not x.is_neg())


ASSIGNMENT = Assignment("reference", *BACKENDS)
