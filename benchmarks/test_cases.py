"""Every case of `bench`: our kernel, after its parity check, and each of its baselines."""

import functools

import pytest
import torch

from bayes_kernels._tools.bench import all_cases
from bayes_kernels._tools.bench.case import Settings

CASES = all_cases(Settings("cuda" if torch.cuda.is_available() else "cpu"))


@functools.lru_cache(maxsize=1)
def prepared(case):
    torch.manual_seed(0)
    return case.prepare()


def contenders():
    # Baselines are known only once a case is prepared, so each case names them at collection.
    for case in CASES:
        for name in ("bayes-kernels", *prepared(case).baselines):
            yield pytest.param(case, name, id=f"{case.name}: {name}")


@pytest.mark.parametrize(("case", "contender"), list(contenders()))
def test_case(timed, case, contender):
    workload = prepared(case)
    if contender == "bayes-kernels":
        workload.check()  # raises ParityError
    timed(case, workload.baselines.get(contender, workload.ours))
