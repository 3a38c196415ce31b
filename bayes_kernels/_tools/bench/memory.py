"""Attention on one long sequence, where memory that is linear in n matters."""

from collections.abc import Iterator

from bayes_kernels._tools.bench import attention
from bayes_kernels._tools.bench.case import Case, Settings


def cases(settings: Settings) -> Iterator[Case]:
    if settings.batch is None and settings.n is None:
        yield attention.case(settings, attention.TRAIN_VARIANCE, 1, 16384, local=False)
