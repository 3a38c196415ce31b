"""Building the CUDA library on first use, and what happens when that cannot be done."""

import functools
import subprocess

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from bayes_kernels import linear_assignment
from bayes_kernels._ops.assignment.op import ASSIGNMENT
from bayes_kernels._runtime import backends, build, cuda
from bayes_kernels._runtime.native import view


@pytest.fixture(autouse=True)
def an_h100_and_an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BAYES_KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(cuda, "_capabilities", lambda: {(9, 0)})
    monkeypatch.setattr(cuda, "_load", functools.cache(cuda._load.__wrapped__))
    monkeypatch.setattr(backends, "_warned", set())


@pytest.fixture
def no_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))


def test_each_set_of_architectures_has_its_own_cache_entry():
    sets = [{(8, 0)}, {(9, 0)}, {(8, 0), (9, 0)}]
    assert len({build.cached_path(cuda.library("assignment", one)) for one in sets}) == 3


def test_an_old_gpu_is_named(monkeypatch):
    monkeypatch.setattr(cuda, "_capabilities", lambda: {(7, 5), (9, 0)})
    assert "compute capability 7.5" in cuda.why_missing("assignment")


def test_without_nvcc_the_named_backend_is_refused(no_nvcc):
    with pytest.raises(RuntimeError, match="nvcc was not found"):
        backends.resolve("linear_assignment", "cuda", "cuda", torch.float32)


def test_without_a_gpu_kernel_matchings_go_to_the_cpu_kernel_and_back(no_nvcc, monkeypatch):
    calls = []

    def solve(p, backend):
        calls.append((p.cost.device.type, p.maximize, p.check, backend))
        return [p.cost.new_empty(p.cost.shape[:-1], dtype=torch.int64)]

    monkeypatch.setattr(ASSIGNMENT, "launch", solve)
    monkeypatch.setattr(backends.module("linear_assignment", "cpu"), "why_missing", lambda: None)
    with FakeTensorMode(), pytest.warns(RuntimeWarning, match="triton"):
        columns = linear_assignment(torch.empty(2, 3, 3, device="cuda"), maximize=True, check=False)
    assert columns.is_cuda and calls == [("cpu", True, False, "cpu")]


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="the GPU tests make the real build")
def test_the_library_builds_loads_and_reports_a_failed_launch(monkeypatch, tmp_path):
    """The real build, but that torch's two CUDA libraries, which it never calls, are empty."""
    if cuda._toolkit() is None:
        pytest.skip("nvcc is not installed")
    for name in ("c10_cuda", "torch_cuda"):
        subprocess.run(["ar", "rc", tmp_path / f"lib{name}.a"], check=True)
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path))
    assert cuda.why_missing("assignment") is None

    module, nothing = cuda._load("assignment"), view(torch.empty(0, 1, 1))
    with pytest.raises(RuntimeError, match=r"the CUDA launch failed: \w"):
        batch = module.Batch(0, 1, 1, 0, 0)  # no blocks
        module.solve(batch, 1, 1, nothing, None, None, False, 0.0, -1, nothing)

    cuda._load.cache_clear()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert cuda.why_missing("assignment") is None  # a cached build needs no nvcc
