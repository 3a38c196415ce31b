"""Train the Bayesian classifier and its baselines with one seed, and compare them on a test set."""

import sys
from pathlib import Path

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks._imdb import experiment


def main(argv: list[str] | None = None) -> None:
    experiment.run(experiment.make_parser(__doc__).parse_args(argv), runs=1)


if __name__ == "__main__":
    main()
