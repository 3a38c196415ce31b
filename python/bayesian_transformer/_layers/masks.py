"""Reads a user's mask, once, into the value that every layer of a stack can take in its place."""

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
    _refuse_negative(mask)
    return mask != 0


def _refuse_negative(mask: Tensor) -> None:
    if mask.dtype.is_signed and mask.numel():
        message = (
            "mask holds a negative number or NaN; expected 1 for a real token and 0 for padding. "
            "Pass an additive mask as floats, of shape (B, 1, 1, n)."
        )
        validate.refuse(mask.min(), lambda least: (least < 0) | (least != least), message)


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
    if mask.is_floating_point():
        attention = attention.to(torch.promote_types(x.dtype, torch.float32))
        return _with_padding(_as_meant(attention), batch, n)
    _refuse_negative(mask)
    return _with_padding(attention != 0, batch, n)


def of_keys(keys: Tensor, batch: int, n: int) -> Masks:
    """Of a (B or 1, 1, 1, n) mask, boolean or additive."""
    if not keys.is_floating_point():
        return Masks(keys, keys[:, 0, 0].expand(batch, n))
    attends = keys > _PADDING_BELOW
    return Masks(torch.where(attends, keys, -math.inf), attends[:, 0, 0].expand(batch, n))


def _as_meant(mask: Tensor) -> Tensor:
    """Ones and zeros say who attends, as in any other dtype. No value is read on the host."""
    if mask.requires_grad:
        return mask
    ones = mask == 1
    return torch.where((ones | (mask == 0)).all() & ones.any(), mask.log(), mask)


def _with_padding(attention: Tensor, batch: int, n: int) -> Masks:
    """In a mask of pairs, padding neither attends nor is attended to."""
    if attention.shape[1:3] == (1, 1):
        return of_keys(attention, batch, n)
    attends = attention > _PADDING_BELOW if attention.is_floating_point() else attention
    attends = attends.any(1)
    real = attends.any(1) if attends.shape[1] == 1 else attends.any(1) | attends.any(2)
    if attention.is_floating_point():
        attention = torch.where(real[:, None, None], attention, -math.inf)
    return Masks(attention, real.expand(batch, n))
