"""Measure order averaging on few-shot sentiment with a frozen language model.

quality: the spread that order causes against k, and accuracy, NLL and ECE at k = 1, 5 and 20.
speed:   batched scoring against loops.
plot:    redraw the plot from the saved quality results.
"""

import argparse
import json
import math
import platform
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._runtime.files import write_json
from bayesian_transformer._data.tables import source_name
from bayesian_transformer.order_averaging import average_over_orders
from benchmarks import _order_statistics as stats
from benchmarks._output import OUTPUT

ANSWERS = [" negative", " positive"]
LONG_ANSWERS = [" very negative", " somewhat negative", " fairly positive", " really positive"]
INSTRUCTION = (
    "Below are sentences from film reviews. After each one comes the sentiment that the critic "
    "expresses about the film, from very negative to really positive.\n\n"
)
MAX_DEMONSTRATION_CHARS = 60  # Short demonstrations make it affordable to score every order.
Reviews = list[list[str]]  # The negative texts, then the positive ones.


def load_reviews(source: str) -> Reviews:
    """Shuffled texts by label, from the `train` split of a hub data set, a folder or a file."""
    from datasets import load_dataset

    path = Path(source)
    if path.is_file():
        data = load_dataset(str(path.parent), data_files=path.name, split="train")
    else:
        data = load_dataset(source, split="train")
    if not {"text", "label"} <= set(data.column_names):
        raise ValueError(f"--data must have the columns text and label, got {data.column_names}")
    labels = dict(zip(data["text"], data["label"], strict=True))
    if set(labels.values()) != {0, 1}:
        raise ValueError(f"--data must have the labels 0 and 1, got {set(labels.values())}")
    texts = random.Random(0).sample(list(labels), len(labels))
    return [[text for text in texts if labels[text] == label] for label in (0, 1)]


def make_tasks(reviews: Reviews, count: int, shots: int) -> list[dict[str, Any]]:
    """Task i asks about a review with label i % 2, after demonstrations drawn for it alone."""
    rng = random.Random(shots)
    held_out = (count + 1) // 2
    pools = [[t for t in ts[held_out:] if len(t) <= MAX_DEMONSTRATION_CHARS] for ts in reviews]
    if min(map(len, pools)) < shots:
        raise ValueError(
            f"--data must have, per label, {held_out} queries and {shots} more texts of at most "
            f"{MAX_DEMONSTRATION_CHARS} characters, got {min(map(len, pools))} such texts"
        )
    tasks = []
    for i in range(count):
        drawn, first = [rng.sample(pool, shots) for pool in pools], rng.randrange(2)
        labels = [(first + shot) % 2 for shot in range(shots)]
        items = [f"Review: {drawn[y].pop()}\nSentiment:{ANSWERS[y]}" for y in labels]
        query = f"Review: {reviews[i % 2][i // 2]}\nSentiment:"
        tasks.append({"items": items, "query": query, "candidates": ANSWERS})
    return tasks


def score_every_order(
    model: Any, tokenizer: Any, reviews: Reviews, count: int, shots: int
) -> np.ndarray:
    """(tasks, orders) P(positive). Any design's average can then be looked up, for any seed."""
    k = math.factorial(shots)
    tasks = tqdm(make_tasks(reviews, count, shots), desc=f"{shots} shots, {k} orders")
    results = [average_over_orders(model, tokenizer, **task, k=k) for task in tasks]
    return torch.stack([result.per_order[:, 1] for result in results]).double().numpy()


def measure_quality(
    model: Any, tokenizer: Any, reviews: Reviews, args: argparse.Namespace
) -> dict[str, Any]:
    four = score_every_order(model, tokenizer, reviews, args.queries, shots=4)
    five = score_every_order(model, tokenizer, reviews, args.spread_queries, shots=5)
    return {
        "spread": [stats.spread(five, shots=5), stats.spread(four, shots=4)],
        "sentiment": stats.sentiment(four, np.arange(args.queries) % 2, shots=4),
    }


