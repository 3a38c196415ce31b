"""Runs the Triton checks in processes of their own.

Triton chooses between interpreting and compiling when it is imported. `interpreted_*.py` run in
the interpreter, made strict by interpreter.py; `compiled_*.py` compile under driver.py.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tracing

HERE = Path(__file__).parent
FILES = sorted(path.name for kind in ("interpreted", "compiled") for path in HERE.glob(f"{kind}_*"))
# A few cases that reach the kernels' branches.
QUICK = (
    "(short_sequences and holes) or (strays_are and dropout) or (local_orders and float_keys) "
    "or (half_precision and bfloat16) or sizes_ignore or hard_samples or test_pooled_moments "
    "or (equal_the_reference and learned-training) or test_pooled_linear or test_jittered_orders "
    "or test_orders_in_blocks or (awkward_sums and (on_chip or chunks))"
)


def run(kind, *arguments):
    if importlib.util.find_spec("triton") is None and not os.environ.get("CI"):
        pytest.skip("Triton is not installed")
    interpreted = kind == "interpreted"
    # Triton 3.9 warns of a launch that leaves fused multiply-adds to its default, which changes.
    options = ["-ptests.gpu_checks.interpreter" if interpreted else "-Werror:TRITON_DEFAULT_FP"]
    # Only the interpreter runs a kernel's lines.
    traced = tracing.child_variables() if interpreted else {}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *options, *arguments],
        cwd=HERE.parents[1],
        env=os.environ | traced | {"TRITON_INTERPRET": str(int(interpreted))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_few_cases():
    run("interpreted", "-k", QUICK, *sorted(HERE.glob("interpreted_*.py")))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_every_case(name):
    run(name.partition("_")[0], HERE / name)
