"""Which tests and processes count towards `make test`'s coverage.

Tracing slows Python by half or more, so slow tests that repeat the lines of others run without it.
That can only lower the reported figure.
"""

import contextlib
import re
import sys

from bayes_kernels._runtime import backends
from tests.processes import ROOT

_UNTRACED = re.compile(
    r"tests/(benchmarks/|examples/|test_docs)|_example\.py|_benchmark\.py"
    r"|::test_(opcheck|compiles?_)|\[.*cpu-baseline"
)
# Triton's interpreter is all Python. These few cases reach the kernels' branches.
_TRACED_IN_THE_INTERPRETER = re.compile(
    r"test_short_sequences.*(holes|left|float_pairs)|test_strays.*dropout|test_only_a_tile"
    r"|test_half_precision.*torch\.float16|test_sizes_ignore|test_hard_samples"
)


def _measurement():
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if coverage else None


def child_variables():
    """The environment variables that add a child process to the measurement, if there is one."""
    return {"COVERAGE_PROCESS_START": str(ROOT / "pyproject.toml")} if _measurement() else {}


def _is_needed(test):
    if "/interpreted_" in test:
        return _TRACED_IN_THE_INTERPRETER.search(test)
    return not _UNTRACED.search(test)


@contextlib.contextmanager
def paused_unless_needed(test):
    measurement = _measurement()
    if measurement is None or _is_needed(test):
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
