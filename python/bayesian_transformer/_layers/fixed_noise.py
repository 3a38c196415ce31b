"""The noise that `eval()` uses. Saved keys rely on these exact values: never change them."""

import contextlib
import functools

import numpy as np
import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def fresh_key(device: torch.device, rank: int) -> Tensor:
    """A key for one training step. It differs between ranks, which scripts usually seed alike."""
    return (torch.randint(_WORD + 1, (), device=device) + rank * 0x2545F491) & _WORD


def key_from_bytes(saved: Tensor) -> Tensor:
    """Keys are saved as four bytes in floats, which survive casting or averaging a state dict."""
    return (saved.round().long() << torch.arange(0, 32, 8, device=saved.device)).sum()


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words. Its factors are below 2^31, so int64 never overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)


def uniform(key: Tensor, *sizes: int) -> Tensor:
    """float64 in (0, 1). Each element depends on the key and its own indices, not on the sizes."""
    words = key = key.cpu() if key.is_mps else key  # which has no float64
    for size in sizes:
        words = _mix(
            (words.unsqueeze(-1) + torch.arange(size, device=key.device) * 0x61C88647) & _WORD
        )
    return (words.double() + 0.5) / 2**32


def normal(key: Tensor, *sizes: int) -> Tensor:
    return torch.special.ndtri(uniform(key, *sizes))


def gumbel(key: Tensor, *sizes: int) -> Tensor:
    """float32. On the CPU it is remembered, since it costs more than a small batch does."""
    if key.is_cpu and not torch.compiler.is_compiling():
        with contextlib.suppress(RuntimeError):  # torch.func may hide the key's value
            return torch.from_numpy(_remembered_gumbel(int(key), sizes))
    return _gumbel(key, sizes).to(key.device)


def _gumbel(key: Tensor, sizes: tuple[int, ...]) -> Tensor:
    return (-(-uniform(key, *sizes).log()).log()).float()


@functools.lru_cache(maxsize=64)
def _remembered_gumbel(key: int, sizes: tuple[int, ...]) -> np.ndarray:
    return _gumbel(torch.tensor(key, device="cpu"), sizes).numpy()
