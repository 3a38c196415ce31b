"""Sinkhorn and assignment at n=1,024, where the baselines are too slow for the default run."""

import dataclasses
from collections.abc import Iterator

from bayes_kernels._tools.bench import assignment, sinkhorn
from bayes_kernels._tools.bench.case import Case, Settings


def cases(settings: Settings) -> Iterator[Case]:
    ((count, n),) = settings.shapes((5, 1024))
    large = dataclasses.replace(settings, batch=count, n=n)
    yield from sinkhorn.cases(large)
    yield from assignment.cases(large)