@torch.no_grad()
def loop(
    model: Any, tokenizer: Any, prompts: list[str], candidates: list[str], per_candidate: bool
) -> torch.Tensor:
    """The baselines: one prompt at a time, with logits only where they are needed.

    Without `per_candidate`, candidates must be single tokens, and one pass scores them all.
    """
    answers = [tokenizer(text, add_special_tokens=False).input_ids for text in candidates]
    scores = torch.empty(len(prompts), len(answers))

    def log_probs(tokens: list[int], keep: int) -> torch.Tensor:
        output = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=keep)
        return output.logits[0].log_softmax(-1)

    for row, prompt in enumerate(tokenizer(prompts).input_ids):
        if not per_candidate:
            scores[row] = log_probs(prompt, 1)[0, [token for (token,) in answers]]
            continue
        for column, answer in enumerate(answers):
            steps = log_probs(prompt + answer[:-1], len(answer))
            scores[row, column] = steps[range(len(answer)), answer].sum()
    return scores.softmax(-1)


def compare_speed(model: Any, tokenizer: Any, task: dict[str, Any], repeats: int) -> dict[str, Any]:
    batched = partial(average_over_orders, model, tokenizer, **task)
    expected = batched()  # Also the warm-up.
    prompts = [
        task["prefix"] + "\n".join([*(task["items"][i] for i in order), task["query"]])
        for order in expected.orders
    ]
    baseline = partial(loop, model, tokenizer, prompts, task["candidates"])
    runs: dict[str, Callable[[], torch.Tensor]] = {
        "batched": lambda: batched().per_order,
        "loop_over_orders_and_candidates": partial(baseline, per_candidate=True),
    }
    if all(len(tokenizer.tokenize(text)) == 1 for text in task["candidates"]):
        runs["loop_over_orders"] = partial(baseline, per_candidate=False)
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    error = 0.0
    for name in list(runs) * repeats:
        start = time.perf_counter()
        probs = runs[name]()
        seconds[name].append(time.perf_counter() - start)
        error = max(error, (probs - expected.per_order).abs().max().item())
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return {
        "k": task["k"],
        "candidates": task["candidates"],
        "prefix_tokens": len(tokenizer.tokenize(task["prefix"])),
        "prompt_tokens": len(tokenizer.tokenize(prompts[0])),
        "seconds": {name: [round(t, 3) for t in times] for name, times in seconds.items()},
        "relative_time": {name: round(t / medians["batched"], 2) for name, t in medians.items()},
        "largest_difference": error,
    }


def measure_speed(
    model: Any, tokenizer: Any, reviews: Reviews, args: argparse.Namespace
) -> dict[str, Any]:
    (task,) = make_tasks(reviews, 1, shots=4)
    cases = [
        {**task, "k": 10, "prefix": ""},
        {**task, "k": 5, "prefix": INSTRUCTION, "candidates": LONG_ANSWERS},
    ]
    return {"cases": [compare_speed(model, tokenizer, case, args.repeats) for case in cases]}


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", choices=["quality", "speed", "plot"], help="run one part (default: all)")
    add("--model", default="openai-community/gpt2", help="a hub name or a folder")
    add("--data", default="cornell-movie-review-data/rotten_tomatoes", help="a hub name or a path")
    add("--queries", type=count, default=80, help="queries with 4 demonstrations; even")
    add("--spread-queries", type=count, default=6, help="queries with 5 demonstrations")
    add("--repeats", type=count, default=3, help="timings of each method")
    add("--out", type=Path, default=OUTPUT, help="the results' folder")
    args = parser.parse_args(argv)
    if args.queries % 2:
        parser.error(f"--queries must be even, for a balanced sample, got {args.queries}")
    return args


def run(measure: Callable[..., dict[str, Any]], args: argparse.Namespace, path: Path) -> None:
    import transformers

    start = time.perf_counter()
    reviews = load_reviews(args.data)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    results = measure(model, tokenizer, reviews, args)
    report = {
        "format_version": 1,
        "model": source_name(args.model),
        "data": source_name(args.data),
        "machine": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "wall_seconds": round(time.perf_counter() - start),
        **results,
    }
    write_json(path, report)
    print(json.dumps(report))


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    quality = args.out / "order_averaging.json"
    if args.only in (None, "quality"):
        run(measure_quality, args, quality)
    if args.only != "speed":
        stats.plot(json.loads(quality.read_text(encoding="utf-8")), quality.with_suffix(".png"))
    if args.only in (None, "speed"):
        run(measure_speed, args, args.out / "order_averaging_speed.json")


if __name__ == "__main__":
    main()
