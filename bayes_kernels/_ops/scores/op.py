"""Connects the definitions to the backends.

A fused backend's module defines, besides what `backends` asks for, a function of each op's name.
It takes the problem and the contiguous results, and fills those in.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.scores import BACKENDS, reference
from bayes_kernels._ops.scores.problem import Batch, Merge, batch_size, state_size
from bayes_kernels._runtime.checks import (
    FLOATS,
    bad_shape,
    check_count,
    check_devices,
    check_dtype,
    check_tensor,
)
from bayes_kernels._runtime.op import Layout, Op, P, Tensors

_WIDE = (torch.float32, torch.float64)


class _OfState(Op[P]):
    def in_pytorch(self, p: P, chosen: str, named: str | None) -> Tensors:
        device = "cpu" if p[0].is_meta else p[0].device.type
        with torch.autocast(device, enabled=False):
            found = getattr(reference, self.name)(p)
        return (found,) if isinstance(found, Tensor) else found

    def forward(self, kernels: Any, p: P, results: Tensors, saved: Tensor) -> None:
        getattr(kernels, self.name)(p, *results)


class _OfBatch(_OfState[Batch]):
    problem = Batch
    arguments = (
        "Tensor state, Tensor tokens, Tensor? mask, Tensor? estimate, Tensor? token_estimate"
    )

    def checked(self, p: Batch) -> Batch:
        check_devices(p)
        check_dtype("tokens", p.tokens, FLOATS)
        if p.tokens.dim() != 3 or not p.tokens.shape[2]:
            raise bad_shape("tokens", p.tokens, "(B, n, d) with d >= 1")
        batch, n, d = p.tokens.shape
        check_tensor("state", p.state, _WIDE, (state_size(d),))
        check_tensor("mask", p.mask, (torch.bool,), (batch, n))
        check_tensor("estimate", p.estimate, FLOATS, (batch,))
        check_tensor("token_estimate", p.token_estimate, FLOATS, (batch, n))
        return p


class DistanceScores(_OfBatch):
    name = "distance_scores"
    n_results = 3

    def results(self, p: Batch) -> Sequence[Layout]:
        return [Layout(p.tokens.shape[:axes], p.state.dtype) for axes in (1, 1, 2)]


class BatchMoments(_OfBatch):
    name = "batch_moments"

    def results(self, p: Batch) -> Sequence[Layout]:
        return [Layout((batch_size(p.tokens.shape[2]),), p.state.dtype)]


class MergedMoments(_OfState[Merge]):
    name = "merged_moments"
    problem = Merge
    arguments = "Tensor state, Tensor batch, SymInt d"

    def checked(self, p: Merge) -> Merge:
        check_devices(p)
        check_count("d", p.d, 1)
        check_tensor("state", p.state, _WIDE, (state_size(p.d),))
        check_tensor("batch", p.batch, (p.state.dtype,), (batch_size(p.d),))
        return p

    def results(self, p: Merge) -> Sequence[Layout]:
        return [Layout(p.state.shape, p.state.dtype)]


SCORES = DistanceScores(*BACKENDS)
BATCH = BatchMoments(*BACKENDS)
MERGE = MergedMoments(*BACKENDS)
