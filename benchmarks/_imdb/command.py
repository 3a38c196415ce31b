"""What the scripts share: options, the log, and errors."""

import argparse
import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import source_name
from benchmarks._imdb.data import add_data_arguments
from benchmarks._output import OUTPUT


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--seed", type=whole_number, default=0, help="the seed, or the first of several")
    add("--output", type=Path, help="a folder; a killed run resumes from it")
    add("--device", type=_device, default="cpu", help="such as cpu, cuda or cuda:1")
    add("--quick", action="store_true", help="a few thousand short texts: a check, not a result")
    add("--recipe", type=Path, help="a JSON file of settings to change, or a sweep's result")
    add_data_arguments(parser)
    return parser


def output_folder(args: argparse.Namespace) -> Path:
    """By default each data set has its own, and so have its quick runs."""
    name = Path(source_name(args.data)).name + "-quick" * args.quick
    return OUTPUT / name if args.output is None else args.output


def whole_number(text: str, least: int = 0) -> int:
    if not text.isdecimal() or not least <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {least} to 2^31 - 1")
    return int(text)


def count(text: str) -> int:
    return whole_number(text, 1)


def _device(text: str) -> str:
    try:
        device = torch.device(text)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {reason}") from error
    return str(device)


@contextlib.contextmanager
def logged(output: Path) -> Iterator[None]:
    """Progress goes to the terminal and to training.log. A curable error ends the program."""
    # The first two report progress. The readers' log has only its warnings shown.
    logs = [logging.getLogger(name) for name in ("imdb", "bayesian_transformer", __package__)]
    try:
        output.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(output / "training.log", encoding="utf-8")
    except OSError as error:
        sys.exit(f"error: cannot write to --output {output}: {error}")
    handlers = (logging.StreamHandler(), file)
    for log in logs[:2]:
        log.setLevel(logging.INFO)
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        for log in logs:
            log.addHandler(handler)
    try:
        yield
    except DataError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f'error: {error}. In the checkout, run: pip install ".[imdb]"')
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes from the last finished epoch.")
    finally:
        for handler in handlers:
            for log in logs:
                log.removeHandler(handler)
            handler.close()


def require(*modules: str) -> None:
    """Fails now, and not after the training."""
    for module in modules:
        importlib.import_module(module)
