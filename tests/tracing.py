"""Which tests and processes count towards `make test`'s coverage.

Tracing slows Python by half or more, so slow tests that repeat the lines of others run without it.
That can only lower the reported figure.
"""

import contextlib
import re
import sys

from bayes_kernels._runtime import backends
from tests.processes import ROOT

_UNTRACED = re.compile(r"tests/(benchmarks/|examples/|test_docs)|::test_(opcheck|compiles?_)")


def _measurement():
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage else None


def child_variables():
    """The environment variables that add a child process to the measurement, if there is one."""
    return {"COVERAGE_PROCESS_START": str(ROOT / "pyproject.toml")} if _measurement() else {}


@contextlib.contextmanager
def paused_unless_needed(test):
    measurement = _measurement()
    if measurement is None or not _UNTRACED.search(test):
        yield
        return
    # These are imported on first use, and their top-level lines run only then.
    for op in backends.OPS:
        for backend in backends.fused(op):
            backends.module(op, backend)
    measurement.stop()
    try:
        yield
    finally:
        measurement.start()
