"""The attention forward pass with one size at a time raised, against a single baseline."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from bayes_kernels._tools.bench import attention
from bayes_kernels._tools.bench.case import Case, Settings, Workload


def cases(settings: Settings) -> Iterator[Case]:
    (usual,), (long,) = settings.token_shapes((8, 512)), settings.token_shapes((2, 2048))
    yield _forward(settings, *long, "long")
    for size in (64, 128):
        yield _forward(dataclasses.replace(settings, head_size=size), *usual, f"d={size}")
    yield _forward(dataclasses.replace(settings, dtype=torch.bfloat16), *usual, "bf16")
    twenty = _forward(dataclasses.replace(settings, passes=20), *long, "k=20")
    yield dataclasses.replace(twenty, prepare=functools.partial(_twenty_passes, settings, *long))


def _forward(s: Settings, batch: int, n: int, variant: str) -> Case:
    return attention.case(s, attention.FORWARD, batch, n, False, variant, every_baseline=False)


def _twenty_passes(settings: Settings, batch: int, n: int) -> Workload:
    twenty, one = (
        attention.against_one_call(
            dataclasses.replace(settings, passes=k), attention.FORWARD, batch, n
        )
        for k in (20, 1)
    )
    twenty.baselines = {"our own k=1": one.ours}
    return twenty
