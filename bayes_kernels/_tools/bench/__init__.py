"""The `bench` command. benchmarks/ runs the same cases under pytest-benchmark.

A suite is a function `cases(settings) -> Iterator[Case]`: in a module here, or at an entry point
in the group `bayes_kernels.suites`.
"""

import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from bayes_kernels._tools import plugins
from bayes_kernels._tools.bench.case import Case, Settings

SUITES = ("attention", "memory", "sinkhorn", "plans", "assignment", "layer", "gpu")  # the default
_OWN = ("attention", "attention_sizes", "memory", "sinkhorn", "plans", "assignment", "large", "gpu")


def suite_names() -> list[str]:
    return sorted({*SUITES, *_OWN, *plugins.find("suites")})


def all_cases(settings: Settings, suites: Iterable[str] = SUITES) -> list[Case]:
    return swept_cases([settings], suites)


def swept_cases(points: Sequence[Settings], suites: Iterable[str]) -> list[Case]:
    """Each once, though two suites share it or it ignores the size that varies."""
    cases: dict[object, Case] = {}
    for suite, settings in itertools.product(suites, points):
        for case in _suite(suite)(settings):
            cases.setdefault((case.name, *case.sizes.items()), case)
    # See measure.thread_count.
    return sorted(cases.values(), key=lambda case: case.threads is not None)


def _suite(name: str) -> Callable[[Settings], Iterator[Case]]:
    if name in _OWN:
        return importlib.import_module(f"{__name__}.{name}").cases
    if entry := plugins.find("suites").get(name):
        return entry.load()
    raise ValueError(
        f"no installed package supplies the suite {name!r}. In a checkout, run `pip install -e .` "
        "or set PYTHONPATH=python."
    )
