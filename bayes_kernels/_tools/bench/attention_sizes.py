"""The attention forward pass with one size at a time raised, against a single baseline."""

import dataclasses
import functools
from collections.abc import Iterator

import torch

from bayes_kernels._tools.bench import attention
from bayes_kernels._tools.bench.case import Case, Settings, Workload


def cases(settings: Settings) -> Iterator[Case]:
    (usual,), (long,) = settings.shapes((8, 512)), settings.shapes((2, 2048))
    variants = {
        "long": (settings, long),
        "d=64": (dataclasses.replace(settings, head_size=64), usual),
        "d=128": (dataclasses.replace(settings, head_size=128), usual),
        "bf16": (dataclasses.replace(settings, dtype=torch.bfloat16), usual),
    }
    for title, (changed, shape) in variants.items():
        prepare = functools.partial(attention.against_one_call, changed, attention.FORWARD, *shape)
        yield Case(_name(title, *shape), prepare)
    yield Case(_name("k=20", *long), functools.partial(_twenty_passes, settings, *long))


def _name(title: str, batch: int, n: int) -> str:
    return f"attention forward with variance, {title}, B={batch} n={n}, uniform orders"


def _twenty_passes(settings: Settings, batch: int, n: int) -> Workload:
    twenty, one = (
        attention.against_one_call(
            dataclasses.replace(settings, passes=k), attention.FORWARD, batch, n
        )
        for k in (20, 1)
    )
    twenty.baselines = {"our own k=1": one.ours}
    return twenty
