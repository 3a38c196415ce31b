"""Runs a command. Whatever the user can cure ends as one line, and a non-zero exit."""

import argparse
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from bayesian_transformer._cli.arguments import PROGRAM, parser

_LONGEST_MESSAGE = 600


def main(arguments: Sequence[str] | None = None) -> int:
    args = parser().parse_args(arguments)
    log, handler = logging.getLogger("bayesian_transformer"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    # As an exception, so that no temporary file is left. The server sets its own handler.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            report = _run(args)
        if report:
            encoding = sys.stdout.encoding or "utf-8"
            print(report.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        return 0
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except ModuleNotFoundError as error:
        return _fail(f'{error.name} is missing; run pip install "bayes-kernels[workflow]"')
    except (ValueError, OSError, MemoryError) as error:
        return _fail(str(error) or type(error).__name__)
    except KeyboardInterrupt:
        _fail("interrupted" + "; repeat the command to resume" * (args.command == "train"))
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
        log.removeHandler(handler)


def _fail(message: str) -> int:
    line = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in " ".join(message.split()))
    print(f"{PROGRAM}: {line[:_LONGEST_MESSAGE]}", file=sys.stderr)
    return 1


def _run(args: argparse.Namespace) -> str | None:
    """Each command imports only what it needs."""
    import transformers

    quiet: Any = transformers.logging
    quiet.set_verbosity_error()
    quiet.disable_progress_bar()
    if args.command == "serve":
        from bayesian_transformer._workflow.model import load
        from bayesian_transformer._workflow.serving import serve

        serve(lambda: load(args.model, args.device), args.host, args.port)
        return None

    from bayesian_transformer._workflow.rows import Source

    source = Source(args.data, args.split, args.encoding, args.text_column)
    common = {"overwrite": args.overwrite, "device": args.device}
    if args.command == "train":
        from bayesian_transformer._workflow.fitting import Options, train

        chosen = args.earlier, args.epochs, args.seed, args.max_error_rate, args.compress
        return train(source, args.output, Options(args.label_columns, args.task, *chosen), **common)
    if args.command == "predict":
        from bayesian_transformer._workflow.prediction import predict

        predict(args.model, source, args.output, prefix=args.prefix, **common)
        return None

    from bayesian_transformer._workflow.evaluation import evaluate

    files = {"json": args.json, "html": args.html}
    return evaluate(args.model, source, label_columns=args.label_columns, **files, **common)
