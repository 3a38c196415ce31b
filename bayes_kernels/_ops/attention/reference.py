"""The definition in plain PyTorch, on any device. Its memory is quadratic in n."""

import contextlib
import math

import torch
from torch import Tensor

from bayes_kernels._ops.attention.checks import checked_positions
from bayes_kernels._ops.attention.problem import RELAXED_LOG_CAP, Problem
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold, philox


def run(p: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the variance (empty unless it is asked for)."""
    device = p.query.device.type
    with contextlib.nullcontext() if p.query.is_meta else torch.autocast(device, enabled=False):
        passes = _passes(p)
    out = (passes if p.reduce == "none" else passes.mean(0)).to(p.query.dtype)
    if p.reduce != "mean_var":
        return out, passes.new_empty(0)
    spread = passes - passes[0]  # exactly zero where the passes agree
    return out, (spread - spread.mean(0)).square().mean(0)


def _passes(p: Problem) -> Tensor:
    query, key, value = (x.to(p.bias.dtype) for x in (p.query, p.key, p.value))
    asks = None if p.query_mask is None else p.query_mask[:, None, :, None]
    query = query if asks is None else query.where(asks, 0)
    mask = _additive_mask(p)
    # Padded slots may hold NaN, which a zero weight would not remove.
    unused = (mask == -math.inf).all(-2).unsqueeze(-1)
    key, value = key.masked_fill(unused, 0), value.masked_fill(unused, 0)
    scores = (query @ key.mT * p.scale + mask).masked_fill(mask == -math.inf, -math.inf)
    keep = None if p.dropout_key is None else _dropout_factors(p, p.dropout_key)

    passes = []
    for m, slots in enumerate(checked_positions(p.positions, p.ranks)):
        offsets = slots.unsqueeze(1) - slots.unsqueeze(2)  # [b, i, j] = slot_j - slot_i
        logits = scores + _banded(p.bias, offsets)
        empty = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(empty, 0)
        weights = logits.softmax(-1)
        if p.relaxed is not None and p.ranks is not None:
            unbiased = (scores - logits.logsumexp(-1, keepdim=True)).clamp(max=RELAXED_LOG_CAP)
            change = unbiased.exp().detach() * _band_change(p.relaxed[m], p.ranks, p.bias, offsets)
            weights = weights + change - weights.detach() * change.sum(-1, keepdim=True)
        weights = weights.masked_fill(empty, 0)
        passes.append((weights if keep is None else weights * keep) @ value)
    return torch.stack(passes) if asks is None else torch.stack(passes).where(asks, 0)


def _additive_mask(p: Problem) -> Tensor:
    n = p.query.shape[2]
    mask = torch.zeros(1, 1, 1, n, dtype=p.bias.dtype, device=p.query.device)
    if p.mask is not None and p.mask.dtype == torch.bool:
        mask = torch.where(p.mask, mask, -math.inf)
    elif p.mask is not None:
        mask = mask + p.mask
    if p.is_causal:
        index = torch.arange(n, device=mask.device)
        mask = torch.where(index <= index.unsqueeze(1), mask, -math.inf)
    return mask


def _banded(band: Tensor, offsets: Tensor) -> Tensor:
    """(H, 2R+1) values at (B, n, n) offsets, and zero beyond R: (B, H, n, n)."""
    width = band.shape[1]
    padded = torch.nn.functional.pad(band, (1, 1))
    return padded[:, (offsets + width // 2 + 1).clamp(0, width + 1)].transpose(0, 1)


def _band_change(relaxed: Tensor, ranks: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
    """Zero in value, with the derivative of Q T Q^T at Q = I, within each block of ranks.

    T holds expm1(bias) for each pair of tokens, and Q[i, j] puts token i in token j's slot.
    """
    size = relaxed.shape[0]
    block, index, real = ranks // size, ranks % size, ranks >= 0
    together = (block.unsqueeze(1) == block.unsqueeze(2)) & real.unsqueeze(1)
    zero = relaxed.to(bias.dtype) - relaxed.detach().to(bias.dtype)
    moves = (zero[index.unsqueeze(2), index.unsqueeze(1)] * together).unsqueeze(1)
    band = _banded(bias.detach().clamp(max=RELAXED_LOG_CAP).expm1(), offsets)
    return (moves @ band + band @ moves.mT) * together.unsqueeze(1)


def _dropout_factors(p: Problem, key: Tensor) -> Tensor:
    """Weight (b, h, i, j) takes half-word j % 8, low half first, of counter (i, j // 8, h, b)."""
    batch, heads, n, _ = p.query.shape
    b, h, i, group = (
        torch.arange(size, device=key.device) for size in (batch, heads, n, (n + 7) // 8)
    )
    words = philox(key, i[:, None], group, h[:, None, None], b[:, None, None, None])
    bits = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(-3)[..., :n]
    return (bits >= dropout_threshold(p.dropout_p)).to(p.bias.dtype) * dropout_scale(p.dropout_p)
