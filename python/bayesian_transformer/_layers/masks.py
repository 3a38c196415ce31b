"""Reads the masks that the layers take."""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

# An additive key mask below this marks padding: libraries write -1e4, the lowest float or -inf.
_PADDING_BELOW = -1000.0


class Masks(NamedTuple):
    attention: Tensor | None = None  # as `permuted_attention` takes it
    real: Tensor | None = None  # (B, n) boolean, where padding is known
    causal: bool = False


def real_tokens(mask: Tensor, batch: int, n: int) -> Tensor:
    """A (B, n) mask of any dtype, with 1 for a real token, as booleans."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}; expected a tensor or None")
    if mask.shape != (batch, n):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; a 2-D mask marks padding and must be "
            f"(B, n) = {batch, n}. Pass an (n, n) attention mask as mask[None]."
        )
    # Reading values would stall a GPU, and tracing and vmap cannot do it.
    if mask.is_floating_point() and mask.is_cpu and not torch.compiler.is_compiling():
        with contextlib.suppress(RuntimeError):
            if not (mask >= 0).all():
                raise ValueError(
                    f"mask holds {mask.min().item()}; a 2-D mask has 1 for a real token and 0 for "
                    "padding. Pass an additive mask as mask[:, None, None]."
                )
    return mask != 0


def read_mask(mask: Tensor | None, x: Tensor, heads: int) -> Masks:
    """The mask of a (B, n, d_model) input."""
    if mask is None:
        return Masks()
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}; expected a tensor or None")
    if mask.device != x.device:
        raise ValueError(f"mask is on {mask.device}; expected x's device, {x.device}")
    batch, n = x.shape[:2]
    if mask.dim() == 2:
        real = real_tokens(mask, batch, n)
        return Masks(real[:, None, None], real)

    attention = mask.unsqueeze(1) if mask.dim() == 3 else mask
    sizes = zip(attention.shape, (batch, heads, n, n), strict=False)
    if attention.dim() != 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; expected {batch, n}, or one that broadcasts to "
            f"{batch, n, n} or {batch, heads, n, n}"
        )
    additive = mask.is_floating_point()
    wide = torch.promote_types(x.dtype, torch.float32)
    attention = attention.to(wide) if additive else attention != 0
    if mask.dim() == 3 or mask.shape[1:3] != (1, 1):
        return Masks(attention)
    attends = attention > _PADDING_BELOW if additive else attention
    if additive:
        attention = torch.where(attends, attention, -math.inf)
    return Masks(attention, attends[:, 0, 0].expand(batch, n))
