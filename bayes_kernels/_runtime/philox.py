"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) in PyTorch: the kernels' random stream."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def draw_key(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Two 32-bit words as int64, drawn on the device so that a CUDA graph replay draws afresh."""
    if generator is None:  # torch.compile cannot trace the keyword with symbolic sizes
        return torch.randint(_WORD + 1, (2,), device=device)
    return torch.randint(_WORD + 1, (2,), device=device, generator=generator)


def _multiply(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """The high and low words of the product, in two halves because int64 would overflow."""
    low = word * (factor & 0xFFFF)
    high = word * (factor >> 16) + (low >> 16)
    return high >> 16, ((high & 0xFFFF) << 16) | (low & 0xFFFF)


def philox(key: Tensor, c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> Tensor:
    """Four random words (..., 4) for each counter. Words are held as int64, and broadcast."""
    k0, k1 = key[0], key[1]
    for _ in range(10):
        high0, low0 = _multiply(c0, 0xD2511F53)
        high2, low2 = _multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return torch.stack(torch.broadcast_tensors(c0, c1, c2, c3), dim=-1)


def dropout_threshold(p: float) -> int:
    """A weight is kept if its 16 random bits are at least this."""
    return round(p * 65536)


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0
