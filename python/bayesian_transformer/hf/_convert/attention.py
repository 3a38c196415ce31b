"""Permuted attention, as an attention implementation of transformers.

The stock attention modules project the tokens and call `attend`, which uses the
`PermutationAveraging` that they hold as `averaging`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, sdpa_mask

from bayes_kernels import permuted_attention
from bayesian_transformer._layers.averaging import PermutationAveraging
from bayesian_transformer._layers.masks import Masks, read_mask

IMPLEMENTATION = "bayesian_transformer"
# A keyword that transformers hands down to every block: the indices of those that keep the
# passes apart, as k copies of the batch, one after the other.
BRANCHED = "bayesian_branched"


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """(B, H, n, d) inputs to the (B, n, H, d) output, and no attention weights."""
    if not hasattr(module, "averaging"):
        raise ValueError(
            f"{type(module).__name__} has no position bias. Load a converted model with an Auto "
            "class, such as AutoModelForSequenceClassification, and not a stock BERT class."
        )
    if options.get("output_attentions"):
        raise ValueError("output_attentions is True; a converted model never forms the weights")
    averaging = module.averaging
    branched = module.block_index in options.get(BRANCHED, ())
    if branched and mask is not None and len(mask) > 1:
        mask = torch.cat([mask] * averaging.config.k_permutations)
    masks = read_mask(mask, query[:, 0], query.shape[1])
    if branched:
        return _own_pass(averaging, query, key, value, masks).transpose(1, 2), None
    return averaging(query, key, value, masks).transpose(1, 2), None


def _own_pass(
    averaging: PermutationAveraging, query: Tensor, key: Tensor, value: Tensor, masks: Masks
) -> Tensor:
    """Attention in which copy m of the batch takes pass m alone."""
    k, (rows, _, n, _) = averaging.config.k_permutations, query.shape
    positions = averaging.draw(n, masks.real)[0]
    if positions.dim() == 2:
        positions = positions.unsqueeze(1).expand(k, rows, n)
    row = torch.arange(rows, device=query.device)
    own = positions[row // (rows // k), row].unsqueeze(0)
    return permuted_attention(query, key, value, own, averaging.position_bias, masks.attention)


def branch(
    index: int, k: int, block: nn.Module, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook: the first branched block copies the batch."""
    if index in options.get(BRANCHED, ())[:1]:
        args = (args[0].repeat(k, 1, 1), *args[1:])
    return args, options


def _padding_mask(
    *, mask_function: Callable[..., Any], attention_mask: Tensor | None = None, **options: Any
) -> Tensor | None:
    """Keeps a (B, n) mask as it is, so that padding takes no slot and costs no work."""
    if mask_function is bidirectional_mask_function:
        return attention_mask
    return sdpa_mask(mask_function=mask_function, attention_mask=attention_mask, **options)


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, _padding_mask)
