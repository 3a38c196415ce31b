"""Train the Bayesian classifier on IMDB, and measure its accuracy and uncertainty on the test set.

Part of the training split is held out: half of it fits the temperature, half the review threshold.
"""

import argparse
import json
import platform
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayesian_transformer import hf
from benchmarks._files import write_json
from benchmarks._imdb import scoring, shift, training
from benchmarks._imdb.data import DataError, Texts, load_texts, load_tokenizer
from benchmarks.order_averaging import count

HELD_OUT = 0.12
MAX_ERROR_RATE = 0.05
REPORT = "train_imdb.json"


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", default="stanfordnlp/imdb", help="a hub name, or a folder with train and test")
    add("--tokenizer", default="google-bert/bert-base-uncased", help="a hub name or a folder")
    add(
        "--shift",
        nargs=2,
        action="append",
        default=[],
        metavar=("SOURCE", "SPLIT"),
        help="outside text to tell from the test set, such as: fancyzhx/ag_news test; repeatable",
    )
    add("--epochs", type=count, default=1)
    add("--train-length", type=count, default=512, help="tokens kept of each training text")
    add("--test-length", type=count, default=2048, help="tokens kept of each other text")
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path(__file__).parent / "results", help="results' folder")
    add("--save", type=Path, help="a folder for the trained model and its tokenizer")
    add(
        "--only-shift",
        metavar="FOLDER",
        help="do not train: redo the results' shift figures with the model that --save put here",
    )
    return parser.parse_args(argv)


def fit(texts: Texts, tokenizer: Any, args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """A model that is ready to predict, and the facts of its training."""
    train, held_out = texts.split(HELD_OUT, args.seed)
    train = train.truncated(args.train_length)
    for_temperature, for_threshold = held_out.truncated(args.test_length).split(0.5, args.seed)
    transformers.set_seed(args.seed)
    config = hf.BayesianTransformerConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        num_labels=int(texts.labels.max()) + 1,
    )
    model = hf.BayesianTransformerForSequenceClassification(config)
    start = time.process_time()
    training.train(model, train, args.epochs, args.seed)
    seconds = time.process_time() - start
    model.fit_unfamiliarity(train.ids)
    temperature = model.calibrate(for_temperature.ids, labels=for_temperature.labels)
    model.fit_review_threshold(
        for_threshold.ids, labels=for_threshold.labels, max_error_rate=MAX_ERROR_RATE
    )
    validation = scoring.figures(model.predict(for_threshold.ids), for_threshold.labels)
    print(f"On the threshold's held-out rows: {json.dumps(validation)}", file=sys.stderr)
    return model, {
        "rows": len(train.ids),
        "held_out_rows": len(held_out.ids),
        "parameters": model.num_parameters(),
        "cpu_seconds": round(seconds),
        "temperature": temperature,
        "max_error_rate": MAX_ERROR_RATE,
        "validation": validation,
    }


def run(args: argparse.Namespace) -> dict[str, Any]:
    tokenizer = load_tokenizer(args.tokenizer)
    # Read everything first, so that a wrong path does not wait for the training.
    train = load_texts(args.data, "train", tokenizer)
    test = load_texts(args.data, "test", tokenizer).truncated(args.test_length)
    outside = {
        f"{Path(source).name}/{split}": load_texts(source, split, tokenizer, "--shift").ids
        for source, split in args.shift
    }
    if args.only_shift:
        model, report = reload(args)
    else:
        model, report = train_and_score(train, test, tokenizer, args)
    shifts = {name: shift.figures(model, test.ids, ids, args.seed) for name, ids in outside.items()}
    return report | {"shift": shifts}


def reload(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    try:
        report = json.loads((args.output / REPORT).read_text(encoding="utf-8"))
        classifier = hf.BayesianTransformerForSequenceClassification
        return classifier.from_pretrained(args.only_shift, local_files_only=True), report
    except (OSError, ValueError) as error:
        raise DataError(
            f"--only-shift needs an earlier run's model and results: {error}"
        ) from error


def train_and_score(
    train: Texts, test: Texts, tokenizer: Any, args: argparse.Namespace
) -> tuple[Any, dict[str, Any]]:
    model, facts = fit(train, tokenizer, args)
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    print(f"Scoring {len(test.ids):,} test rows", file=sys.stderr)
    out = model.predict(test.ids)
    scoring.plot(out, test.labels, args.output / "train_imdb")
    return model, {
        "format_version": 1,
        "data": Path(args.data).name,
        "settings": {k: vars(args)[k] for k in ("epochs", "train_length", "test_length", "seed")},
        "machine": f"{platform.machine()}, {model.device.type}, {torch.get_num_threads()} threads",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "training": facts,
        "test": scoring.figures(out, test.labels),
    }


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        report = run(args)
    except DataError as error:
        sys.exit(f"error: {error}")
    write_json(args.output / REPORT, report)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
