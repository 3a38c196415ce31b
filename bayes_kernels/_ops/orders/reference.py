"""The definition in plain PyTorch, on any device."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.api import linear_assignment
from bayes_kernels._ops.orders import noise
from bayes_kernels._ops.orders.problem import Problem


def run(p: Problem, solver: str | None) -> tuple[Tensor, Tensor]:
    index = torch.arange(p.n, device=p.source.device)
    rank_in_slot = _sort_keys(p, index, solver).argsort(dim=1, stable=True).to(index.device)
    every_slot = index.expand_as(rank_in_slot)
    slot_of_rank = torch.zeros_like(rank_in_slot).scatter(1, rank_in_slot, every_slot)
    if p.mask is None:
        return slot_of_rank.unsqueeze(1), index.unsqueeze(0)
    seen, lengths = p.mask.cumsum(1), p.mask.sum(1, keepdim=True)
    closed_up = (rank_in_slot.unsqueeze(1) < lengths).cumsum(2) - 1
    of_real = closed_up.gather(2, slot_of_rank[:, (seen - 1).clamp(min=0)])
    return torch.where(p.mask, of_real, lengths + index - seen), torch.where(p.mask, seen - 1, -1)


def _sort_keys(p: Problem, index: Tensor, solver: str | None) -> Tensor:
    """(k, n): each pass takes the ranks in their order."""
    if p.kind != "slots" and p.logits is None:
        uniform = (noise.fixed if p.kind == "fixed" else noise.fresh)(p.source, p.k, p.n)
        normal = torch.special.ndtri(uniform)
        return normal if p.spread == math.inf else index.to(normal.device) + p.spread * normal
    slots = p.source
    if p.logits is not None:  # without a matching, all -1, the ranks stay in order
        gumbel = -(-noise.fixed(p.source, *p.logits.shape).log()).log()
        scores = p.spread * p.logits.float() + gumbel.float().to(index.device)
        slots = linear_assignment(scores, maximize=True, check=False, backend=solver)
    size = slots.shape[1]
    return index // size * size + slots.clamp(0, size - 1)[:, index % size]
