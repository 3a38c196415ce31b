"""The linear head of a model's tasks."""

import torch
from torch import Tensor, nn

from bayesian_transformer.hf._tasks.tasks import Tasks


class HeadWithDeviations(nn.Linear):
    """Its outputs are the logits, then one for each number's deviation, which starts constant.

    `weight` and `bias` are those of the logits alone, as in a stock model.
    """

    def __init__(self, features: int, tasks: Tasks) -> None:
        super().__init__(features, tasks.width)
        self.deviation = nn.Linear(features, len(tasks.numbers))
        self.reset_deviation()

    def reset_deviation(self) -> None:
        for weight in self.deviation.parameters():
            nn.init.zeros_(weight)

    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([super().forward(input), self.deviation(input)], dim=-1)


def new_head(features: int, tasks: Tasks) -> nn.Linear:
    if tasks.numbers:
        return HeadWithDeviations(features, tasks)
    return nn.Linear(features, tasks.width)
