"""The GPU benchmarks, rehearsed on the CPU at small shapes, without Inductor or real graphs."""

import functools

import pytest
import torch

from bayes_kernels._tools.bench import all_cases, gpu, graphs
from bayes_kernels._tools.bench.case import Settings, Workload
from bayesian_transformer._tools import layer_suite

SMALL = {"SHORT": (2, 2, 24, 16), "LONG": (1, 2, 40, 16), "SINKHORN": (2, 8), "ASSIGNMENT": (3, 9)}
BASELINES = {
    "attention": {"one plain call", "5 FlexAttention passes"},
    "hard": {"log domain, logsumexp", "compiled log_softmax"},
    "linear_assignment,": {"CPU kernel, with copies"},
    "layer": {"standard layer", "standard, compiled"},
}
COUNT = 15

pytestmark = pytest.mark.slow


def test_only_a_gpu_has_cases():
    assert not all_cases(Settings("cpu"), ["gpu"]) and not all_cases(Settings("cuda", n=8), ["gpu"])
    more = [len(all_cases(Settings(x), ["gpu", "layer"])) for x in ("cuda", "cpu")]
    assert more[0] - more[1] == COUNT


@pytest.mark.parametrize("index", range(COUNT))
def test_each_case_runs_with_all_its_baselines(index, monkeypatch):
    for name, shape in SMALL.items():
        monkeypatch.setattr(gpu, name, shape)
    monkeypatch.setattr(graphs, "COMPILER", "eager")
    monkeypatch.setattr(graphs, "graphed", lambda work, device: work)
    case = [*gpu.fixed_cases("cpu"), *layer_suite.gpu_cases("cpu")][index]
    work, wanted = case.prepare(), BASELINES[case.name.split()[0]]
    if "attention mean" in case.name:  # FlexAttention has no backward pass on the CPU
        assert "5 FlexAttention passes" in work.notes
        wanted = {"one plain call"}
    assert wanted <= set(work.baselines), work.notes
    assert work.check() < 4 * torch.finfo(torch.bfloat16).eps
    assert all(len(run()) for run in (work.ours, *work.baselines.values()))


def test_a_baseline_that_fails_is_reported_and_left_out():
    work = Workload("cpu", list, {}, float)
    graphs.offer(work, "broken", lambda: functools.partial(int, "x"))
    assert not work.baselines and "not timed, after ValueError" in work.notes["broken"]
