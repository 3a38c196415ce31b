"""Match two views' points, where some have no partner, as SuperGlue does (Sarlin et al., 2020).

The scores get one more row and column, "unmatched", which can take every point of the other view.
Training learns their score and a temperature, from the logarithm of the plan at the true pairs.

    python examples/match_points.py --plot match_points.png
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

from bayes_kernels import linear_assignment, sinkhorn

LEFT, RIGHT, SHARED = 30, 40, 20  # the first SHARED points of the two views belong together


def similarities(batch: int) -> Tensor:
    """(batch, LEFT, RIGHT) cosines of noisy descriptors."""
    left, right = torch.randn(batch, LEFT, 32), torch.randn(batch, RIGHT, 32)
    right[:, :SHARED] = left[:, :SHARED] + 0.9 * right[:, :SHARED]
    return nn.functional.normalize(left, dim=2) @ nn.functional.normalize(right, dim=2).mT


class Matcher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.unmatched = nn.Parameter(torch.tensor(0.0))

    def forward(self, cosines: Tensor) -> Tensor:
        """The plan's logarithm, (batch, r + 1, c + 1)."""
        _, r, c = cosines.shape
        scores = self.log_scale.exp() * nn.functional.pad(cosines - self.unmatched, (0, 1, 0, 1))
        a, b = torch.tensor([1] * r + [c]), torch.tensor([1] * c + [r])
        return sinkhorn(scores, row_sums=a, col_sums=b, log=True, n_iters=50)


def train(steps: int = 150) -> Matcher:
    model = Matcher()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        logs = model(similarities(16))
        pairs = logs.diagonal(dim1=1, dim2=2)[:, :SHARED]
        loss = -torch.cat([pairs, logs[:, SHARED:-1, -1], logs[:, -1, SHARED:-1]], 1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def partners(logs: Tensor) -> Tensor:
    """Each left point's right point, or -1."""
    best, columns = logs[:, :-1, :-1].exp().max(2)
    return columns.where(best > 0.5, -1)


def precision_and_recall(columns: Tensor) -> tuple[float, float]:
    right = int((columns[:, :SHARED] == torch.arange(SHARED)).sum())
    return right / max(int((columns >= 0).sum()), 1), right / (len(columns) * SHARED)


def plot(cosines: Tensor, logs: Tensor, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    images = {"Cosines": cosines, "The plan, with 'unmatched' last": logs.exp()}
    for axes, (title, image) in zip(figure.subplots(1, 2), images.items(), strict=True):
        figure.colorbar(axes.imshow(image, vmax=1))
        axes.set(title=title, xlabel="right point", ylabel="left point")
    figure.savefig(path, dpi=80)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Match points, some of which have no partner.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    model, cosines = train().requires_grad_(False), similarities(200)
    logs = model(cosines)
    for name, columns in (
        ("with 'unmatched'", partners(logs)),
        ("every point matched", linear_assignment(cosines, maximize=True)),
    ):
        print("{}: precision {:.1%}, recall {:.1%}".format(name, *precision_and_recall(columns)))
    if args.plot:
        plot(cosines[0], logs[0], args.plot)


if __name__ == "__main__":
    main()
