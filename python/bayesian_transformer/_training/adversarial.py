"""Adversarial training on embeddings, after Miyato, Dai and Goodfellow (2017)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from bayesian_transformer._common.modes import evaluating

Classify = Callable[[Tensor, Tensor | None], Tensor]  # embeddings and their mask, to logits
Losses = Callable[[Tensor, Tensor], Tensor]  # logits and labels, to each row's loss
_LOSS_SCALE = 256.0  # keeps fp16 gradients from underflowing
_CROSS_ENTROPY = partial(nn.functional.cross_entropy, reduction="none")


@torch.compiler.disable
def adversarial_shift(
    model: nn.Module,
    classify: Classify,
    x: Tensor,
    real: Tensor | None,
    labels: Tensor,
    norm: float,
    losses: Losses = _CROSS_ENTROPY,
) -> Tensor:
    """What to add to (B, n, d) embeddings to move every second text up its loss's gradient.

    Half of the loss is then adversarial, for the price of a pass over half of the batch.
    """
    rows = slice(int(torch.randint(2, (), device="cpu")), None, 2)
    shift, probe = torch.zeros_like(x), x.detach()[rows].requires_grad_()
    if not len(probe):
        return shift
    with _probing(model):
        logits = classify(probe, None if real is None else real[rows]).float()
        loss = losses(logits, labels[rows]).sum()
        (slope,) = torch.autograd.grad(_LOSS_SCALE * loss, probe)
    slope = slope.to(torch.promote_types(x.dtype, torch.float32))
    length = torch.linalg.vector_norm(slope, dim=(1, 2), keepdim=True)
    shift[rows] = torch.where((length > 0) & length.isfinite(), slope * (norm / length), 0)
    return shift


@contextmanager
def _probing(model: nn.Module) -> Iterator[None]:
    """In `eval()`, so that no layer counts the texts twice; and frozen, which saves work."""
    trained = [p for p in model.parameters() if p.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        with evaluating(model):
            yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
