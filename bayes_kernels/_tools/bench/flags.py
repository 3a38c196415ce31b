"""The command's options, all checked before any work."""

import argparse
import importlib.util
import itertools
from pathlib import Path
from typing import NamedTuple

import torch

from bayes_kernels._runtime.limits import COUNTS, MATRICES, SIDE
from bayes_kernels._tools import options
from bayes_kernels._tools.bench import SUITES, suite_names, swept_cases
from bayes_kernels._tools.bench.case import Case, Settings


class _Size(NamedTuple):
    meaning: str
    most: int
    least: int = 1


# Where several vary, the first is a sweep's axis.
_SIZES = {
    "n": _Size("sequence length, or matrix size (default: each suite's own)", SIDE),
    "batch": _Size("batch size, or number of matrices (default: each suite's own)", MATRICES),
    "heads": _Size("attention heads", COUNTS["d_model"]),
    "head_size": _Size("size of each head; d_model is this times the heads", COUNTS["d_model"]),
    "d_ff": _Size("width of a layer's feed-forward half (default: 4 * d_model)", COUNTS["d_ff"]),
    "passes": _Size("number of permutations, k", COUNTS["k_permutations"]),
    "radius": _Size("reach of the position bias, R", COUNTS["radius"], least=0),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite",
        nargs="+",
        choices=suite_names(),
        default=SUITES,
        help=f"the cases to run (default: {' '.join(SUITES)})",
    )
    sizes = parser.add_argument_group("sizes", "Several values make a sweep, as in --n 32 64 128.")
    for name, (meaning, *_) in _SIZES.items():
        default = getattr(Settings, name)
        text = meaning if default is None else f"{meaning} (default: {default})"
        sizes.add_argument(_flag(name), type=int, nargs="+", default=[default], help=text)
    add("--dtype", choices=options.DTYPES, default="float32")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seconds", type=float, default=1.5, help="least time for each case")
    options.add_json(parser)
    add("--compare", metavar="OLD.json", help="show what has changed since that report")
    add("--plot", metavar="FILE.png", help="draw the sweep; needs matplotlib")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check(args: argparse.Namespace) -> None:
    for name, values in _sizes(args).items():
        _, most, least = _SIZES[name]
        for value in values:
            if value is not None and not least <= value <= most:
                raise ValueError(f"{_flag(name)} is {value}; expected {least} to {most:,}")
    options.check_device(args.device)
    if not 0 <= args.seconds < float("inf"):
        raise ValueError(f"--seconds is {args.seconds}; expected a finite time of 0 or more")
    options.check_json(args.json)
    if args.plot is not None:
        _check_plot(args)


def _check_plot(args: argparse.Namespace) -> None:
    if Path(args.plot).suffix.lower() != ".png":
        raise ValueError(f"--plot is {args.plot!r}; expected a name that ends in .png")
    options.check_output("--plot", args.plot)
    if not swept(args):
        raise ValueError("--plot is for a sweep; give a size several values, as in --n 32 64 128")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib, the `plot` extra: run `pip install matplotlib`")


def _sizes(args: argparse.Namespace) -> dict[str, list[int]]:
    """Each in rising order. A size that is left to the suites is [None]."""
    return {name: sorted(set(getattr(args, name))) for name in _SIZES}


def swept(args: argparse.Namespace) -> list[str]:
    return [name for name, values in _sizes(args).items() if len(values) > 1]


def settings(args: argparse.Namespace) -> dict[str, object]:
    """As a report holds them: a size is a list only if it is swept."""
    sizes = {name: x if len(x) > 1 else x[0] for name, x in _sizes(args).items()}
    return {"device": args.device, "dtype": args.dtype, **sizes}


def cases(args: argparse.Namespace) -> list[Case]:
    """For every combination of the sizes."""
    sizes = _sizes(args)
    points = [
        Settings(args.device, getattr(torch, args.dtype), **dict(zip(sizes, values, strict=True)))
        for values in itertools.product(*sizes.values())
    ]
    found = swept_cases(points, args.suite)
    for name in swept(args):
        if not set(sizes[name]) <= {case.sizes.get(name) for case in found}:
            raise ValueError(
                f"{_flag(name)} is {sizes[name]}, but no case of --suite {' '.join(args.suite)} "
                "depends on it; expected one value, or another suite"
            )
    return found
