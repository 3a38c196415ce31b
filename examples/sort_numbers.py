"""Learn to sort numbers with a Sinkhorn network (Mena et al., 2018).

Each number, on its own, scores every slot. Training moves the numbers by soft permutations drawn
from those scores, and asks only that the result be near the sorted sequence. Testing moves fresh
numbers by the exact matching.

    python examples/sort_numbers.py --plot sort_numbers.png
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from bayes_kernels import gumbel_sinkhorn, linear_assignment, sinkhorn


class Sorter(nn.Module):
    """Numbers (B, n) from 0 to 1, to scores (B, n, n) for putting number i in slot j.

    It is linear, so each slot has a slope, and the matching sorts exactly when the slopes increase
    from slot to slot. They start in random order. A second layer lets Adam grow them all together.
    """

    def __init__(self, n: int, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(1, width, bias=False), nn.Linear(width, n, bias=False)
        )

    def forward(self, numbers: Tensor) -> Tensor:
        return self.layers(2 * numbers.unsqueeze(-1) - 1)


def train(n: int, steps: int) -> tuple[Sorter, list[float]]:
    """The trained network, and its loss at each step."""
    model, losses = Sorter(n), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-12)  # gradients become tiny
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        numbers = torch.rand(16, n)
        permutations = gumbel_sinkhorn(model(numbers), n_samples=2)
        moved = (numbers.unsqueeze(1) @ permutations).squeeze(2)
        loss = (moved - numbers.sort().values).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return model, losses


@torch.no_grad()
def misplaced(model: Sorter, numbers: Tensor) -> Tensor:
    """(B, n): whether each slot receives the wrong number."""
    # fp32 scores could not tell the closest of a thousand sequences' numbers apart.
    model, numbers = copy.deepcopy(model).double(), numbers.double()
    slots = linear_assignment(model(numbers), maximize=True)
    return torch.empty_like(numbers).scatter_(1, slots, numbers) != numbers.sort().values


@torch.no_grad()
def plot(runs: dict[int, tuple[Sorter, list[float]]], path: Path) -> None:
    """The losses, and what the largest network does to one fresh sequence."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    curves, soft, hard = figure.subplots(1, 3)
    for n, (_, losses) in runs.items():
        curves.semilogy(losses, linewidth=0.7, label=f"N = {n}")
    curves.set(title="Training loss", xlabel="step", ylabel="mean squared error")
    curves.legend(ncols=2)

    numbers = torch.rand(max(runs))
    scores = runs[max(runs)][0](numbers)
    figure.colorbar(soft.imshow(sinkhorn(scores)[numbers.argsort()], origin="lower"))
    soft.set(title="Soft permutation", xlabel="slot", ylabel="true rank of the number")
    hard.plot(numbers, ".", color="0.7", label="given")
    hard.plot(linear_assignment(scores, maximize=True), numbers, ".", label="after the matching")
    hard.set(title=f"A fresh sequence, N = {max(runs)}", xlabel="slot", ylabel="number")
    hard.legend(loc="upper left")
    figure.savefig(path, dpi=90)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Learn to sort numbers with a Sinkhorn network.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[5, 10, 15, 80, 100, 120])
    parser.add_argument("--steps", type=int, default=600, help="training steps for each size")
    parser.add_argument("--tests", type=int, default=1000, help="fresh sequences for each size")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    args = parser.parse_args(argv)
    for name, value in (("sizes", min(args.sizes)), ("steps", args.steps), ("tests", args.tests)):
        if value < 1:
            parser.error(f"--{name} has {value}; expected 1 or more")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"--plot is {args.plot}; expected a file in a folder that exists")
    return args


def main(argv: list[str] | None = None) -> None:
    args, runs = parse_arguments(argv), {}
    print(f"{'N':>4}  {'wrong sequences':>15}  {'wrong numbers':>13}  (of {args.tests} sequences)")
    for n in args.sizes:
        torch.manual_seed(args.seed)
        runs[n] = train(n, args.steps)
        batches = torch.rand(args.tests, n).split(100)
        wrong = torch.cat([misplaced(runs[n][0], numbers) for numbers in batches])
        print(f"{n:>4}  {int(wrong.any(1).sum()):>15}  {int(wrong.sum()):>13}", flush=True)
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
