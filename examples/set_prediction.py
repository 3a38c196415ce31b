"""Learn to predict sets of points, with the matching loss of DETR (Carion et al., 2020).

A picture holds up to six spots, or none. A network makes twelve guesses, each a place and a
confidence. The spots have no order, so the loss first matches them to guesses, each picture with
its own number. Testing matches again, with a gate: a guess counts only if it is near its spot.

    python examples/set_prediction.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bayes_kernels import linear_assignment

SIDE, MOST_SPOTS, GUESSES = 16, 6, 12
PIXELS = torch.cartesian_prod(*[(torch.arange(SIDE) + 0.5) / SIDE] * 2)


def pictures(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pixels (B, SIDE**2), spots (B, MOST_SPOTS, 2), and how many of each picture's are real."""
    spots, counts = torch.rand(count, MOST_SPOTS, 2), torch.randint(MOST_SPOTS + 1, (count,))
    real = torch.arange(MOST_SPOTS) < counts.unsqueeze(1)
    glow = torch.exp(-(SIDE * torch.cdist(spots, PIXELS)).square() / 2)
    return (glow * real.unsqueeze(2)).sum(1), spots, counts


class Detector(nn.Module):
    """Pixels, to places (B, GUESSES, 2) and the logits of their confidences (B, GUESSES)."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(SIDE**2, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 3 * GUESSES),
        )
        self.anchors = nn.Parameter(torch.rand(GUESSES, 2))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        out = self.layers(pixels).unflatten(1, (GUESSES, 3))
        return self.anchors + 0.1 * out[..., :2], out[..., 2]


def set_loss(places: Tensor, logits: Tensor, spots: Tensor, counts: Tensor) -> Tensor:
    """A matched guess should be sure and near its spot. The others should be unsure."""
    distances = 10 * torch.cdist(places, spots, p=1)  # (B, GUESSES, MOST_SPOTS)
    cost = distances - logits.sigmoid().unsqueeze(2)
    spot = linear_assignment(cost, sizes=(torch.full_like(counts, GUESSES), counts))
    matched = spot >= 0
    misses = distances.gather(2, spot.clamp(min=0).unsqueeze(2)).squeeze(2) * matched
    return misses.mean() + F.binary_cross_entropy_with_logits(logits, matched.float())


def train(steps: int) -> Detector:
    model = Detector()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        pixels, spots, counts = pictures(128)
        places, logits = model(pixels)
        loss = set_loss(places, logits, spots, counts)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def precision_and_recall(model: Detector, count: int) -> tuple[float, float]:
    """On fresh pictures. A hit is a sure guess within a pixel of a spot that no other has hit."""
    pixels, spots, counts = pictures(count)
    places, logits = model(pixels)
    sure = logits > 0
    distances = torch.cdist(places, spots).where(sure.unsqueeze(2), torch.inf)
    sizes = torch.full_like(counts, GUESSES), counts
    hits = (linear_assignment(distances, sizes=sizes, max_cost=1 / SIDE) >= 0).sum()
    return float(hits / sure.sum().clamp(min=1)), float(hits / counts.sum().clamp(min=1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Learn to predict sets of points.")
    parser.add_argument("--steps", type=int, default=1500, help="training steps")
    parser.add_argument("--tests", type=int, default=2000, help="fresh pictures")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    for name, value in (("steps", args.steps), ("tests", args.tests)):
        if value < 1:
            parser.error(f"--{name} has {value}; expected 1 or more")
    torch.manual_seed(args.seed)
    precision, recall = precision_and_recall(train(args.steps), args.tests)
    print(f"{args.tests} fresh pictures: precision {precision:.1%}, recall {recall:.1%}")


if __name__ == "__main__":
    main()
