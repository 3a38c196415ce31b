"""The time and memory of `train` and `predict` on many short rows."""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayesian_transformer import load
from bayesian_transformer._data import columns
from bayesian_transformer._workflow.rows import Source

_OWN_ROWS = 30_000


def write_rows(source: str, path: Path, count: int) -> list[str]:
    """Runs of 10 to 25 words from the source's texts, with their labels. Returns the first few."""
    rng, table, first = random.Random(count), Source(source).open("test"), []
    rows = [
        (text.split(), label)
        for batch in table.batches()
        for text, label in zip(
            columns.texts(batch, "text"), batch["label"].to_pylist(), strict=True
        )
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for number in range(count):
            (words, label), size = rng.choice(rows), rng.randint(10, 25)
            start = rng.randint(0, max(len(words) - size, 0))
            writer.writerow([number, text := " ".join(words[start : start + size]), label])
            if number < _OWN_ROWS:
                first.append(text)
    return first


def command(*arguments: object) -> tuple[float, float]:
    """Its seconds, start-up included, and its peak resident MB. That needs Linux."""
    start, peak = time.perf_counter(), 0.0
    process = subprocess.Popen([sys.executable, "-m", "bayesian_transformer", *map(str, arguments)])
    # Not `ru_maxrss`, which a child inherits from this process.
    status = Path(f"/proc/{process.pid}/status")
    while process.poll() is None:
        marks = [x.split()[1] for x in status.read_text().splitlines() if x.startswith("VmHWM")]
        peak = max([peak, *(int(x) * 1024 / 1e6 for x in marks)])
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - start, peak


def own_rates(folder: Path, texts: list[str]) -> tuple[float, float]:
    """Rows a second in memory: from strings, and from token ids."""
    model = load(folder)
    ids = model.ids(texts)
    model.predict(texts[:1000])
    start = time.perf_counter()
    model.predict(texts)
    middle = time.perf_counter()
    model.model.predict(ids)
    return len(texts) / (middle - start), len(texts) / (time.perf_counter() - middle)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="fancyzhx/ag_news", help="with `text` and `label`")
    parser.add_argument("--train-rows", type=int, default=250_000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--predict-rows", type=int, nargs="+", default=[250_000, 1_000_000])
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        data, model, out = (Path(scratch, x) for x in ("rows.csv", "model", "answers.csv"))
        write_rows(args.data, data, args.train_rows)
        seconds, peak = command("train", data, "--output", model, "--epochs", args.epochs)
        print(f"train, {args.train_rows:,} rows: {seconds:.0f} s, {peak:.0f} MB", flush=True)
        for count in args.predict_rows:
            texts = write_rows(args.data, data, count)
            before = own_rates(model, texts)
            seconds, peak = command("predict", model, data, "--output", out)
            rates = zip(before, own_rates(model, texts), strict=True)
            of_strings, of_ids = (2 * count / seconds / (a + b) for a, b in rates)
            print(
                f"predict, {count:,} rows: {seconds:.0f} s, {peak:.0f} MB; {of_strings:.0%} of the "
                f"model's rate on strings, and {of_ids:.0%} of its rate on token ids",
                flush=True,
            )
            os.remove(out)


if __name__ == "__main__":
    main()
