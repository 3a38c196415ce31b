"""Reads a user's mask, once, into the value that every layer of a stack can take in its place."""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from bayesian_transformer._common import validate

# An additive key mask below this marks padding: libraries write -1e4, the lowest float or -inf.
_PADDING_BELOW = -1000.0


class Masks(NamedTuple):
    attention: Tensor | None = None  # as `permuted_attention` takes it
    real: Tensor | None = None  # (B, n) boolean, where padding is known
    causal: bool = False
    branched: bool = False  # the batch is k copies of the samples, and copy m takes pass m alone

    @classmethod
    def of_padding(cls, real: Tensor) -> "Masks":
        return cls(real[:, None, None], real)

    def branch(self, k: int) -> "Masks":
        attention = self.attention
        if attention is not None and attention.dim() == 4 and len(attention) != 1:
            attention = attention.repeat(k, 1, 1, 1)
        return Masks(
            attention, None if self.real is None else self.real.repeat(k, 1), self.causal, True
        )


def real_tokens(mask: Tensor, batch: int, n: int) -> Tensor:
    """A (B, n) mask of any dtype, with 1 for a real token, as booleans."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}; expected a tensor or None")
    if mask.shape != (batch, n):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; a 2-D mask marks padding and must be "
            f"(B, n) = {batch, n}. Pass an (n, n) attention mask as mask[None]."
        )
    if mask.is_floating_point() and validate.is_readable(mask):
        with contextlib.suppress(RuntimeError):  # vmap hides the values
            if not (mask >= 0).all():
                raise ValueError(
                    f"mask holds {mask.min().item()}; a 2-D mask has 1 for a real token and 0 for "
                    "padding. Pass an additive mask as mask[:, None, None]."
                )
    return mask != 0


def read_mask(mask: Tensor | Masks | None, x: Tensor, heads: int) -> Masks:
    """The mask of a (B, n, d_model) input."""
    if isinstance(mask, Masks):
        return mask
    if mask is None:
        return Masks()
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}; expected a tensor or None")
    if mask.device != x.device:
        raise ValueError(f"mask is on {mask.device}; expected x's device, {x.device}")
    batch, n = x.shape[:2]
    if mask.dim() == 2:
        return Masks.of_padding(real_tokens(mask, batch, n))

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
