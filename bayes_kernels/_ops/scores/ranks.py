"""One batch's moments from those of every data-parallel process."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from bayes_kernels._ops.scores.problem import Moments
from bayes_kernels._ops.scores.reference import level_moments


def replicas(sharded: bool) -> Any:
    """The group whose every process is making this call, if there is one.

    A process group alone proves nothing: its processes may run different models.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    wrapper: Any = DistributedDataParallel._get_active_ddp_module()  # no public function says it
    if wrapper is not None:  # Under `join`, a process that has run out of data makes no call.
        return None if wrapper._join_config.enable else wrapper.process_group
    return dist.group.WORLD if sharded else None


def combine(flat: Tensor, d: int, group: Any) -> None:
    """In place. The means go first, so that large ones cancel before anything is squared."""
    batch = Moments.of(flat, d)
    parts = [batch[1:4], level_moments(batch.levels)]
    firsts = _summed(group, [x for n, mean, _ in parts for x in (n, n[:, None] * mean)])
    scatters = []
    for (count, mean, covariance), total, sums in zip(
        parts, firsts[::2], firsts[1::2], strict=True
    ):
        common = sums / total.clamp(min=1)[:, None]
        step = torch.where(count[:, None] > 0, mean - common, 0)
        share = (count / total.clamp(min=1))[:, None, None]
        scatters.append(share * (covariance + step.unsqueeze(2) * step.unsqueeze(1)))
        count.copy_(total)
        mean.copy_(common)
    for (_, _, covariance), scatter in zip(parts, _summed(group, scatters), strict=True):
        covariance.copy_(scatter)


def _summed(group: Any, tensors: list[Tensor]) -> list[Tensor]:
    flat = torch.cat([x.flatten() for x in tensors])
    dist.all_reduce(flat, group=group)
    pieces = flat.split([x.numel() for x in tensors])
    return [piece.view(x.shape) for piece, x in zip(pieces, tensors, strict=True)]
