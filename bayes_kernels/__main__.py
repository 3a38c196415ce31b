"""python -m bayes_kernels info | build | check | tune | bench"""

import argparse
import sys

from bayes_kernels._tools import check, info, tune
from bayes_kernels._tools.bench import command as bench
from bayes_kernels._tools.bench import flags as bench_flags


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bayes_kernels")
    commands = parser.add_subparsers(required=True, metavar="command")
    facts = commands.add_parser("info", help="show the backends, and why any is missing")
    facts.set_defaults(run=lambda args: info.info())
    build = commands.add_parser("build", help="compile the kernels now, not on first use")
    build.set_defaults(run=lambda args: info.build_all())
    parity = commands.add_parser("check", help="compare every backend with float64")
    check.add_arguments(parity)
    parity.set_defaults(run=check.run)
    tuner = commands.add_parser("tune", help="find the Triton kernels' best tiles on this card")
    tune.add_arguments(tuner)
    tuner.set_defaults(run=tune.run)
    timing = commands.add_parser("bench", help="check parity, then time against PyTorch")
    bench_flags.add_arguments(timing)
    timing.set_defaults(run=bench.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
