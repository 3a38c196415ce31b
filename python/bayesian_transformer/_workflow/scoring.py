"""Runs a network's `forward` over any number of texts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bayesian_transformer.hf._predict.inputs import length_batches


def device_of(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


@torch.no_grad()
def in_batches(
    network: nn.Module, texts: list[Tensor], run: Callable[..., Tensor], batch_tokens: int = 16384
) -> Tensor:
    """`run(ids, real)` in `eval()`, with a row on the CPU for each text."""
    network.eval()
    device, order, parts = device_of(network), [], []
    for rows, ids, real in length_batches(texts, batch_tokens):
        order += rows
        parts.append(run(ids.to(device), None if real is None else real.to(device)))
    return torch.cat(parts).cpu()[torch.tensor(order).argsort()]
