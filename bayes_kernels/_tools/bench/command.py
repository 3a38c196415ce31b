"""Runs the cases and reports them."""

import argparse
import dataclasses
import statistics
import sys
from typing import Any

import torch

from bayes_kernels._tools import info, options
from bayes_kernels._tools.bench import SUITES, all_cases, measure, roofline, suite_names
from bayes_kernels._tools.bench.case import Case, ParityError, Settings

FORMAT_VERSION = 1
_OURS, _PROBE = "bayes-kernels", "roofline probe"
_SIZES = {
    "batch": "batch size, or number of matrices",
    "n": "sequence length, or matrix size",
    "heads": "attention heads",
    "head_size": "size of each head",
    "passes": "number of permutations, k",
    "radius": "reach of the position bias, R",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=suite_names(),
        default=SUITES,
        help=f"the cases to run (default: {' '.join(SUITES)})",
    )
    for name, meaning in _SIZES.items():
        default = getattr(Settings, name)
        text = f"{meaning} (default: {'each suite has its own' if default is None else default})"
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help=text)
    parser.add_argument("--dtype", choices=options.DTYPES, default="float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1.5, help="least time for each case")
    options.add_json(parser)


def _settings(args: argparse.Namespace) -> Settings:
    sizes = {name: getattr(args, name) for name in _SIZES}
    for name, size in sizes.items():
        least = 0 if name == "radius" else 1
        if size is not None and size < least:
            raise ValueError(f"--{name.replace('_', '-')} is {size}; expected {least} or more")
    options.check_device(args.device)
    if not 0 <= args.seconds < float("inf"):
        raise ValueError(f"--seconds is {args.seconds}; expected a finite time of 0 or more")
    options.check_json(args.json)
    return Settings(args.device, getattr(torch, args.dtype), **sizes)


def run(args: argparse.Namespace) -> int:
    settings = _settings(args)
    out = sys.stderr if args.json == "-" else sys.stdout
    machine = info.machine(settings.device)
    described = dataclasses.asdict(settings) | {"dtype": args.dtype}
    print(_described(machine), _described(described), sep="\n", file=out, flush=True)
    rates = roofline.rates(settings.device)
    limits = ", ".join(roofline.describe(*rate) for rate in rates.items())
    print(limits or "no roofline: it covers only the compiled CPU kernels", file=out, flush=True)
    cases = all_cases(settings, args.suite)
    results: list[dict[str, Any]] = []
    report = {"format_version": FORMAT_VERSION, "machine": machine, "settings": described}
    report |= {"limits_per_second": rates, "cases": results}
    for number, case in enumerate(cases, start=1):
        print(f"\n[{number}/{len(cases)}] {case.name}", file=out, flush=True)
        try:
            results.append(run_case(case, settings.device, args.seconds))
        except ParityError as error:
            results.append({"name": case.name, "parity_failure": str(error)})
        except Exception as error:  # such as running out of memory: the other cases still run
            results.append({"name": case.name, "error": f"{type(error).__name__}: {error}"})
        print(_table(results[-1]), file=out, flush=True)
        if args.json not in (None, "-"):  # after each case, so that an interrupted run keeps them
            options.write_report(args.json, report)
    print(f"\n{_summary(machine, results)}", file=out, flush=True)
    if args.json:
        options.write_report(args.json, report)
    return int(any("timings" not in result for result in results))


def run_case(case: Case, device: str, seconds: float) -> dict[str, Any]:
    torch.manual_seed(0)
    with measure.thread_count(case.threads):
        workload = case.prepare()
        error = workload.check()
        works = {_OURS: workload.ours, **workload.baselines}
        limit = roofline.limit_of(workload, device)
        probes = {_PROBE: limit.probe.run} if limit else {}
        times = measure.interleaved(probes | works, device, seconds, _PROBE)
        peaks = {name: measure.peak_bytes(work, device) for name, work in works.items()}
    rows = [
        {
            "name": name,
            "milliseconds": 1e3 * statistics.median(times[name]),
            "peak_bytes": peaks[name],
            "our_time_ratio": statistics.median(
                ours / theirs for ours, theirs in zip(times[_OURS], times[name], strict=True)
            ),
        }
        for name in works
    ]
    facts = {"name": case.name, "backend": workload.backend, "parity_error": error}
    if limit:
        counts = {"flops": workload.flops, "bytes": workload.bytes}
        facts["roofline"] = counts | limit.report(times[_OURS], times[_PROBE])
    return facts | {"rounds": len(times[_OURS]), "notes": workload.notes, "timings": rows}


def _table(result: dict[str, Any]) -> str:
    if "parity_failure" in result:
        return f"  PARITY FAILED, so not timed: {result['parity_failure']}"
    if "error" in result:
        return f"  FAILED: {result['error']}"
    notes = {"backend": result["backend"], "parity error": f"{result['parity_error']:.1e}"}
    notes |= result["notes"]
    lines = ["  " + "; ".join(f"{name}: {x}" for name, x in notes.items())]
    for row in result["timings"]:
        peak = "n/a" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:.1f} MB"
        ratio = row["our_time_ratio"]
        verdict = f"ours takes {ratio:.3f}x" + (f" ({1 / ratio:.1f}x faster)" if ratio < 1 else "")
        line = f"  {row['name']:<28}{row['milliseconds']:>10.3f} ms{peak:>12}"
        remark = _share(result.get("roofline")) if row["name"] == _OURS else verdict
        lines.append(f"{line}   {remark}".rstrip())
    return "\n".join(lines)


def _share(found: dict[str, Any] | None) -> str:
    if not found:
        return ""
    limit = roofline.describe(found["limit"], found["per_second"])
    return f"{found['share']:.0%} of its limit ({limit})"


def _summary(machine: dict[str, object], results: list[dict[str, Any]]) -> str:
    """In Markdown, to paste into a report."""
    lines = [_described(machine), "", "| Case | Ours, ms | Baseline | Its ms | Ours over it |"]
    lines.append("|---|---:|---|---:|---:|")
    for result in results:
        if "timings" not in result:
            lines.append(f"| {result['name']} | failed | | | |")
            continue
        ours, *others = result["timings"]
        first = f"| {result['name']} | {ours['milliseconds']:.3f} |"
        cells = [
            f"{x['name']} | {x['milliseconds']:.3f} | {x['our_time_ratio']:.3f}" for x in others
        ]
        lines += [f"{'| | |' if at else first} {row} |" for at, row in enumerate(cells or ["| |"])]
    return "\n".join(lines)


def _described(facts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {x}" for name, x in facts.items() if x is not None)
