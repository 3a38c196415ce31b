"""The definition in plain PyTorch, on any device. With gradients, its memory is quadratic in n."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bayes_kernels._ops.attention.checks import checked_positions
from bayes_kernels._ops.attention.problem import RELAXED_LOG_CAP, Problem
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold, philox

_MOST_SCORES = 2**21  # in one piece


def run(p: Problem) -> tuple[Tensor, Tensor]:
    """The output, and the variance (empty unless it is asked for)."""
    p = _with_wide_bias(p)
    with _full_precision(p):
        value = p.value.to(p.bias.dtype)
        passes = _by_pieces(p, lambda weights, used: [x @ value.where(used, 0) for x in weights])
    out = (passes if p.reduce == "none" else passes.mean(0)).to(p.query.dtype)
    if p.reduce != "mean_var":
        return out, passes.new_empty(0)
    spread = passes - passes[0]  # exactly zero where the passes agree
    return out, (spread - spread.mean(0)).square().mean(0)


def mean_weights(p: Problem) -> Tensor:
    p = _with_wide_bias(p)
    with _full_precision(p):
        total = _by_pieces(p, lambda weights, _: [functools.reduce(torch.add, weights)])
    return (total[0] / len(p.positions)).to(p.query.dtype)


def _with_wide_bias(p: Problem) -> Problem:
    """Its dtype is then the one to compute in."""
    return p._replace(bias=p.bias.to(torch.promote_types(p.query.dtype, torch.float32)))


def _full_precision(p: Problem) -> contextlib.AbstractContextManager[object]:
    if p.query.is_meta:
        return contextlib.nullcontext()
    return torch.autocast(p.query.device.type, enabled=False)


def _by_pieces(p: Problem, finish: Callable[[Iterator[Tensor], Tensor], list[Tensor]]) -> Tensor:
    """Stacks `finish(each pass's weights, which keys are used)`, for a few queries at a time."""
    batch, heads, n, _ = p.query.shape
    tensors = (x for x in (*p[:5], p.mask) if x is not None)
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    pieces = [slice(None)]
    if not (recorded or torch.compiler.is_compiling() or p.relaxed is not None):
        size = max(_MOST_SCORES // max(batch * heads * n, 1), 16)
        pieces = [slice(at, at + size) for at in range(0, max(n, 1), size)]
    p = p._replace(positions=checked_positions(p.positions, p.ranks))
    parts = []
    for rows in pieces:
        mask = _additive_mask(p, rows)
        # Padded slots may hold NaN, which a zero weight would not remove.
        used = (mask != -math.inf).any(-2).unsqueeze(-1)
        parts.append(torch.stack(finish(_weights(p, rows, mask, used), used)))
    out = torch.cat(parts, dim=3) if len(parts) > 1 else parts[0]
    return out if p.query_mask is None else out.where(p.query_mask[:, None, :, None], 0)


def _weights(p: Problem, rows: slice, mask: Tensor, used: Tensor) -> Iterator[Tensor]:
    query, key = p.query[:, :, rows].to(p.bias.dtype), p.key.to(p.bias.dtype).where(used, 0)
    query = query if p.query_mask is None else query.where(p.query_mask[:, None, rows, None], 0)
    scores = (query @ key.mT * p.scale + mask).masked_fill(mask == -math.inf, -math.inf)
    keep = None if p.dropout_key is None else _dropout_factors(p, p.dropout_key, rows)
    for m, slots in enumerate(p.positions):
        offsets = slots.unsqueeze(1) - slots[:, rows, None]  # [b, i, j] = slot_j - slot_i
        logits = scores + _banded(p.bias, offsets)
        empty = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(empty, 0)
        weights = logits.softmax(-1)
        if p.relaxed is not None and p.ranks is not None:
            unbiased = (scores - logits.logsumexp(-1, keepdim=True)).clamp(max=RELAXED_LOG_CAP)
            change = unbiased.exp().detach() * _band_change(p.relaxed[m], p.ranks, p.bias, offsets)
            weights = weights + change - weights.detach() * change.sum(-1, keepdim=True)
        weights = weights.masked_fill(empty, 0)
        yield weights if keep is None else weights * keep


def _additive_mask(p: Problem, rows: slice) -> Tensor:
    n = p.query.shape[2]
    mask = torch.zeros(1, 1, 1, n, dtype=p.bias.dtype, device=p.query.device)
    if p.mask is not None:
        given = p.mask if p.mask.shape[2] == 1 else p.mask[:, :, rows]
        mask = torch.where(given, mask, -math.inf) if given.dtype == torch.bool else mask + given
    if p.is_causal:
        index = torch.arange(n, device=mask.device)
        mask = torch.where(index <= index[rows, None], mask, -math.inf)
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


def _dropout_factors(p: Problem, key: Tensor, rows: slice) -> Tensor:
    """A weight's 16 bits lead the signed product of two odd words: its query's, and its key's."""
    b, h, token = (torch.arange(size, device=key.device) for size in p.query.shape[:3])
    words = philox(key, token, key.new_zeros(()), h[:, None], b[:, None, None]) | 1
    signed = words[..., rows, None, 0] - 2**31  # so that no product overflows; it flips the top bit
    bits = signed * words[..., None, :, 1] >> 16 & 0xFFFF
    return (bits >= dropout_threshold(p.dropout_p)).to(p.bias.dtype) * dropout_scale(p.dropout_p)
