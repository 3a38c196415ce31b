"""k-means in which every cluster gets an equal share of the points.

Plain k-means gives each point to its nearest centre. Here a Sinkhorn plan shares the points out,
as SwAV (Caron et al., 2020) does among prototypes, and a balanced router among experts.

    python examples/balanced_clusters.py --plot balanced_clusters.png
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bayes_kernels import sinkhorn

CLUSTERS = 6


def nearest(distances: Tensor) -> Tensor:
    return torch.zeros_like(distances).scatter_(0, distances.argmin(0, keepdim=True), 1)


def balanced(distances: Tensor) -> Tensor:
    """Each column is a point, and sums to 1. Each row is then within half a point of its share."""
    return sinkhorn(-distances.square(), tau=0.02, tol=0.5, n_iters=10_000)


def cluster(points: Tensor, share_out: Callable[[Tensor], Tensor]) -> Tensor:
    """Each point's cluster. `share_out` takes (clusters, points) distances to weights."""
    centres = points[:CLUSTERS]
    for _ in range(30):
        weights = share_out(torch.cdist(centres, points))
        centres = weights @ points / weights.sum(1, keepdim=True).clamp(min=1e-9)
    return weights.argmax(0)


def plot(points: Tensor, results: dict[str, Tensor], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (title, labels) in zip(figure.subplots(1, 2), results.items(), strict=True):
        axes.scatter(points[:, 0], points[:, 1], c=labels, s=3, cmap="tab10", vmin=0, vmax=10)
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    figure.savefig(path, dpi=80)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Cluster points into groups of equal size.")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    blobs = torch.tensor([[0.0, 0.0], [4.0, 1.0], [-3.0, 2.0]])
    chosen = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), 3000, replacement=True)
    points = blobs[chosen] + 0.7 * torch.randn(3000, 2)
    results = {"k-means": cluster(points, nearest), "balanced": cluster(points, balanced)}
    for name, labels in results.items():
        print(f"{name}:", *labels.bincount(minlength=CLUSTERS).sort().values.tolist())
    if args.plot:
        plot(points, results, args.plot)


if __name__ == "__main__":
    main()
