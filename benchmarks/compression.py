"""The size, accuracy and speed of a saved classifier, before and after `hf.compress`."""

import argparse
import copy
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._runtime.files import write_json
from bayes_kernels._tools.bench.measure import interleaved
from bayes_kernels._tools.info import machine
from bayesian_transformer import hf
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._workflow.model import is_from_scratch, load_network
from bayesian_transformer.calibration import expected_calibration_error
from benchmarks._imdb.data import add_data_arguments, load_corpus
from benchmarks._output import OUTPUT

_TIMED_ROWS, _LONGEST = 128, 2048


def megabytes(model: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        on_disk = sum(path.stat().st_size for path in Path(folder).iterdir())
    in_memory = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    return {"mb_on_disk": on_disk / 1e6, "mb_in_memory": in_memory / 1e6}


def run(args: argparse.Namespace) -> dict[str, Any]:
    full = load_network(args.model)
    if not is_from_scratch(full):
        raise DataError(f"--model holds a {type(full).__name__}; expected a model from scratch")
    args.tokenizer = args.tokenizer or args.model
    corpus = load_corpus(args)
    known = [full.config.id2label[index] for index in range(full.config.num_labels)]
    if known != corpus.classes:
        raise DataError(f"--data has the classes {corpus.classes}; --model has {known}")
    models = {"full": full, "compressed": hf.compress(copy.deepcopy(full), corpus.train.ids)}
    test = corpus.test.truncated(_LONGEST)
    probs = {name: model.predict(test.ids)["probs"] for name, model in models.items()}
    timed = test.subset(_TIMED_ROWS, seed=0).ids
    works: dict[str, Callable[[], object]] = {
        name: partial(model.predict, timed) for name, model in models.items()
    }
    times = interleaved(works, "cpu", args.seconds)
    ratios = [a / b for a, b in zip(times["compressed"], times["full"], strict=True)]
    agreed = probs["full"].argmax(1) == probs["compressed"].argmax(1)
    return {
        "format_version": 1,
        "machine": machine("cpu"),
        "data": {"name": corpus.name, "fingerprint": corpus.fingerprint, "rows": len(test)},
        **{
            name: megabytes(models[name])
            | {
                "accuracy": (x.argmax(1) == test.labels).double().mean().item(),
                "calibration_error": float(expected_calibration_error(x, test.labels)),
            }
            for name, x in probs.items()
        },
        "agreement": agreed.double().mean().item(),
        "predict_time_ratio": statistics.median(ratios),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder with a classifier and its tokenizer")
    add("--seconds", type=float, default=4, help="of timing")
    add("--output", type=Path, default=OUTPUT)
    add_data_arguments(parser)
    parser.set_defaults(tokenizer=None)  # the model's own
    args = parser.parse_args(argv)
    if not 0 <= args.seconds < float("inf"):
        parser.error(f"--seconds is {args.seconds}; expected a finite time of 0 or more")
    try:
        report = run(args)
    except ValueError as error:
        parser.error(str(error))
    write_json(args.output / "compression.json", report)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
