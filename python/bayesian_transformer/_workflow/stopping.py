"""Keeps the epoch with the least loss on held-out rows, and ends a run that has stopped gaining."""

import math
from pathlib import Path
from typing import Any

import torch

from bayesian_transformer._data.texts import Texts
from bayesian_transformer._workflow import checkpoints, processes
from bayesian_transformer._workflow.scoring import device_of
from bayesian_transformer.hf._predict.inputs import length_batches

History = list[dict[str, float]]


class Stopping:
    def __init__(self, texts: Texts, best: Path, epochs: int) -> None:
        self._texts, self._best, self._patience = texts, best, max(3, epochs // 3)

    @torch.no_grad()
    def judge(self, network: Any, history: History) -> dict[str, float]:
        """Stores the weights if they are the best so far."""
        device, total = device_of(network.eval()), 0.0
        for rows, ids, real in length_batches(self._texts.ids, 4096):
            mask = torch.ones_like(ids) if real is None else real
            labels = self._texts.labels[rows].to(device)
            total += len(rows) * network(ids.to(device), mask.to(device), labels=labels).loss.item()
        loss = processes.of_first(total / len(self._texts))
        least = min(_losses(history), default=math.inf)
        if processes.rank() == 0 and (not history or loss < least):
            checkpoints.save(self._best, {"network": network}, [])
        return {"held_out_loss": loss}

    def is_over(self, history: History) -> bool:
        return bool(history) and len(history) - best_epoch(history) >= self._patience

    def restore_best(self, network: Any) -> None:
        checkpoints.restore(self._best, {"network": network})


def best_epoch(history: History) -> int:
    """Counted from 1."""
    losses = _losses(history)
    return losses.index(min(losses)) + 1


def _losses(history: History) -> list[float]:
    return [record["held_out_loss"] for record in history]
