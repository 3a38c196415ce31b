"""Says whether the kernels can take a call. If not, the ordinary steps run it or name its fault."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._ops.attention.problem import MAX_FUSED_HEAD_SIZE
from bayes_kernels._ops.encoder.problem import Affine, Layer, Scoring, Tokens
from bayes_kernels._ops.linear import tokens
from bayes_kernels._ops.scores.problem import state_size
from bayes_kernels._runtime.library import is_watched

_ORDINARY = (Tensor, nn.Parameter)


def is_plain_inference(x: Tensor) -> bool:
    """The quick part of the check, to come before the weights are gathered."""
    return (
        not torch.is_grad_enabled()
        and not is_watched()
        and x.is_cpu
        and x.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not os.environ.get("BAYES_KERNELS_BACKEND")
    )


def fits(given: Tokens, layer: Layer, scoring: Scoring | None) -> bool:
    x, attention, real, _ = given
    bias, logits, wide = layer.bias, layer.logits, layer.linear1.weight
    if not (_has_axes(x, 3) and _has_axes(bias, 2) and _has_axes(wide, 2)):
        return False
    (batch, n, d), (heads, band), c = x.shape, bias.shape, wide.shape[0]
    block = logits.shape[-1] if _has_axes(logits, 3) else -1  # type: ignore[union-attr]
    return (
        0 < batch * n * max(c, 3 * d) <= tokens.MOST_ELEMENTS
        and d % heads == 0
        and d // heads <= MAX_FUSED_HEAD_SIZE
        and band % 2 == 1
        and min(layer.eps) >= 0
        and _is(x, (batch, n, d))
        and _is(bias, (heads, band))
        and _is(layer.key, (4,))
        and (logits is None or _is(logits, (layer.k, block, block)))
        and (real is None or _is(real, (batch, n), torch.bool))
        and (attention is None or _is_mask(attention, (batch, heads, n, n)))
        and all(map(_is_affine, layer[:6], ((3 * d, d), (d, d), (c, d), (d, c), (d,), (d,))))
        and (scoring is None or _scoring_fits(scoring, d, c))
    )


def _scoring_fits(s: Scoring, d: int, c: int) -> bool:
    if not _has_axes(s.from_peaks, 2):
        return False
    width = s.from_peaks.shape[0]
    tensors = s.state, *s.from_moments, s.from_peaks, *s.norm, *s.head, s.log_temperature
    shapes = (state_size(d),), (width, 2 * d), (width,), (width, c), (width,), (width,), (1, width)
    return s.eps >= 0 and all(
        map(_is, (*tensors, *s.token_head), (*shapes, (1,), (1,), (d,), (1,)))
    )


def _has_axes(x: Any, count: int) -> bool:
    return type(x) in _ORDINARY and not x.is_nested and x.dim() == count and x.numel() > 0


def _is(x: Any, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> bool:
    return (
        type(x) in _ORDINARY
        and x.dtype is dtype
        and x.is_cpu
        and x.layout is torch.strided
        and x.shape == shape
        and not x.is_neg()
    )


def _is_affine(x: Affine, shape: tuple[int, ...]) -> bool:
    return _is(x.weight, shape) and (x.bias is None or _is(x.bias, shape[:1]))


def _is_mask(x: Tensor, whole: tuple[int, ...]) -> bool:
    sizes = zip(reversed(x.shape), reversed(whole), strict=False)
    fitting = x.dim() <= 4 and all(size in (1, wanted) for size, wanted in sizes)
    return fitting and _is(x, x.shape, torch.bool if x.dtype is torch.bool else torch.float32)
