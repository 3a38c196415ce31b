"""The options that several commands share."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import torch

from bayes_kernels._runtime.files import write_json
from bayes_kernels._runtime.triton import why_no_card

DTYPES = ("float32", "bfloat16", "float16")


def check_device(wanted: str) -> None:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda"] if gpus else []), *gpus]
    if wanted not in known:
        why = f". {why_no_card()}" if wanted.startswith("cuda") and why_no_card() else ""
        raise ValueError(f"--device is {wanted!r}; this machine has {', '.join(known)}{why}")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="JSON to a file, or to standard output"
    )


def check_json(target: str | None) -> None:
    if target is not None and target != "-":
        check_output("--json", target)


def check_output(flag: str, target: str) -> None:
    path = Path(target)
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{flag} is {target!r}; expected a file in a writable folder")


def write_report(target: str, report: dict[str, Any]) -> None:
    if target == "-":
        print(json.dumps(report, indent=1))
    else:
        write_json(Path(target), report)


def add_shapes(parser: argparse.ArgumentParser, meaning: str) -> None:
    add = parser.add_argument
    add("--shape", nargs=4, type=int, action="append", metavar=("B", "H", "N", "D"), help=meaning)
    add("--dtype", choices=DTYPES, default="bfloat16", help="of those shapes (default: bfloat16)")
    add("--passes", type=int, default=5, help="their number of permutations, k (default: 5)")
    add("--radius", type=int, default=8, help="their reach of the position bias, R (default: 8)")


def check_shapes(args: argparse.Namespace) -> None:
    for shape in args.shape or ():
        if min(shape) < 1:
            raise ValueError(
                f"--shape is {shape}; expected batch, heads, tokens and head size from 1"
            )
    if args.passes < 1 or args.radius < 0:
        raise ValueError(
            f"--passes is {args.passes} and --radius {args.radius}; expected at least 1 and 0"
        )
