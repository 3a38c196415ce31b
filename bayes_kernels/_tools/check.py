"""The `check` command: runs the parity cases on every backend, and prints their errors."""

import argparse
import os
from collections.abc import Iterator

import torch

from bayes_kernels._runtime import backends
from bayes_kernels._tools import plugins
from bayes_kernels._tools.bench.case import ParityError, parity_error
from bayes_kernels._tools.check_cases import CASES, Case

_ROW = "{:<19} {:<10} {:<7} {:<9} {:<36} {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="check this device alone, and fail if it or one of its backends is missing "
        "(default: the CPU, and the GPU if there is one)",
    )
    names = [*backends.OPS, *plugins.find("checks")]
    parser.add_argument("--op", nargs="+", choices=names, default=names)


def run(args: argparse.Namespace) -> int:
    devices = _devices(args.device)
    print(_ROW.format("op", "backend", "device", "dtype", "case", "error"), flush=True)
    passed = failed = missing = 0
    for op, backend, device in _targets(args.op, devices):
        if backend not in backends.IN_PYTORCH and (
            reason := backends.module(_owner(op), backend).why_missing()
        ):
            print(_ROW.format(op, backend, device, "", "", f"MISSING: {reason}"), flush=True)
            missing += 1
            continue
        for case, dtype in _cases(op, backend, device):
            ok, verdict = _compare(case, backend, device, dtype)
            name = str(dtype).removeprefix("torch.")
            print(_ROW.format(op, backend, device, name, case.name, verdict), flush=True)
            passed, failed = passed + ok, failed + (not ok)
    print(f"{passed} passed, {failed} failed, {missing} missing, on {' and '.join(devices)}")
    return int(failed > 0 or (missing > 0 and args.device is not None))


def _devices(wanted: str | None) -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    usual = ["cpu", "cuda"] if gpus else ["cpu"]
    if wanted is None:
        return usual
    if wanted not in usual + gpus:
        raise ValueError(f"--device is {wanted!r}; this machine has {', '.join(usual + gpus)}")
    return [wanted]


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
    return backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def _cases(op: str, backend: str, device: str) -> Iterator[tuple[Case, torch.dtype]]:
    for case in CASES[op] if op in CASES else plugins.find("checks")[op].load():
        for dtype in () if backend in case.unlike else case.dtypes:
            if dtype != torch.bfloat16 or not _interpreted(backend):  # it computes bf16 wrongly
                yield case, dtype


def _compare(case: Case, backend: str, device: str, dtype: torch.dtype) -> tuple[bool, str]:
    try:
        error = parity_error(*case.results(backend, device, dtype), dtype)
    except ParityError as failure:
        return False, f"FAILED: {failure}"
    except Exception as crash:  # one backend's fault must not hide the state of the others
        return False, f"FAILED: {type(crash).__name__}: {crash}"
    return True, f"{error:.1e}"
