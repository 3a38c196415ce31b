"""The commands' options. It imports nothing heavy, so that `--help` needs no extra."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, get_args

from bayesian_transformer._data.tasks import Kind

PROGRAM = "bayesian-transformer"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see --help\n")


def _within(kind: Any, fits: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            if fits(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return read


def parser() -> argparse.ArgumentParser:
    root = _Parser(prog=PROGRAM, description="Text models that know when to ask a human.")
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, does: str, *, model: bool = True, split: str | None = None) -> Any:
        """With a usual `split`, it reads data and writes something."""
        add = commands.add_parser(name, help=does, description=does).add_argument
        if model:
            add("model", metavar="MODEL", help="a folder from train")
        add("--device", help="such as cpu or cuda (default: a GPU if there is one)")
        if split:
            add("data", metavar="DATA", help="a file, a folder or a hub name")
            add("--text-column", metavar="NAME", help="if it is not found by itself")
            add("--split", metavar="NAME", help=f"of a folder or a hub set (default: {split})")
            add("--encoding", metavar="NAME", help="of a file that is not UTF-8, such as cp1252")
            add("--overwrite", action="store_true", help="replace an earlier output")
        return add

    add = command("train", "Train, calibrate and save a model.", model=False, split="train")
    add("--output", metavar="MODEL", type=Path, required=True, help="the folder to make")
    _add_label_columns(add)
    add(
        "--task",
        action="append",
        default=[],
        choices=get_args(Kind),
        help="one class, several labels or a number, for all label columns or for each in turn "
        "(default: found from the labels)",
    )
    add("--from", dest="earlier", metavar="PRETRAINED", help="an encoder, or a folder from train")
    add(
        "--max-error-rate",
        metavar="RATE",
        type=_within(float, lambda x: 0 < x < 1, "a number between 0 and 1"),
        default=0.05,
        help="allowed among the answers that need no review (default: 0.05)",
    )
    add(
        "--epochs",
        type=_within(int, lambda x: 1 <= x <= 10_000, "a whole number from 1 to 10,000"),
        help="the most (default: by the number of rows)",
    )
    add("--seed", type=_within(int, lambda x: 0 <= x < 2**32, "a whole number from 0"), default=0)
    add("--compress", action="store_true", help="store the tables in 8 bits")

    add = command("predict", "Add the model's answers to a file's rows.", split="test")
    add("--output", metavar="FILE", type=Path, required=True, help=".csv, .tsv, .jsonl or .parquet")
    add("--prefix", default="", help="for the names of the new columns")

    add = command("evaluate", "Score the model on labelled rows.", split="test")
    _add_label_columns(add)
    add("--json", metavar="FILE", type=Path, help="write the figures")
    add("--html", metavar="FILE", type=Path, help="write the report with its plots")

    add = command("serve", "Answer HTTP requests.")
    add("--host", default="127.0.0.1", help="any but loopback needs BAYESIAN_TRANSFORMER_TOKEN")
    add("--port", type=_within(int, lambda x: 0 <= x < 2**16, "a port"), default=8000)
    return root


def _add_label_columns(add: Any) -> None:
    add(
        "--label-column",
        dest="label_columns",
        action="append",
        default=[],
        metavar="NAME",
        help="if it is not found by itself. Repeat it for several tasks",
    )
