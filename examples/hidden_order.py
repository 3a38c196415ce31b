"""The layer discovers a hidden token order from the task loss alone.

Every sequence is scrambled by one fixed permutation, and each token's target is its predecessor in
the true order. The model has no position embeddings, so only learned permutations can solve this.

    python examples/hidden_order.py [--plot hidden_order.png]
"""

import argparse
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayes_kernels import linear_assignment
from bayesian_transformer import BayesianExpectationTransformerLayer, parameter_groups

SYMBOLS, WIDTH = 16, 32


class Result(NamedTuple):
    accuracy: float
    in_some_pass: float  # the share of true neighbours that some pass puts side by side
    in_average_pass: float
    slots: Tensor  # (k, n): each pass's most likely slot for the tokens, in their true order
    curve: list[float]


def make_batch(size: int, true_index: Tensor) -> tuple[Tensor, Tensor]:
    """Token i of the input is token `true_index[i]` of the true sequence."""
    sequences = torch.randint(SYMBOLS, (size, len(true_index)))
    predecessors = sequences.roll(1, 1)
    predecessors[:, 0] = -100  # the first token has none, and cross_entropy ignores this label
    return sequences[:, true_index], predecessors[:, true_index]


def run(seed: int, n: int = 32, steps: int = 600, frozen: bool = False) -> Result:
    torch.manual_seed(seed)
    true_index = torch.randperm(n)
    # Two heads start peaked at offsets -1 and +1. With more, a pass may settle on offset 2.
    config = {"d_model": WIDTH, "n_heads": 2, "d_ff": WIDTH, "dropout": 0.0, "radius": 2}
    uniform = {"n_positions": n, "permutation_spread": float("inf")}
    layer = BayesianExpectationTransformerLayer(config | uniform)
    embed, head = nn.Embedding(SYMBOLS, WIDTH), nn.Linear(WIDTH, SYMBOLS)
    model = nn.ModuleList([embed, layer, head])
    generator: Any = layer.self_attn.averaging.generator
    generator.requires_grad_(not frozen)
    optimizer = torch.optim.Adam(parameter_groups(model, lr=3e-3))

    def score(size: int) -> tuple[Tensor, float]:
        tokens, targets = make_batch(size, true_index)
        predicted = head(layer(embed(tokens))["hidden_states"])
        right = (predicted.argmax(2) == targets)[targets >= 0]
        return nn.functional.cross_entropy(predicted.mT, targets), right.float().mean().item()

    curve = []
    for _ in range(steps):
        loss, accuracy = score(32)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(accuracy)

    model.eval()
    with torch.no_grad():
        accuracy = score(1000)[1]
    slots = linear_assignment(generator.scores(), maximize=True)[:, true_index.argsort()]
    adjacent = slots.diff().abs() == 1
    in_some, in_average = adjacent.any(0).float().mean().item(), adjacent.float().mean().item()
    return Result(accuracy, in_some, in_average, slots, curve)


def plot(results: dict[str, list[Result]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    curves, orders = figure.subplots(1, 2)
    for colour, (kind, runs) in zip(("C0", "C1"), results.items(), strict=True):
        for index, result in enumerate(runs):
            curves.plot(result.curve, colour, linewidth=0.8, label=None if index else kind)
    curves.set(xlabel="step", ylabel="accuracy on fresh sequences", title="One line for each seed")
    curves.legend()
    adjacent = results["learned logits"][0].slots.diff().abs() == 1
    orders.imshow(adjacent, cmap="Blues", aspect="auto", vmin=0, vmax=1.3)
    orders.set(xlabel="pair of true neighbours", ylabel="pass", title="Side by side (first seed)")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", metavar="FILE", help="write a plot (needs matplotlib)")
    args = parser.parse_args()
    results: dict[str, list[Result]] = {"learned logits": [], "frozen logits": []}
    for kind, runs in results.items():
        for seed in args.seeds:
            runs.append(result := run(seed, frozen=kind == "frozen logits"))
            print(
                f"{kind}, seed {seed}: accuracy {result.accuracy:.1%}; true neighbours adjacent in "
                f"some pass {result.in_some_pass:.1%}, in the average pass "
                f"{result.in_average_pass:.1%}",
                flush=True,
            )
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
