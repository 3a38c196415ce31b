"""Search the models' settings with Optuna, on validation data only.

Pass the resulting sweep_results.json to the other scripts as --recipe.
"""

import json
import sys
from pathlib import Path

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks._imdb import command
from benchmarks._imdb.data import load_corpus
from benchmarks._imdb.recipe import FAMILIES, QUICK, make_recipes, read_changes
from benchmarks._imdb.splits import make_splits
from benchmarks._imdb.sweep import sweep

SMALL = {"train_rows": 6000, "train_length": 128, "test_length": 128}


def main(argv: list[str] | None = None) -> None:
    parser = command.make_parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=FAMILIES, default=FAMILIES, help="the families to tune")
    add("--trials", type=command.count, default=8, help="for each family, earlier ones included")
    add("--full", action="store_true", help="train on all rows, not on 6,000 short ones")
    args = parser.parse_args(argv)
    args.output = command.output_folder(args)
    with command.logged(args.output):
        command.require("optuna", "sklearn")
        recipes = make_recipes(QUICK if args.quick else {} if args.full else SMALL, args.recipe)
        splits = make_splits(load_corpus(args), recipes["bayesian"])
        chosen = {family: recipes[family] for family in args.models}
        given = read_changes(args.recipe)
        result = sweep(chosen, given, splits, args.trials, args.seed, args.output, args.device)
    print(json.dumps(result["best"], indent=1))


if __name__ == "__main__":
    main()
