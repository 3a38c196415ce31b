"""Permuted attention, as an attention implementation of transformers.

The stock attention modules project the tokens and call `attend`, which uses the
`PermutationAveraging` that they hold as `averaging`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, sdpa_mask

from bayesian_transformer._layers.masks import Masks, read_mask, real_tokens
from bayesian_transformer._layers.moments import pass_moments, token_mean

IMPLEMENTATION = "bayesian_transformer"
# A keyword that transformers hands down to every block: the indices of those that keep the
# passes apart, as k copies of the batch, one after the other.
BRANCHED = "bayesian_branched"
# Another: a function that the last block calls with the variance of its attention over the passes.
ON_SPREAD = "bayesian_on_spread"


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | Masks | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """(B, H, n, d) inputs to the (B, n, H, d) output, and no attention weights."""
    if not hasattr(module, "averaging"):
        raise ValueError(
            f"{type(module).__name__} has no position bias. Load a converted model with an Auto "
            "class, such as AutoModelForSequenceClassification, and not a stock BERT class."
        )
    if options.get("output_attentions"):
        raise ValueError("output_attentions is True; a converted model never forms the weights")
    averaging, k = module.averaging, module.averaging.config.k_permutations
    branched = module.block_index in options.get(BRANCHED, ())
    masks = read_mask(mask, query[: len(query) // k if branched else None, 0], query.shape[1])
    # Padding is still a query, as in the source: a head may read the first token, whatever it is.
    out = averaging(query, key, value, masks.branch(k) if branched else masks)
    if ON_SPREAD in options and module.block_index == options[BRANCHED][-1]:
        variance = pass_moments(out.unflatten(0, (k, -1)).transpose(0, 1))[1]  # (B, H, n, d)
        options[ON_SPREAD](token_mean(variance.mean(1), masks.real).mean(1))
    return out.transpose(1, 2), None


def branch(
    index: int, k: int, block: nn.Module, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A forward pre-hook: the first branched block copies the batch."""
    if index in options.get(BRANCHED, ())[:1]:
        args = (args[0].repeat(k, 1, 1), *args[1:])
    return args, options


def _padding_mask(
    *, mask_function: Callable[..., Any], attention_mask: Tensor | None = None, **options: Any
) -> Tensor | Masks | None:
    """Reads a (B, n) mask once for all the layers. Padding then takes no slot, and no work."""
    if mask_function is not bidirectional_mask_function:
        return sdpa_mask(mask_function=mask_function, attention_mask=attention_mask, **options)
    if attention_mask is None or attention_mask.dim() != 2:
        return attention_mask
    return Masks.of_padding(
        real_tokens(attention_mask, options["batch_size"], options["kv_length"])
    )


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, _padding_mask)
