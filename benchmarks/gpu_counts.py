"""Counts what the GPU kernels would do, from their compiled code. It needs Triton, and no GPU.

The figures are counts, never times. docs/gpu.md has the method.
"""

import argparse
import contextlib
import itertools
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks._counts import worker
from benchmarks._counts.worker import Job
from benchmarks._output import OUTPUT

FORMAT_VERSION = 1
ROOT = Path(__file__).resolve().parents[1]
LONG, SHORT = (4, 16, 4096, 64), (32, 12, 512, 64)
LOCAL, SCATTERED = 0.5, 1e6  # how far tokens move
FLASH_TILES = [
    {"rows": rows, "cols": cols, "warps": warps, "stages": stages}
    for (rows, warps), cols, stages in itertools.product(
        ((64, 4), (128, 4), (128, 8)), (32, 64, 128), (2, 3)
    )
]
Count = dict[str, Any]


class Row(NamedTuple):
    title: str
    job: Job
    baseline: Job | None = None  # plain flash attention for attention, and else none


def rows() -> Iterator[tuple[str, Row]]:
    for spread in (LOCAL, SCATTERED):
        for backward, shape in itertools.product((True, False), (LONG, SHORT)):
            title = "Mean, forward and backward" if backward else "Forward with pooled variance"
            group = "scattered" if spread > 1 else "mean" if backward else "variance"
            title += f", {' x '.join(map(str, shape))}" + ", scattered" * (spread > 1)
            yield (
                group,
                Row(title, Job("attention", shape, {"backward": backward, "spread": spread})),
            )
    for training, title in (
        (False, "Layer, inference with uncertainty"),
        (True, "Layer, training"),
    ):
        jobs = (Job(name, SHORT, {"training": training}) for name in ("layer", "standard_layer"))
        yield "layer", Row(title, *jobs)
    jobs = (Job(name, (40, 64, 64), {}) for name in ("hard_samples", "sinkhorn_loop"))
    yield "sinkhorn", Row("Hard samples, forward and backward, 40 x n=64", *jobs)
    yield "assignment", Row("Assignment, 208 x n=300", Job("assignment", (208, 300, 300), {}))


class Version:
    """One checkout of the package."""

    def __init__(self, checkout: Path, programs: int, stack: contextlib.ExitStack) -> None:
        self.compiler = stack.enter_context(worker.start(checkout, False))
        self.interpreter = stack.enter_context(worker.start(checkout, True))
        self.programs = programs
        self.traces: dict[str, Any] = {}

    def counts(self, job: Job, arch: int) -> list[Count]:
        """One for each launch. Instructions are counted where Triton does all the work."""
        launches = self.compiler.submit(worker.compiled, job, arch)
        traced = job.work in ("attention", "flash", "assignment")
        traces = iter(self._trace(job, arch) if traced else ())
        return [
            _count(x, next(traces, None) if hasattr(x, "cubin") else None)
            for x in launches.result()
        ]

    def _trace(self, job: Job, arch: int) -> list[Any]:
        options = {name: x for name, x in job.options.items() if name not in ("warps", "stages")}
        if (
            key := repr([job._replace(options=options), job.work == "attention" and arch])
        ) not in self.traces:
            programs = self.programs if job.work == "attention" else 1  # the others' are alike
            self.traces[key] = self.interpreter.submit(
                worker.interpreted, job, arch, programs
            ).result()
        return self.traces[key]


def _count(launch: Any, programs: list[Any] | None) -> Count:
    from benchmarks._counts import sass

    count = {"name": launch.name, "kernels": getattr(launch, "kernels", 1), "bytes": launch.moved}
    if hasattr(launch, "cubin"):
        count |= {"registers": launch.registers, "spilled": launch.spilled, "shared": launch.shared}
        count["spills_in_inner_loops"] = launch.spills_in_inner_loops
    if programs:
        each = statistics.mean(map(sass.read(launch.cubin).executed, programs))
        count["instructions"] = round(each * math.prod(launch.grid) * launch.warps)
    return count


def best_flash(version: Version, job: Job, arch: int) -> list[Count]:
    """Each kernel at the tiles that give it the fewest instructions, with no spill in its loop."""
    tried = [
        [count | {"tiles": tiles} for count in counts if "instructions" in count]
        for tiles in FLASH_TILES
        if (counts := version.counts(Job("flash", job.shape, tiles), arch))
    ]
    best = [
        min(kernel, key=lambda x: (x["spills_in_inner_loops"], x["instructions"]))
        for kernel in zip(*tried, strict=True)
    ]
    return best if job.options["backward"] else best[:1]


def summary(counts: list[Count]) -> str:
    def most(name: str) -> str:
        return str(max((x[name] for x in counts if name in x), default="-"))

    instructions = sum(x.get("instructions", 0) for x in counts)
    inner = " (in a loop)" * any(x.get("spills_in_inner_loops") for x in counts)
    kernels = sum(x["kernels"] for x in counts)
    calls = f" in {len(counts)} calls" * (kernels > len(counts))
    cells = [f"{kernels}{calls}", f"{instructions / 1e6:,.1f}" if instructions else "-"]
    cells += [most("registers"), most("spilled") + inner]
    return " | ".join([*cells, f"{sum(x['bytes'] for x in counts) / 1e6:,.0f}"])


def main(argv: list[str] | None = None) -> None:
    groups = list(dict(rows()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    parser.add_argument("--arch", nargs="+", type=int, choices=(80, 86, 90), default=[80, 90])
    parser.add_argument("--against", type=Path, help="another checkout, to count a change against")
    parser.add_argument("--programs", type=int, default=16, help="traced, of each launch")
    parser.add_argument("--json", type=Path, default=OUTPUT / "gpu_counts.json")
    args = parser.parse_args(argv)
    if args.against and not (args.against / "bayes_kernels").is_dir():
        parser.error(f"--against is {args.against}; expected a folder that holds bayes_kernels")
    if args.programs < 1:
        parser.error(f"--programs is {args.programs}; expected 1 or more")

    # Not before now: the workers import this module, and must find their own version.
    import triton

    from bayes_kernels._runtime.files import write_json

    results: list[Count] = []
    print("Counts from compiled code. None of these is a time.\n")
    print("| Work | Target | Code | Launches | Instructions, millions | Registers | Spilled | MB |")
    print("|---" * 8 + "|")
    with contextlib.ExitStack() as stack:
        ours = Version(ROOT, args.programs, stack)
        other = args.against and Version(args.against.resolve(), args.programs, stack)
        chosen = [row for group, row in rows() if group in args.only]
        for row, arch in itertools.product(chosen, args.arch):
            found = {"ours": ours.counts(row.job, arch)}
            if other:
                found["other version"] = other.counts(row.job, arch)
            if row.baseline:
                found["PyTorch"] = ours.counts(row.baseline, arch)
            elif row.job.options.get("spread") == LOCAL:
                found["plain flash"] = best_flash(ours, row.job, arch)
            for name, counts in found.items():
                print(f"| {row.title} | sm_{arch} | {name} | {summary(counts)} |", flush=True)
            results.append({"work": row.title, "arch": arch, "launches": found})
            report = {"format_version": FORMAT_VERSION, "triton": triton.__version__}
            write_json(args.json, report | {"results": results})
    print(f"\nEach launch is in {args.json}", file=sys.stderr)


if __name__ == "__main__":
    main()
