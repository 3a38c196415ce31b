"""python -m bayes_kernels info | build | check | bench"""

import argparse
import sys

from bayes_kernels import _check, _info
from bayes_kernels._bench import command as bench


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bayes_kernels")
    commands = parser.add_subparsers(required=True, metavar="command")
    info = commands.add_parser("info", help="show the backends, and why any is missing")
    info.set_defaults(run=lambda args: _info.info())
    build = commands.add_parser("build", help="compile the kernels now, not on first use")
    build.set_defaults(run=lambda args: _info.build())
    parity = commands.add_parser("check", help="compare every backend with float64")
    _check.add_arguments(parity)
    parity.set_defaults(run=_check.run)
    timing = commands.add_parser("bench", help="check parity, then time against PyTorch")
    bench.add_arguments(timing)
    timing.set_defaults(run=bench.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
