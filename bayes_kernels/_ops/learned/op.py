"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for:

- `forward(problem, positions, ranks, relaxed, saved)`, which fills them in. `saved` is each slot's
  rank in each pass, and then the bits of tau as a float64;
- `backward(problem, saved, grad_relaxed, grad)`, which fills in `grad`. It reads tau from `saved`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.learned import BACKENDS, reference
from bayes_kernels._ops.learned.problem import Problem
from bayes_kernels._runtime import limits
from bayes_kernels._runtime.checks import (
    FLOATS,
    bad_shape,
    check_devices,
    check_dtype,
    check_key,
    check_tensor,
)
from bayes_kernels._runtime.op import Layout, Op, Optionals, Tensors


class LearnedOrders(Op[Problem]):
    name = "learned_orders"
    problem = Problem
    arguments = "Tensor scores, Tensor key, Tensor tau, Tensor? mask, SymInt n"
    n_results = 3
    n_differentiable = 1

    def checked(self, p: Problem) -> Problem:
        check_devices(p)
        check_dtype("scores", p.scores, FLOATS)
        if p.scores.dim() != 3 or p.scores.shape[1] != p.scores.shape[2] or not p.scores.numel():
            raise bad_shape("scores", p.scores, "(k, N, N) with k, N >= 1")
        check_key("key", p.key, needed=True)
        check_tensor("tau", p.tau, FLOATS, ())
        if not 0 <= p.n <= limits.SIDE:
            raise ValueError(f"n is {p.n}; expected 0 to 2**30")
        if p.mask is not None:
            check_tensor("mask", p.mask, (torch.bool,), (*p.mask.shape[:1], p.n))
        return p

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        return reference.run(p, named)

    def results(self, p: Problem) -> Sequence[Layout]:
        ranks = (1 if p.mask is None else p.mask.shape[0], p.n)
        orders = Layout((p.scores.shape[0], *ranks), torch.int64), Layout(ranks, torch.int64)
        return *orders, Layout(p.scores.shape, p.scores.dtype)

    def saved(self, kernels: Any, p: Problem, for_backward: bool) -> Layout:
        return Layout((p.scores.shape[0] * p.scores.shape[1] + 1,), torch.int64)

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        kernels.forward(p, *results, saved)

    def to_keep(self, p: Problem, results: Tensors, saved: Tensor) -> tuple[Problem, Tensor]:
        return p._replace(tau=p.scores.detach()[0, 0, 0]), saved

    def backward(
        self, kernels: Any, p: Problem, saved: Tensor, upstream: Optionals, grads: Tensors
    ) -> None:
        kernels.backward(p, saved.contiguous(), upstream[2], grads[0])


LEARNED = LearnedOrders(*BACKENDS)
