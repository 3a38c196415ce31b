"""Runs the GPU checks, tests and benchmarks within a time limit, into one JSON file.

It needs no install and no network: only torch, Triton, pytest and ninja. The file is
rewritten every second, and work that the limit cuts off is reported as such, never as passed.

    python -m benchmarks.gpu_report --output gpu.json
    python -m benchmarks.gpu_report --output rehearsal.json --device cpu
"""

import argparse
import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bayes_kernels._runtime.files import write_json

FORMAT_VERSION = 1
ROOT = Path(__file__).resolve().parents[1]
_PATH = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
# The shares of the time limit by which the build and the tests must have ended.
_BUILD_ENDS, _TESTS_END = 0.25, 0.6


class Report:
    def __init__(self, output: Path, device: str, scratch: Path) -> None:
        self.output, self.device, self.scratch = output, device, scratch
        self.steps: dict[str, dict[str, Any]] = {}

    def run(self, commands: dict[str, tuple[list[str], dict[str, str]]], end: float) -> None:
        """Runs the commands side by side, and stops those that are still going at `end`."""
        start = time.monotonic()
        running = {name: self._start(name, *command) for name, command in commands.items()}
        try:
            while running:
                time.sleep(1)
                late = time.monotonic() > end
                for name, process in list(running.items()):
                    code = process.poll()
                    state = {None: "cut off" if late else "running", 0: "passed"}.get(
                        code, "failed"
                    )
                    log = (self.scratch / f"{name}.log").read_text(errors="replace")
                    seconds = round(time.monotonic() - start)
                    self.steps[name] = {"state": state, "seconds": seconds, "output": log[-20000:]}
                    if state != "running":
                        print(f"{name}: {state} after {seconds} s", flush=True)
                        _stop(running.pop(name))
                self._save()
        finally:
            for process in running.values():
                _stop(process)

    def _start(self, name: str, args: list[str], variables: dict[str, str]) -> subprocess.Popen:
        with (self.scratch / f"{name}.log").open("w") as log:
            return subprocess.Popen(
                [sys.executable, "-m", *args],
                cwd=ROOT,
                env=os.environ | {"PYTHONPATH": _PATH} | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _tests(self) -> dict[str, Any]:
        # The text after a log's last newline is still being written.
        logs = (path.read_text().split("\n")[:-1] for path in self.scratch.glob("*.jsonl"))
        lines = [json.loads(line) for log in logs for line in log]
        results = {line["test"]: line for line in lines if "test" in line}
        counts = collections.Counter(line["outcome"] for line in results.values())
        counts["not run"] = sum(line.get("collected", 0) for line in lines) - len(results)
        return {"counts": counts, "failures": [x for x in results.values() if x["message"]]}

    def _save(self) -> None:
        bench = self.scratch / "bench.json"
        content = {
            "format_version": FORMAT_VERSION,
            "device": self.device,
            "steps": self.steps,
            "tests": self._tests(),
            "bench": json.loads(bench.read_text()) if bench.exists() else None,
        }
        write_json(self.output, content)


def _stop(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # with the compilers that it started
    process.wait()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=520, help="the limit for everything")
    parser.add_argument("--jobs", type=int, default=min(12, os.cpu_count() or 1))
    parser.add_argument("-k", default="", help="run only the tests that match, as in pytest")
    args = parser.parse_args(argv)
    if args.jobs < 1 or not args.seconds > 0:
        parser.error(f"--jobs is {args.jobs} and --seconds {args.seconds}; expected both above 0")
    start, on_gpu = time.monotonic(), args.device == "cuda"
    selection = ["-m", "gpu"] if on_gpu else ["-m", "not gpu", "tests/kernels"]
    pytest = ["pytest", "-q", "--tb=short", "-p", "benchmarks._test_shards", "-k", args.k]
    suites = ["gpu", "layer", "attention"] if on_gpu else ["attention", "--batch=2", "--n=64"]

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        report = Report(args.output, args.device, scratch)
        build = ["bayes_kernels", "build"]
        report.run({"build": (build, {})}, start + _BUILD_ENDS * args.seconds)
        # Compiling Triton kernels is most of the tests' time, so they run in several processes.
        tests = {"check": (["bayes_kernels", "check", "--device", args.device], dict[str, str]())}
        for index in range(args.jobs):
            shard = {"SHARD": f"{index}/{args.jobs}", "SHARD_LOG": f"{scratch}/{index}.jsonl"}
            tests[f"tests-{index}"] = ([*pytest, *selection], shard | {"OMP_NUM_THREADS": "1"})
        report.run(tests, start + _TESTS_END * args.seconds)
        bench = ["bayes_kernels", "bench", "--device", args.device, "--seconds=0.5"]
        bench += ["--json", str(scratch / "bench.json"), "--suite", *suites]
        report.run({"bench": (bench, {})}, start + args.seconds)
    return int(any(step["state"] != "passed" for step in report.steps.values()))


if __name__ == "__main__":
    sys.exit(main())
