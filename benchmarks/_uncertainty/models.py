"""Two encoder layers between a task's embedding and a linear head, trained as any model is."""

from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._private import Batch, distance_scores, observe
from bayesian_transformer import BayesianEncoderLayer, record_uncertainty
from bayesian_transformer._layers.uncertainty import RunningMoments
from benchmarks._uncertainty.tasks import WIDTH, Task

STEPS = 500
_SIZES: dict[str, Any] = {"nhead": 4, "dim_feedforward": 2 * WIDTH, "batch_first": True}
_OPTIONS: dict[str, dict[str, Any]] = {
    "bayesian": {},
    "true_order": {"k_permutations": 1, "use_learned_permutations": False, "permutation_spread": 0},
}


class Model(nn.Module):
    """`kind` is "pytorch", which keeps running moments beside its layers, or one of `_OPTIONS`."""

    def __init__(self, task: Task, kind: str) -> None:
        super().__init__()
        self.task, self.embed = task, task.embed()
        self.places = nn.Parameter(0.5 * torch.randn(task.length, WIDTH))
        layer = nn.TransformerEncoderLayer if kind == "pytorch" else BayesianEncoderLayer
        options = _SIZES | _OPTIONS.get(kind, {})
        self.layers = nn.Sequential(*(layer(WIDTH, **options) for _ in range(2)))
        self.moments = RunningMoments(WIDTH) if kind == "pytorch" else None
        self.head = nn.Linear(WIDTH, task.outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.encode(inputs)
        if self.moments is not None and self.training:
            observe(Batch(self.moments.state, hidden, None, None, None))
        if self.task.by_token:
            return self.head(hidden)
        return self.head(hidden[:, -1] if self.task.outputs == 1 else hidden.mean(1))

    def encode(self, inputs: Tensor) -> Tensor:
        return self.layers(self.embed(inputs) + self.places)

    def scores(self, inputs: Tensor) -> dict[str, Tensor]:
        """By token if the task is: the last layer's `score`, and the `spread` of any passes."""
        by_token = self.task.by_token
        if self.moments is not None:
            found = distance_scores(
                Batch(self.moments.state, self.encode(inputs), None, None, None)
            )
            return {"score": found.token_total if by_token else found.total}
        with record_uncertainty(self) as records:
            self.encode(inputs)
        last = records[-1]
        if by_token:
            return {"score": last["token_uncertainty"], "spread": last["token_spread"]}
        return {"score": last["uncertainty"]["total"], "spread": last["spread"]}


def loss(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.shape[-1] == 1:
        return nn.functional.mse_loss(outputs[..., 0], targets)
    return nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def trained(task: Task, kind: str, steps: int = STEPS) -> Model:
    model = Model(task, kind)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        inputs, targets = task.batch()
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
    return model.eval()
