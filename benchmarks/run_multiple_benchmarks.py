"""The comparison over several seeds, with means, intervals and paired tests."""

import sys
from pathlib import Path

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks._imdb import command, experiment


def main(argv: list[str] | None = None) -> None:
    parser = experiment.make_parser(__doc__)
    parser.add_argument("--runs", type=command.count, default=5, help="seeds, from --seed on")
    args = parser.parse_args(argv)
    experiment.run(args, args.runs)


if __name__ == "__main__":
    main()
