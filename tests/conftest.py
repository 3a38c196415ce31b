import pytest
import torch

from bayes_kernels._runtime import backends, build
from tests import timings, tracing


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with tracing.paused_unless_needed(item.nodeid):
        return (yield)


def pytest_collection_modifyitems(items):
    # The longest tests go first, so that parallel workers end together.
    items.sort(key=lambda item: item.path.name != "test_triton.py")
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def target(request, monkeypatch):
    """A tests.backends.Target, with its instruction set selected."""
    op, chosen = request.param
    if chosen.isa:
        if chosen.isa not in build.load(backends.module(op, "cpu").LIBRARY).isas():
            pytest.skip(f"this CPU has no {chosen.isa}")
        monkeypatch.setenv("BAYES_KERNELS_ISA", chosen.isa)
    return chosen


@pytest.fixture
def quick_timings(monkeypatch):
    timings.shorten(monkeypatch)
