"""benchmarks/gpu_report.py, rehearsed on the CPU."""

import json

import pytest

from benchmarks import gpu_report


@pytest.mark.slow
def test_a_rehearsal_reports_every_step(tmp_path):
    output = tmp_path / "report.json"
    flags = ["--device=cpu", "--jobs=2", "-k", "test_reductions and cpu-baseline"]
    assert gpu_report.main(["--output", str(output), *flags]) == 0
    report = json.loads(output.read_text())
    assert list(report["steps"]) == ["build", "check", "tests-0", "tests-1", "bench"]
    assert report["tests"] == {"counts": {"passed": 9, "not run": 0}, "failures": []}
    assert report["bench"]["cases"][0]["timings"][0]["milliseconds"] > 0


def test_failed_and_unfinished_steps_are_not_passes(tmp_path):
    report = gpu_report.Report(tmp_path / "report.json", "cpu", tmp_path)
    report.run({"slow": (["timeit", "import time; time.sleep(600)"], {})}, end=0)
    report.run({"broken": (["no_such_module"], {})}, end=float("inf"))
    steps = json.loads(report.output.read_text())["steps"]
    assert [step["state"] for step in steps.values()] == ["cut off", "failed"]
    assert "No module named no_such_module" in steps["broken"]["output"]
