"""Permuted attention, as an attention implementation of transformers.

The stock attention modules project the tokens and call `attend`, which uses the
`PermutationAveraging` that they hold as `averaging`.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import bidirectional_mask_function, sdpa_mask

from bayesian_transformer._layers.masks import Masks, read_mask, real_tokens
from bayesian_transformer.hf._convert import branching, features

IMPLEMENTATION = "bayesian_transformer"


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """(B, H, n, d) inputs to the (B, n, H, d) output, and no attention weights."""
    if not hasattr(module, "is_converted"):
        raise ValueError(
            f"{type(module).__name__} has no position bias. Load a converted model with an Auto "
            "class, such as AutoModelForSequenceClassification, and not a stock class."
        )
    if options.get("output_attentions"):
        raise ValueError("output_attentions is True; a converted model never forms the weights")
    run = branching.current() if hasattr(module, "block_index") else None
    if run is not None and run.replay is not None:
        return run.replay.transpose(1, 2), None
    # Some modules learn only in the call that they decode, or read another sequence.
    stays = options.get("is_causal") or query.shape[2] != key.shape[2]
    if stays or not hasattr(module, "averaging"):
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    masks = _masks(mask, query, options.get("sliding_window"))
    factor = (options.get("scaling") or query.shape[3] ** -0.5) * math.sqrt(query.shape[3])
    if not math.isclose(factor, 1):
        query = query * factor
    if (shared := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(shared, 1) for x in (key, value))
    if hasattr(module, "moments"):
        features.read(module, value, masks.real, run)
    # Padding is still a query, as in the source: a head may read the first token, whatever it is.
    if run is None:
        out = module.averaging(query, key, value, masks, dropout_p=options.get("dropout", 0.0))
    else:
        out = run.attend(module, query, key, value, masks)
    return out.transpose(1, 2), None


def _masks(mask: Tensor | None, query: Tensor, window: int | None) -> Masks:
    masks = read_mask(mask, query[:, 0], query.shape[1])
    if window is not None and mask is not None and not mask.is_floating_point():
        # Here padding still attends, so it is known only as the keys that nothing reads.
        return masks._replace(real=mask.any(1).any(1).expand(len(query), -1))
    return masks


def _padding_mask(
    *, mask_function: Callable[..., Any], attention_mask: Tensor | None = None, **options: Any
) -> Tensor | None:
    """A (B, n) mask stays one of keys. Padding then takes no slot, and no work."""
    if mask_function is not bidirectional_mask_function:
        return sdpa_mask(mask_function=mask_function, attention_mask=attention_mask, **options)
    if attention_mask is None or attention_mask.dim() != 2:
        return attention_mask
    return real_tokens(attention_mask, options["batch_size"], options["kv_length"])[:, None, None]


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, _padding_mask)
