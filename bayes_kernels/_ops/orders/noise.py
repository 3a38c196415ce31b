"""Uniform noise, in float64. An element depends on the key and its own indices, not on the sizes.

Stored models rely on the exact values of the fixed noise: never change them.
"""

import torch
from torch import Tensor

from bayes_kernels._runtime.philox import philox

_WORD = 0xFFFFFFFF


def fresh(key: Tensor, k: int, n: int) -> Tensor:
    """Element (m, i) takes word i % 4 of the Philox counter (i // 4, m, 0, 0)."""
    m, group = (torch.arange(size, device=key.device) for size in (k, (n + 3) // 4))
    zero = key.new_zeros(())
    words = philox(key, group, m.unsqueeze(1), zero, zero).flatten(1)
    return _uniform(words[:, torch.arange(n, device=key.device)])


def fixed(saved_key: Tensor, *sizes: int) -> Tensor:
    """A key is saved as four bytes in floats, which survive casting or averaging a state dict."""
    device = saved_key.device
    words = (saved_key.round().long() << torch.arange(0, 32, 8, device=device)).sum()
    for size in sizes:
        words = _mix((words.unsqueeze(-1) + torch.arange(size, device=device) * 0x61C88647) & _WORD)
    return _uniform(words)


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words. Its factors are below 2^31, so int64 never overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)


def _uniform(words: Tensor) -> Tensor:
    words = words.cpu() if words.is_mps else words  # which has no float64
    return (words.double() + 0.5) / 2**32
