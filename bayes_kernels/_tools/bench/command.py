"""Runs the cases and reports them."""

import argparse
import functools
import statistics
import sys
from pathlib import Path

import torch

from bayes_kernels._tools import info, options
from bayes_kernels._tools.bench import compare, flags, measure, reports, roofline, sweep, tables
from bayes_kernels._tools.bench.case import Case, ParityError
from bayes_kernels._tools.bench.reports import Result

_OURS, _PROBE = "bayes-kernels", "roofline probe"


def run(args: argparse.Namespace) -> int:
    flags.check(args)
    old = None if args.compare is None else reports.read(args.compare)
    cases = flags.cases(args)
    say = functools.partial(print, file=sys.stderr if args.json == "-" else sys.stdout, flush=True)
    machine = info.machine(args.device)
    report = reports.new(machine, flags.settings(args), roofline.rates(args.device))
    say(tables.heading(report))
    results = report["cases"]
    planned = [{"name": case.name, "sizes": case.sizes} for case in cases]
    for at, label in enumerate(reports.labels(planned)):
        say(f"\n[{at + 1}/{len(cases)}] {label}")
        results.append(planned[at] | _attempt(cases[at], args.device, args.seconds))
        say(tables.block(results[-1], machine))
        if args.json not in (None, "-"):  # after each case, so that an interrupted run keeps them
            options.write_report(args.json, report)
    if args.json:
        options.write_report(args.json, report)
    say(f"\n{tables.summary(report)}")
    curves = sweep.curves(cases, results, flags.swept(args))
    for curve in curves:
        say(f"\n{sweep.table(curve, machine)}")
    if old is not None:
        say(f"\n{compare.changes(old, report)}")
    if args.plot and curves:
        from bayes_kernels._tools.bench import plot  # matplotlib is optional

        plot.draw(curves, report, Path(args.plot))
    elif args.plot:
        say(f"\n{args.plot} is not written, as no sweep has a timing.")
    return int(any("timings" not in result for result in results))


def _attempt(case: Case, device: str, seconds: float) -> Result:
    try:
        return run_case(case, device, seconds)
    except ParityError as error:
        return {"parity_failure": str(error)}
    except Exception as error:  # such as running out of memory: the other cases still run
        return {"error": f"{type(error).__name__}: {error}"}


def run_case(case: Case, device: str, seconds: float) -> Result:
    torch.manual_seed(0)
    with measure.thread_count(case.threads):
        threads = torch.get_num_threads()
        workload = case.prepare()
        error = workload.check()
        works = {_OURS: workload.ours, **workload.baselines}
        limit = roofline.limit_of(workload, device)
        probes = {_PROBE: limit.probe.run} if limit else {}
        times = measure.interleaved(probes | works, device, seconds, _PROBE)
        peaks = {name: measure.peak_bytes(work, device) for name, work in works.items()}
    rows = [_timing(name, times[name], times[_OURS], peaks[name]) for name in works]
    facts: Result = {"name": case.name, "backend": workload.backend, "threads": threads}
    facts["parity_error"] = error
    if limit:
        counts = {"flops": workload.flops, "bytes": workload.bytes}
        facts["roofline"] = counts | limit.report(times[_OURS], times[_PROBE])
    return facts | {"rounds": len(times[_OURS]), "notes": workload.notes, "timings": rows}


def _timing(name: str, seconds: list[float], ours: list[float], peak: int | None) -> reports.Timing:
    milliseconds = [1e3 * taken for taken in seconds]
    ratios = [our / their for our, their in zip(ours, seconds, strict=True)]
    return {
        "name": name,
        "milliseconds": statistics.median(milliseconds),
        "milliseconds_spread": measure.spread(milliseconds),
        "peak_bytes": peak,
        "our_time_ratio": statistics.median(ratios),
        "our_time_ratio_spread": measure.spread(ratios),
    }
