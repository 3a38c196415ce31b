"""Fine-tune an encoder of texts and one of images, with and without `hf.convert`."""

import argparse
import hashlib
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import transformers

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._runtime.files import write_json
from bayes_kernels._tools.info import machine
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import source_name
from benchmarks._conversion import runs, tasks
from benchmarks._output import OUTPUT

_TASKS = {"reviews": tasks.reviews, "digits": tasks.digits}
_SHIFTS = [["fancyzhx/ag_news", "test"], ["cornell-movie-review-data/rotten_tomatoes", "train"]]
_SIZES = ("train", "held_out", "test", "length")


def settings(args: argparse.Namespace) -> dict[str, Any]:
    names = {key: source_name(getattr(args, key)) for key in ("data", "text_model", "image_model")}
    shifts = [f"{source_name(source)}/{split}" for source, split in args.shift]
    return names | {"shifts": shifts} | {key: getattr(args, key) for key in _SIZES}


def figures_of(name: str, task: tasks.Task, seed: int, args: argparse.Namespace) -> Any:
    digest = hashlib.sha256(json.dumps(settings(args)).encode()).hexdigest()[:8]
    path = args.output / "runs" / f"conversion-{name}-seed{seed}-{digest}.json"
    if not (args.reuse_runs and path.exists()):
        write_json(path, {"format_version": 1, "figures": runs.run(task, seed)})
    return json.loads(path.read_text("utf-8"))["figures"]


def summary(seeds: list[dict[str, dict[str, float]]]) -> dict[str, Any]:
    return {
        model: {
            key: {
                "mean": statistics.mean(values := [x[model][key] for x in seeds]),
                "by_seed": values,
            }
            for key in figures
        }
        for model, figures in seeds[0].items()
    }


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=list(_TASKS), default=list(_TASKS))
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--data", default="stanfordnlp/imdb", help="a hub name or a folder, with text and label")
    add("--shift", nargs=2, action="append", metavar=("SOURCE", "SPLIT"), help="strange texts")
    add("--text-model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--image-model", default="facebook/dinov2-small")
    add("--train", type=int, default=1600, help="rows; the digits have 640 at most")
    add("--held-out", type=int, default=300, help="rows to calibrate on, and of each shift")
    add("--test", type=int, default=2000, help="rows")
    add("--length", type=int, default=128, help="pieces kept from the start of a text")
    add("--seconds", type=float, default=40, help="of timing for each task, or 0 for none")
    add("--reuse-runs", action="store_true", help="take the seeds that --output holds already")
    add("--output", type=Path, default=OUTPUT)
    args = parser.parse_args(argv)
    for name in _SIZES:
        if getattr(args, name) < 3:
            parser.error(f"--{name.replace('_', '-')} is {getattr(args, name)}; expected 3 or more")
    args.shift = args.shift or _SHIFTS
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    report = {"format_version": 1, "settings": settings(args), "seeds": args.seeds}
    report["machine"] = machine("cpu") | {"transformers": transformers.__version__}
    for name in args.tasks:
        try:
            task = _TASKS[name](args)
        except DataError as error:
            raise SystemExit(f"error: {error}") from error
        found = summary([figures_of(name, task, seed, args) for seed in args.seeds])
        for model, figures in found.items():
            print(name, model, {key: round(x["mean"], 4) for key, x in figures.items()})
        if args.seconds > 0:
            found["time_over_source"] = runs.costs(task, args.seconds)
            print(name, found["time_over_source"])
        report[name] = found
    write_json(args.output / "conversion.json", report)


if __name__ == "__main__":
    main()
