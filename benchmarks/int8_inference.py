"""Compare int8 inference with fp32, for a saved classifier and for a plain layer."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._runtime.files import write_json
from bayes_kernels._tools.bench.measure import interleaved
from bayes_kernels._tools.info import machine
from bayesian_transformer import BayesianExpectationTransformerLayer, hf
from bayesian_transformer._data.errors import DataError
from bayesian_transformer.calibration import expected_calibration_error
from benchmarks._imdb.data import add_data_arguments, load_corpus
from benchmarks._output import OUTPUT

LAYER_SHAPES = [(32, 128), (8, 512)]
TIMED_ROWS = 128


def to_int8(model: nn.Module) -> Any:
    """A copy with the layers' projections in int8. The small heads would gain nothing."""
    wide = ("in_proj", "out_proj", "linear1", "linear2")
    names = [name for name, _ in model.named_modules() if name.endswith(wide)]
    return quantize_dynamic(model, dict.fromkeys(names, per_channel_dynamic_qconfig))


def load_model(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        raise DataError(f"--model {folder} has no config.json; expected a saved classifier")
    try:
        return hf.BayesianTransformerForSequenceClassification.from_pretrained(folder).eval()
    except (OSError, ValueError) as error:
        raise DataError(f"cannot load --model {folder} ({error})") from error


def check_classes(config: Any, classes: list[str]) -> None:
    known = [config.id2label[index] for index in range(config.num_labels)]
    unnamed = known == [f"LABEL_{index}" for index in range(len(classes))]
    if known != classes and not unnamed:
        raise DataError(f"--data has the classes {classes}; --model has {known}")


def speed(works: dict[str, Callable[[], object]], seconds: float) -> dict[str, Any]:
    times = interleaved(works, "cpu", seconds)
    ratios = [a / b for a, b in zip(times["int8"], times["fp32"], strict=True)]
    return {
        "milliseconds": {name: round(1e3 * statistics.median(t), 2) for name, t in times.items()},
        "int8_over_fp32": round(statistics.median(ratios), 3),
    }


def quality(models: dict[str, Any], ids: list[Tensor], labels: Tensor) -> dict[str, Any]:
    results = {name: model.predict(ids) for name, model in models.items()}
    probs = {name: result["probs"] for name, result in results.items()}
    totals = [result["uncertainty"]["total"] for result in results.values()]
    return {
        "accuracy": {name: share(p.argmax(1) == labels) for name, p in probs.items()},
        "calibration_error": {
            name: float(expected_calibration_error(p, labels)) for name, p in probs.items()
        },
        "agreement": share(probs["fp32"].argmax(1) == probs["int8"].argmax(1)),
        "largest_probability_change": (probs["fp32"] - probs["int8"]).abs().max().item(),
        "mean_uncertainty_change": (totals[0] - totals[1]).abs().mean().item(),
    }


def share(flags: Tensor) -> float:
    return flags.double().mean().item()


@torch.no_grad()
def plain_layer(config: Any, batch: int, n: int, seconds: float) -> dict[str, Any]:
    """A whole layer of the classifier's size, with new weights: its own last one ends early."""
    layer = BayesianExpectationTransformerLayer(config).eval()
    x = torch.randn(batch, n, config.d_model)
    layers = {"fp32": layer, "int8": to_int8(layer)}
    exact, rounded = (one(x)["hidden_states"] for one in layers.values())
    works: dict[str, Callable[[], object]] = {
        name: partial(one, x, return_uncertainty=True) for name, one in layers.items()
    }
    error = ((rounded - exact).norm() / exact.norm()).item()
    return {"batch": batch, "n": n, "relative_error": error} | speed(works, seconds)


def run(args: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    model = load_model(args.model)
    args.tokenizer = args.tokenizer or str(args.model)
    corpus = load_corpus(args)
    check_classes(model.config, corpus.classes)
    test = corpus.test.subset(args.rows or len(corpus.test), seed=0).truncated(args.test_length)
    timed = test.subset(TIMED_ROWS, seed=0).ids
    models = {"fp32": model, "int8": to_int8(model)}
    works: dict[str, Callable[[], object]] = {
        name: partial(one.predict, timed) for name, one in models.items()
    }
    config = model.layers[0].config
    return {
        "format_version": 1,
        "machine": machine("cpu") | {"int8 engine": torch.backends.quantized.engine},
        "data": {"name": corpus.name, "fingerprint": corpus.fingerprint, "rows": len(test)},
        "quality": quality(models, test.ids, test.labels),
        "predict": {"rows": len(timed)} | speed(works, args.seconds),
        "layer": [plain_layer(config, *shape, args.seconds) for shape in LAYER_SHAPES],
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, required=True, help="a folder with a classifier and its tokenizer")
    add("--rows", type=int, help="score a stratified sample of this size (default: every row)")
    add("--test-length", type=int, default=2048, help="tokens kept of each text")
    add("--seconds", type=float, default=4, help="of timing for each case")
    add("--output", type=Path, default=OUTPUT)
    add_data_arguments(parser)
    parser.set_defaults(tokenizer=None)  # the model's own
    args = parser.parse_args(argv)
    for flag, count in (("--rows", args.rows), ("--test-length", args.test_length)):
        if count is not None and count < 1:
            parser.error(f"{flag} is {count}; expected 1 or more")
    if not 0 <= args.seconds < float("inf"):
        parser.error(f"--seconds is {args.seconds}; expected a finite time of 0 or more")
    try:
        report = run(args)
    except DataError as error:
        parser.error(str(error))
    write_json(args.output / "int8_inference.json", report)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
