"""Fine-tune a BERT on IMDB reviews with and without `hf.convert`, and compare the two.

    python -m benchmarks.convert_imdb [--data FOLDER]

Both start from the same weights and see the same batches. An estimate is `[value, low, high]`, a
95% bootstrap interval over test reviews; it leaves out the variation between training runs.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from bayes_kernels._runtime.files import write_json
from bayesian_transformer import calibration, parameter_groups
from bayesian_transformer._common.decomposition import decompose_uncertainty
from bayesian_transformer._data.errors import DataError
from bayesian_transformer._data.tables import open_table, source_name
from bayesian_transformer.hf import convert
from benchmarks._order_statistics import estimate, resamples
from benchmarks._output import OUTPUT

Batches = list[dict[str, Tensor]]


def load_batches(args: argparse.Namespace, split: str, size: int) -> Batches:
    """`size` shuffled reviews, half of each label."""
    table = open_table(args.data, split=split)
    reviews = [row for batch in table.batches() for row in batch.to_pylist()]
    texts, labels = [x["text"] for x in reviews], np.array([int(x["label"]) for x in reviews])
    rng = np.random.default_rng(args.seed)
    halves = [rng.choice(np.flatnonzero(labels == y), size // 2, replace=False) for y in (0, 1)]
    chosen = rng.permutation(np.concatenate(halves))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    options = {"max_length": args.length, "truncation": True, "padding": True}
    batches = []
    for start in range(0, len(chosen), args.batch_size):
        rows = chosen[start : start + args.batch_size]
        plain = [texts[row].replace("<br />", " ") for row in rows]
        inputs = tokenizer(plain, return_tensors="pt", **options)
        batches.append({**inputs, "labels": torch.from_numpy(labels[rows])})
    return batches


def fine_tune(model: Any, batches: Batches, args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    groups = parameter_groups(model, lr=args.lr, bias_lr=args.bias_lr)
    optimizer, steps = torch.optim.AdamW(groups, fused=True), len(batches)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for batch in tqdm(batches, desc=type(model).__name__):
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()


@torch.no_grad()
def pass_probs(batches: Batches, logits_of: Callable[[dict[str, Tensor]], Tensor]) -> Tensor:
    """(N, k, 2), from a function that gives a batch's (B, k, 2) logits."""
    return torch.cat([logits_of(batch) for batch in tqdm(batches, "Testing")]).double().softmax(2)


def quality(passes: Tensor, labels: Tensor) -> dict[str, np.ndarray]:
    """Each metric on the test set, then on its bootstrap samples."""
    probs, uncertainty = passes.mean(1), decompose_uncertainty(passes)
    errors = probs.argmax(1) != labels
    metrics: dict[str, Callable[[Tensor], float]] = {
        "accuracy": lambda r: 1 - errors[r].double().mean().item(),
        "ece": lambda r: calibration.expected_calibration_error(probs[r], labels[r]),
        "error_auroc": lambda r: calibration.error_auroc(uncertainty["total"][r], errors[r]),
    }
    if passes.shape[1] > 1:
        spread = uncertainty["epistemic"]
        metrics["error_auroc_epistemic"] = lambda r: calibration.error_auroc(spread[r], errors[r])
    rows = torch.from_numpy(resamples(len(labels)))
    return {name: np.array([metric(r) for r in rows]) for name, metric in metrics.items()}


def disagreement(passes: Tensor) -> dict[str, float]:
    positive = passes[..., 1]
    ranges = positive.amax(1) - positive.amin(1)
    values = {
        "mean_range_of_probability": ranges.mean(),
        "largest_range_of_probability": ranges.max(),
        "share_with_split_votes": ((positive > 0.5).any(1) & (positive <= 0.5).any(1))
        .float()
        .mean(),
        "mean_epistemic": decompose_uncertainty(passes)["epistemic"].mean(),
    }
    return {"reviews": len(passes)} | {name: float(f"{x:.3g}") for name, x in values.items()}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    train, test = load_batches(args, "train", args.train), load_batches(args, "test", args.test)
    labels = torch.cat([batch["labels"] for batch in test])
    torch.manual_seed(args.seed)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(args.model)
    converted = convert(plain)
    for model in (plain, converted):
        fine_tune(model, train, args)

    single = pass_probs(test, lambda batch: plain(**batch).logits.unsqueeze(1))
    last = pass_probs(test, lambda batch: converted.passes(**batch)["logits"])
    depth, few = plain.config.num_hidden_layers, test[: args.deep_batches]
    deep = pass_probs(few, lambda batch: converted.passes(**batch, branch_layers=depth)["logits"])
    before, after = quality(single, labels), quality(last, labels)
    bias = torch.cat(
        [x.scaled_bias() for n, x in converted.named_modules() if n.endswith("averaging")]
    )
    return {
        "attention": converted.config.bayesian_attention,
        "unconverted": {name: estimate(values) for name, values in before.items()},
        "converted": {name: estimate(values) for name, values in after.items()},
        "difference": {name: estimate(after[name] - before[name]) for name in before},
        "passes": {"last_layer": disagreement(last), "every_layer": disagreement(deep)},
        "bias": {"mean_abs": bias.abs().mean().item(), "max_abs": bias.abs().max().item()},
    }


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", default="stanfordnlp/imdb", help="a hub name, or a folder of parquet files")
    add("--out", type=Path, default=OUTPUT / "convert_imdb.json")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--train", type=int, default=1600, help="training reviews, seen once")
    add("--test", type=int, default=2000, help="test reviews")
    add("--length", type=int, default=128, help="pieces kept from the start of a review")
    add("--batch-size", type=int, default=16)
    add("--deep-batches", type=int, default=10, help="test batches also branched at every layer")
    add("--lr", type=float, default=1e-4)
    add("--bias-lr", type=float, default=0.02)
    add("--seed", type=int, default=0)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        results = measure(args)
    except DataError as error:
        raise SystemExit(f"error: {error}") from error
    report = {
        "format_version": 1,
        "settings": {name: x for name, x in vars(args).items() if name not in ("data", "out")}
        | {"model": source_name(args.model)},
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        **results,
    }
    write_json(args.out, report)
    print(args.out.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
