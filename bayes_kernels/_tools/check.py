"""The `check` command: runs the parity cases on every backend, and prints their errors."""

import argparse
import collections
import sys
from collections.abc import Iterator
from typing import Any

import torch

from bayes_kernels._runtime import backends, proofs
from bayes_kernels._runtime.triton import is_interpreted, why_no_card
from bayes_kernels._tools import info, options, plugins
from bayes_kernels._tools.parity import shapes
from bayes_kernels._tools.parity.case import Case, judge, lacks_memory
from bayes_kernels._tools.parity.ops import CASES

FORMAT_VERSION = 1
_ROW = (
    "{op:<19} {backend:<10} {device:<7} {dtype:<9} {case:<42} {error:<8} {tolerance:<10} {remark}"
)
Row = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="check this device alone, and fail if it or a backend that it needs is missing "
        "(default: the CPU, and the GPU if there is one)",
    )
    names = [*backends.OPS, *plugins.find("checks")]
    parser.add_argument("--op", nargs="+", choices=names, default=names)
    options.add_shapes(parser, "check attention and the layer at this shape instead; repeatable")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    if args.device is not None:
        options.check_device(args.device)
        devices = [args.device]
    options.check_shapes(args)
    options.check_json(args.json)
    cases = {op: found for op in args.op if (found := _cases(op, args))}
    if not cases:
        raise ValueError(
            f"--op is {' '.join(args.op)}; with --shape, expected attention or a layer"
        )
    out, rows = sys.stderr if args.json == "-" else sys.stdout, []
    names = ("op", "backend", "device", "dtype", "case", "error", "tolerance")
    print(_ROW.format(**{name: name for name in names}, remark="").rstrip(), file=out, flush=True)
    with proofs.waived():
        for row in _rows(cases, devices):
            rows.append(row)
            print(_line(row), file=out, flush=True)
    if not args.shape:
        _remember(rows)

    no_gpu = why_no_card() if args.device is None else None
    if no_gpu:
        print(f"No GPU was checked. {no_gpu}", file=out)
    count = collections.Counter(row["outcome"] for row in rows)
    summary = f"{count['passed']} passed, {count['failed']} failed, {count['missing']} missing"
    print(f"{summary}, on {' and '.join(devices)}", file=out)
    if args.json:
        report = {"format_version": FORMAT_VERSION, "machine": info.machine(devices[-1])}
        options.write_report(args.json, report | {"no_gpu": no_gpu, "checks": rows})
    # The CUDA C++ kernels need nvcc, and Triton's do all that they do.
    needed = any(row["outcome"] == "missing" and row["backend"] != "cuda" for row in rows)
    return int(count["failed"] > 0 or (needed and args.device is not None))


def _cases(op: str, args: argparse.Namespace) -> list[Case]:
    plugin = None if op in CASES else plugins.find("checks")[op].load()
    if not args.shape:
        return CASES[op] if plugin is None else plugin.CASES
    source = shapes if op == "permuted_attention" else plugin
    sizes = getattr(torch, args.dtype), args.passes, args.radius
    return [x for shape in args.shape if source for x in source.cases(tuple(shape), *sizes)]


def _rows(cases: dict[str, list[Case]], devices: list[str]) -> Iterator[Row]:
    for op, backend, device in _targets(list(cases), devices):
        row: Row = {"op": op, "backend": backend, "device": device}
        if backend not in backends.IN_PYTORCH and (
            reason := backends.module(_owner(op), backend).why_missing()
        ):
            yield row | {"outcome": "missing", "cause": reason}
            continue
        for case in cases[op]:
            for dtype in () if backend in case.unlike else case.dtypes:
                if dtype == torch.bfloat16 and _interpreted(backend):  # it computes bf16 wrongly
                    continue
                error, tolerance, cause = judge(case, backend, device, dtype)
                found = {"dtype": str(dtype).removeprefix("torch."), "case": case.name}
                outcome = {"outcome": "failed" if cause else "passed", "cause": cause}
                yield row | found | {"error": error, "tolerance": tolerance} | outcome


def _line(row: Row) -> str:
    figures = {x: "" if row.get(x) is None else f"{row[x]:.1e}" for x in ("error", "tolerance")}
    remark = f"{row['outcome'].upper()}: {row['cause']}" if row["cause"] else ""
    return _ROW.format(**{"dtype": "", "case": ""} | row | figures, remark=remark).rstrip()


def _remember(rows: list[Row]) -> None:
    """These verdicts replace those of each op's first use on the card."""
    verdicts = collections.defaultdict(list)
    for row in rows:
        fused = row["backend"] not in backends.IN_PYTORCH and row["op"] in backends.OPS
        if fused and row["device"].startswith("cuda") and row["outcome"] != "missing":
            verdicts[row["op"].removeprefix("gumbel_"), row["backend"], row["device"]].append(row)
        if "CUDA error" in (row["cause"] or ""):  # it may have spoiled all that followed
            break
    for (op, backend, device), own in verdicts.items():
        causes = [row["cause"] for row in own if row["cause"]]
        faults = [cause for cause in causes if not lacks_memory(cause)]
        whole = {op, f"gumbel_{op}"} & CASES.keys() == {row["op"] for row in own}
        if faults or (whole and not causes):
            index = torch.device(device).index
            card = torch.cuda.current_device() if index is None else index
            proofs.remember(op, backend, card, faults[0] if faults else None)


def _targets(ops: list[str], devices: list[str]) -> Iterator[tuple[str, str, str]]:
    for device in devices:
        for op in ops:
            yield from ((op, backend, device) for backend in backends.in_pytorch(_owner(op)))
            for backend in backends.fused(_owner(op)):
                native = torch.device(device).type == backends.module(_owner(op), backend).DEVICE
                if native or _interpreted(backend):
                    yield op, backend, device


def _owner(name: str) -> str:
    """The op whose backends are tried. Another package's check takes those of attention."""
    return name if name in backends.OPS else "permuted_attention"


def _interpreted(backend: str) -> bool:
    return backend == "triton" and is_interpreted()
