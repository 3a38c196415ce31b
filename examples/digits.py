"""Classifies scikit-learn's 8x8 digits from 2x2 patches, and sets doubtful ones aside.

python examples/digits.py
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from bayesian_transformer import BayesianExpectationTransformerLayer


class PatchClassifier(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, width, kernel_size=2, stride=2)
        self.place = nn.Parameter(torch.randn(16, width))
        config = {"d_model": width, "n_heads": 4, "d_ff": 2 * width, "radius": 4, "n_positions": 16}
        self.layer = BayesianExpectationTransformerLayer(config)
        self.head = nn.Linear(2 * width, 10)

    def forward(self, images: Tensor, each_pass: bool = False) -> Tensor:
        """Logits: (B, 10), or (B, k, 10) for each pass."""
        patches = self.embed(images).flatten(2).mT + self.place
        out = self.layer(patches, return_passes=each_pass, return_features=True)
        return self.head(out["pass_features" if each_pass else "features"].amax(-2))


def main(epochs: int = 15) -> tuple[float, float]:
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    splits = train_test_split(
        pixels / 4 - 1, labels, test_size=0.3, stratify=labels, random_state=0
    )
    train_x, test_x = (torch.tensor(x, dtype=torch.float32).view(-1, 1, 8, 8) for x in splits[:2])
    train_y, test_y = (torch.tensor(y) for y in splits[2:])

    model = PatchClassifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(train_x)).split(64):
            loss = nn.functional.cross_entropy(model(train_x[batch]), train_y[batch])
            optimizer.zero_grad()
            (loss + 0.05 * sum(model.layer.get_auxiliary_losses().values())).backward()
            optimizer.step()
        model.layer.anneal_temperature()

    with torch.no_grad():
        probs = model.eval()(test_x, each_pass=True).softmax(2).mean(1)
    right = (probs.argmax(1) == test_y).float()
    surest = torch.special.entr(probs).sum(1).argsort()[: int(0.8 * len(right))]
    accuracy, kept_accuracy = right.mean().item(), right[surest].mean().item()
    print(f"accuracy {accuracy:.1%}; on the 80% with the least entropy {kept_accuracy:.1%}")
    return accuracy, kept_accuracy


if __name__ == "__main__":
    main()
