"""What the running moments add to a layer's training step, and the scores to its inference."""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch

if not __package__:  # Run as a script: make `benchmarks` importable.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from bayes_kernels._private import Batch, distance_scores, observe
from bayes_kernels._tools.bench.measure import interleaved
from bayesian_transformer import BayesianExpectationTransformerLayer

SHAPES = [(32, 128, 128), (8, 512, 128), (8, 128, 768), (32, 24, 40)]  # B, n, d_model


def measure(batch: int, n: int, d: int, seconds: float) -> list[float]:
    """Each is a share of the time that the layer takes without it."""
    layer = BayesianExpectationTransformerLayer({"d_model": d, "n_heads": max(4, d // 64)})
    x, ones = torch.randn(batch, n, d, requires_grad=True), torch.ones(batch, n)
    tokens = Batch(layer.moments.state, layer(x)["hidden_states"], None, ones[:, 0], ones)

    def infer(scored: bool) -> Callable[[], object]:
        return torch.no_grad()(lambda: layer.eval()(x, return_uncertainty=scored))

    works = {
        "step": lambda: layer.train()(x)["hidden_states"].backward(x),
        "state": lambda: observe(tokens._replace(estimate=None, token_estimate=None)),
        "plain": infer(False),
        "scored": infer(True),
        "score": lambda: distance_scores(tokens),
    }
    times = interleaved(works, "cpu", seconds)
    rounds = [dict(zip(times, each, strict=True)) for each in zip(*times.values(), strict=True)]
    return [
        statistics.median(t["state"] / (t["step"] - t["state"]) for t in rounds),
        statistics.median(t["score"] / (t["scored"] - t["score"]) for t in rounds),
        statistics.median(t["scored"] / t["plain"] - 1 for t in rounds),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of timing for each shape")
    args = parser.parse_args(argv)
    print("| B, n, d_model | The state, in training | The scores | All of `return_uncertainty` |")
    print("|---|---|---|---|")
    for shape in SHAPES:
        shares = " | ".join(f"{share:+.1%}" for share in measure(*shape, args.seconds))
        print(f"| {', '.join(map(str, shape))} | {shares} |")


if __name__ == "__main__":
    main()
