"""Runs each file of Triton checks in a process of its own.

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


@pytest.mark.parametrize("name", FILES)
def test_in_a_fresh_process(name):
    if importlib.util.find_spec("triton") is None and not os.environ.get("CI"):
        pytest.skip("Triton is not installed")
    interpreted = name.startswith("interpreted")
    plugin = ["-p", "tests.gpu_checks.interpreter"] if interpreted else []
    # Only the interpreter runs a kernel's lines.
    traced = tracing.child_variables() if interpreted else {}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugin, HERE / name],
        cwd=HERE.parents[1],
        env=os.environ | traced | {"TRITON_INTERPRET": str(int(interpreted))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
