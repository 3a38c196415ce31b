"""`python -m pytest benchmarks` times the cases of `python -m bayes_kernels bench`."""

import pytest
import torch

from bayes_kernels._tools.bench import measure


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def timed(benchmark, device):
    """Times one contender of a case, in that case's table."""

    def run(case, work):
        def call():
            work()
            measure.synchronize(device)

        benchmark.group = case.name
        with measure.thread_count(case.threads):
            call()
            benchmark(call)

    return run
