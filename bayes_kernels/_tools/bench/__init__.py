"""The `bench` command. benchmarks/ runs the same cases under pytest-benchmark.

A suite is a module here with `cases(settings) -> Iterator[Case]`.
"""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from bayes_kernels._tools.bench.case import Case, Settings

SUITES = ("attention", "memory", "sinkhorn", "assignment", "layer", "gpu")

ON_REQUEST = ("attention_sizes", "large", "padded")  # too slow for the default run


def all_cases(settings: Settings, suites: Iterable[str] = SUITES) -> list[Case]:
    if importlib.util.find_spec("bayesian_transformer") is None:  # a checkout, not installed
        sys.path.append(str(Path(__file__).resolve().parents[3] / "python"))
    modules = (importlib.import_module(f"{__name__}.{suite}") for suite in suites)
    cases = (case for module in modules for case in module.cases(settings))
    return sorted(cases, key=lambda case: case.threads is not None)  # see measure.thread_count
