"""The GPU benchmarks, rehearsed on the CPU at small shapes, without Inductor or real graphs."""

import functools

import pytest
import torch

from bayes_kernels._tools.bench import all_cases, gpu
from bayes_kernels._tools.bench.case import Settings, Workload

SMALL = {"SHORT": (2, 2, 24, 16), "LONG": (1, 2, 40, 16), "SINKHORN": (2, 8), "ASSIGNMENT": (3, 9)}
PLAIN = {"one plain call", "5 PyTorch passes", "5 FlexAttention passes"}
REFERENCES = {"reference op", "compiled reference op"}
BASELINES = [
    PLAIN | REFERENCES,
    PLAIN,
    PLAIN,
    REFERENCES | {"scaling vectors"},
    {"CPU kernel, with copies"},
    PLAIN | REFERENCES,
    REFERENCES | {"scaling vectors"},
]

pytestmark = pytest.mark.slow


def test_only_a_gpu_has_cases():
    assert not all_cases(Settings("cpu"), ["gpu"]) and not all_cases(Settings("cuda", n=8), ["gpu"])
    assert len(all_cases(Settings("cuda"), ["gpu"])) == len(BASELINES)


@pytest.mark.parametrize("index", range(len(BASELINES)))
def test_each_case_runs_with_all_its_baselines(index, monkeypatch):
    for name, shape in SMALL.items():
        monkeypatch.setattr(gpu, name, shape)
    monkeypatch.setattr(gpu, "COMPILER", "eager")
    monkeypatch.setattr(gpu, "graphed", lambda work, device: work)
    work = list(gpu.target_cases("cpu"))[index].prepare()
    assert BASELINES[index] <= set(work.baselines), work.notes
    assert ("reference op" in work.baselines) == ("reference op" in BASELINES[index])
    assert work.check() < 4 * torch.finfo(torch.bfloat16).eps
    assert all(len(run()) for run in (work.ours, *work.baselines.values()))


def test_a_baseline_that_fails_is_reported_and_left_out():
    work = Workload("cpu", list, {}, float)
    gpu._offer(work, "broken", lambda: functools.partial(int, "x"))
    assert not work.baselines and "not timed, after ValueError" in work.notes["broken"]
