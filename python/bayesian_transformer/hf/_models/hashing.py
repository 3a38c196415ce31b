"""Runs of neighbouring tokens as bucket numbers, from which no phrase can be read back."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

# Stored tables rely on these values: never change them.
_PRIME = 2**31 - 1
_FACTOR = 1_583_458_089
_BUCKETS = 2**24  # dozens of the pairs of BERT's vocabulary share each


def run_buckets(ids: Tensor, real: Tensor | None, longest: int) -> list[Tensor]:
    """For each length from 1, the (B, n) buckets of the runs of real tokens that end at each token.

    Where there is no such run, that is -1.
    """
    index = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    latest = index if real is None else torch.where(real, index, -1).cummax(1).values
    before = nn.functional.pad(latest, (1, 0), value=-1)[:, :-1]
    hashes, exists, found = torch.zeros_like(index), latest == index, []
    for length in range(longest):
        if length:
            hashes = hashes.gather(1, before.clamp(min=0))
            exists = exists & exists.gather(1, before.clamp(min=0)) & (before >= 0)
        hashes = (hashes + ids + 1) * _FACTOR % _PRIME
        found.append(torch.where(exists, hashes % _BUCKETS, -1))
    return found


def commonest(batches: Iterable[Tensor], most: int) -> Tensor:
    """In ascending order, the commonest of the buckets that occur twice or more."""
    counts = torch.zeros(_BUCKETS, dtype=torch.int32)
    for buckets in batches:
        buckets = buckets[buckets >= 0]
        counts.index_add_(0, buckets, torch.ones_like(buckets, dtype=counts.dtype))
    repeated = (counts > 1).nonzero()[:, 0]
    return repeated[counts[repeated].argsort(descending=True, stable=True)[:most]].sort().values


def table_rows(listed: Tensor, buckets: Tensor) -> Tensor:
    """Bucket `listed[i]` has row i + 1, and all others have row 0."""
    at = torch.searchsorted(listed, buckets.to(listed.dtype)).clamp(max=len(listed) - 1)
    return torch.where(listed[at] == buckets, at + 1, 0)
