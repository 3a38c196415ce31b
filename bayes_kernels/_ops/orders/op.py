"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for, `draw(problem, positions,
ranks)`. It fills them in; they are contiguous and not empty. `logits` are read as fp32.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.orders import BACKENDS, checks, reference
from bayes_kernels._ops.orders.problem import Problem
from bayes_kernels._runtime.op import Layout, Op, Tensors


class DrawOrders(Op[Problem]):
    name = "draw_orders"
    problem = Problem
    arguments = (
        "Tensor source, Tensor? logits, Tensor? mask, str kind, SymInt k, SymInt n, float spread"
    )
    n_results = 2

    def checked(self, p: Problem) -> Problem:
        return checks.checked(p)

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        return reference.run(p, solver=named)

    def results(self, p: Problem) -> Sequence[Layout]:
        batch = 1 if p.mask is None else p.mask.shape[0]
        return Layout((p.k, batch, p.n), torch.int64), Layout((batch, p.n), torch.int64)

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        if results[0].numel():
            kernels.draw(p, *results)


ORDERS = DrawOrders(*BACKENDS)
