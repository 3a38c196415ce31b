"""The literal definition: reorder the tokens, attend with the relative bias, restore the order.

It shares no code with the package. In float64 it is the oracle; in a lower dtype it is the plain
PyTorch whose error sets the tolerance.
"""

import math

import numpy as np
import torch

from tests.kernels.philox import philox


def toeplitz(band, n):
    """(H, 2R+1) to (H, n, n), where [h, s, t] is band[h, R + t - s] or zero."""
    radius = band.shape[1] // 2
    offset = torch.arange(n) - torch.arange(n)[:, None]
    near = offset.abs() <= radius
    return torch.where(near, band[:, (offset + radius) * near], 0)


def full_mask(query, mask, causal):
    batch, heads, n, _ = query.shape
    full = torch.zeros(batch, heads, n, n, dtype=query.dtype)
    if mask is not None and mask.dtype == torch.bool:
        full = full.masked_fill(~mask, -math.inf)
    elif mask is not None:
        full = full + mask.to(query.dtype)
    if causal:
        full = full.masked_fill(torch.ones(n, n, dtype=torch.bool).triu(1), -math.inf)
    return full


def passes(query, key, value, positions, bias, mask=None, causal=False, scale=None, keep=None):
    """(k, B, H, n, d). `keep` holds the dropout factors, (B, H, n, n)."""
    batch, _, n, d = query.shape
    scale = 1 / math.sqrt(d) if scale is None else scale
    full, relative = full_mask(query, mask, causal), toeplitz(bias.to(query.dtype), n)
    results = []
    for slots in positions:
        samples = []
        for b, slot in enumerate(slots.expand(batch, n).long()):
            order = slot.argsort()
            q, k, v = (x[b][:, order] for x in (query, key, value))
            logits = q @ k.mT * scale + relative + full[b][:, order][:, :, order]
            empty = logits.amax(-1, keepdim=True) == -math.inf
            weights = torch.where(empty, 0, logits).softmax(-1) * ~empty
            if keep is not None:
                weights = weights * keep[b][:, order][:, :, order].to(query.dtype)
            samples.append((weights @ v)[:, slot])
        results.append(torch.stack(samples))
    return torch.stack(results)


def reduced(all_passes, reduce):
    if reduce == "none":
        return (all_passes,)
    if reduce == "mean":
        return (all_passes.mean(0),)
    wide = all_passes.to(torch.promote_types(all_passes.dtype, torch.float32))
    return all_passes.mean(0), wide.var(0, correction=0)


def relaxed_gradient(
    loss, query, key, value, positions, bias, size, ranks, mask, causal, scale, keep
):
    """Differentiates `loss(passes)` in each one-hot matrix P, where pairs weigh 1 + P T P^T."""
    batch, _, n, d = query.shape
    scale = 1 / math.sqrt(d) if scale is None else scale
    slots = torch.stack([row.expand(batch, n) for row in positions]).long()
    one_hot = torch.nn.functional.one_hot(slots, n).to(query.dtype).requires_grad_()
    together = (ranks[:, :, None] // size == ranks[:, None] // size) & (ranks[:, None] >= 0)
    matrices = one_hot[:, :, None]
    factor = 1 + matrices @ toeplitz(bias.to(query.dtype).expm1(), n) @ matrices.mT
    factor = torch.where(together[:, None], factor, factor.detach())
    scores = query @ key.mT * scale + full_mask(query, mask, causal)
    weights = (scores - scores.amax(-1, keepdim=True).nan_to_num(neginf=0)).exp() * factor
    total = weights.sum(-1, keepdim=True)
    weights = weights / torch.where(total == 0, 1, total)
    if keep is not None:
        weights = weights * keep.to(query.dtype)
    (by_slot,) = torch.autograd.grad(loss(weights @ value), one_hot)
    result = torch.zeros(len(slots), size, size, dtype=query.dtype)
    b, i, j = together.nonzero().T
    for m in range(len(slots)):
        where = (ranks[b, i] % size, ranks[b, j] % size)
        result[m].index_put_(where, by_slot[m, b, i, slots[m, b, j]], accumulate=True)
    return result


def dropout_factors(key, shape, p):
    """The documented mask for a Philox key, (B, H, n, n), in NumPy's unsigned integers."""
    b, h, i, j = np.indices(shape, dtype=np.uint64)
    own, other = (philox([x, 0 * x, h, b], key.tolist())[side] | 1 for side, x in enumerate((i, j)))
    bits = ((own * other).astype(np.uint32).view(np.int32) >> 16) + 32768
    return torch.from_numpy((bits >= round(p * 65536)) / (1 - p))
