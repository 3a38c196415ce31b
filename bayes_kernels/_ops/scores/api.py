"""The functions that the layers call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_kernels._ops.scores import ranks
from bayes_kernels._ops.scores.op import BATCH, MERGE, SCORES
from bayes_kernels._ops.scores.problem import Batch, Merge
from bayes_kernels._runtime.library import define_mutation, in_backward


class Scores(NamedTuple):
    """Each is 0 where there is no real token, or where the state has seen nothing."""

    total: Tensor  # (B,): of the distance and the estimate together
    distance: Tensor  # (B,)
    token_total: Tensor  # (B, n)


def distance_scores(batch: Batch, backend: str | None = None) -> Scores:
    """Mahalanobis distances and estimates of the loss, each on the scale of its running level."""
    return Scores(*SCORES(_detached(batch), backend))


def observe(batch: Batch, sharded: bool | None = False, backend: str | None = None) -> None:
    """Adds the batch to its `state`, in place, and the other ranks' batches under DDP or FSDP.

    With `sharded=None`, no other rank is asked.
    It does nothing under a torch.func transform, which forbids that.
    """
    if not torch._C._are_functorch_transforms_active():
        _OBSERVE(*_detached(batch), sharded, backend)


def _observe(*arguments: Any) -> None:
    *tensors, sharded, backend = arguments
    if in_backward():
        return
    batch = Batch(*tensors)
    (moments,), d = BATCH.run(batch, backend), batch.tokens.shape[2]
    if sharded is not None and (group := ranks.replicas(sharded)) is not None:
        ranks.combine(moments, d, group)
    batch.state.copy_(MERGE.run(Merge(batch.state, moments, d), backend)[0])


def _detached(batch: Batch) -> Batch:
    return Batch(batch.state, *(None if x is None else x.detach() for x in batch[1:]))  # type: ignore[arg-type]


_OBSERVE = define_mutation(
    "observe",
    "(Tensor(a!) state, Tensor tokens, Tensor? mask, Tensor? estimate, Tensor? token_estimate, "
    "bool? sharded, str? backend) -> ()",
    _observe,
)
