"""MC dropout: the mean and variance of k passes of a standard layer."""

import copy
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from bayes_kernels._tools.bench.attention import mean_and_variance

Piece = tuple[Tensor, Tensor | None]  # tokens, and which of them are real
Passes = Callable[[nn.Module, int, Tensor, Tensor | None], Sequence[Tensor]]


def ways(
    standard: nn.TransformerEncoderLayer, k: int, pieces: Sequence[Piece]
) -> dict[str, Callable[[], list[list[Tensor]]]]:
    """Which is fastest depends on the shape and the machine."""
    found: dict[str, Callable[[], list[list[Tensor]]]] = {}
    for kernel, training in (("native attention", False), ("SDPA", True)):
        layer = copy.deepcopy(standard).train()
        # Dropping attention weights too would cost the baseline its fused kernels.
        layer.self_attn.dropout = 0.0
        layer.self_attn.train(training)
        for name, passes in (("a loop", _in_a_loop), ("one batch", _in_one_batch)):
            found[f"{name} with {kernel}"] = functools.partial(_moments, passes, layer, k, pieces)
    return found


@torch.inference_mode()
def _moments(
    passes: Passes, layer: nn.Module, k: int, pieces: Sequence[Piece]
) -> list[list[Tensor]]:
    return [
        mean_and_variance(passes(layer, k, x, None if real is None else ~real))
        for x, real in pieces
    ]


def _in_a_loop(layer: nn.Module, k: int, x: Tensor, padding: Tensor | None) -> Sequence[Tensor]:
    return [layer(x, src_key_padding_mask=padding) for _ in range(k)]


def _in_one_batch(layer: nn.Module, k: int, x: Tensor, padding: Tensor | None) -> Sequence[Tensor]:
    padding = None if padding is None else padding.repeat(k, 1)
    return layer(x.repeat(k, 1, 1), src_key_padding_mask=padding).chunk(k)
