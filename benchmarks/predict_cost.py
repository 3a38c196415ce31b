"""Time the classifier's `predict` against five MC-dropout passes through a standard model."""

import argparse
import json
import platform
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._runtime.files import write_json
from bayes_kernels._tools.bench.measure import interleaved
from bayesian_transformer import hf
from benchmarks._output import OUTPUT

SHAPES = [(32, 128), (8, 512)]


class Standard(nn.Module):
    """The classifier's architecture with plain attention: it too ends at the pooled features."""

    def __init__(self, config: Any, dropout: float, attention_dropout: float) -> None:
        super().__init__()
        d, self.heads, self.attention_dropout = config.d_model, config.n_heads, attention_dropout
        self.words, self.norm = nn.Embedding(config.vocab_size, d), nn.LayerNorm(d)
        self.in_proj, self.out_proj = nn.Linear(d, 3 * d), nn.Linear(d, d)
        self.features, self.head = nn.Linear(d, config.d_ff), nn.Linear(config.d_ff, 2)
        self.dropout = nn.Dropout(dropout)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids)
        parts = self.in_proj(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = parts
        attended = nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.attention_dropout
        )
        x = self.norm(x + self.dropout(self.out_proj(attended.transpose(1, 2).flatten(2))))
        return self.head(self.dropout(self.features(x).amax(1).relu()))


@torch.no_grad()
def five_passes(model: nn.Module, ids: Tensor) -> Tensor:
    """In pieces of the size that `predict` uses, which stay in cache."""
    pieces = ids.split(max(2048 // ids.shape[1], 1))
    return torch.cat([torch.stack([model(x).softmax(1) for _ in range(5)]).mean(0) for x in pieces])


def measure(batch: int, n: int, seconds: float) -> dict[str, Any]:
    config = hf.BayesianTransformerConfig()
    model = hf.BayesianTransformerForSequenceClassification(config).eval()
    ids = torch.randint(config.vocab_size, (batch, n))
    model.fit_unfamiliarity(ids)
    baselines = {
        "mc_dropout": Standard(config, config.dropout, config.dropout),
        "mc_dropout_not_in_attention": Standard(config, config.dropout, 0.0),
        "five_passes_without_dropout": Standard(config, 0.0, 0.0),
    }
    works = {name: partial(five_passes, other, ids) for name, other in baselines.items()}
    times = interleaved({"predict": partial(model.predict, ids), **works}, "cpu", seconds)
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {
        "batch": batch,
        "n": n,
        "milliseconds": {name: round(1e3 * t, 1) for name, t in medians.items()},
        "predict_over": {name: round(medians["predict"] / medians[name], 3) for name in baselines},
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of timing for each shape")
    parser.add_argument("--output", type=Path, default=OUTPUT)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    report = {
        "format_version": 1,
        "machine": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "versions": {"torch": torch.__version__},
        "cases": [measure(*shape, args.seconds) for shape in SHAPES],
    }
    write_json(args.output / "predict_cost.json", report)
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
