"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) in PyTorch: the kernels' random stream."""

import collections
import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from bayes_kernels._runtime.library import in_backward

_WORD = 0xFFFFFFFF
# Hashes of the states of users' generators.
_DRAWN_FROM: collections.deque[int] = collections.deque(maxlen=2**16)
_LEFT_AT: dict[int, int] = {}


def draw_key(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Two 32-bit words as int64, drawn on the device so that a CUDA graph replay draws afresh."""
    if generator is None:  # torch.compile cannot trace the keyword with symbolic sizes
        return torch.randint(_WORD + 1, (2,), device=device)
    with contextlib.nullcontext() if torch.compiler.is_compiling() else _repeatably(generator):
        return torch.randint(_WORD + 1, (2,), device=device, generator=generator)


@contextlib.contextmanager
def _repeatably(generator: torch.Generator) -> Iterator[None]:
    """A checkpoint rewinds torch's own generators alone. Another must be where it was before."""

    def state() -> int:
        return hash(generator.get_state().numpy().tobytes())

    if not in_backward():
        _DRAWN_FROM.append(state())
        yield
        _LEFT_AT[id(generator)] = state()
        return
    if state() == _LEFT_AT.get(id(generator)) or state() not in _DRAWN_FROM:
        raise RuntimeError(
            "generator has moved on since the forward pass, so a checkpoint would give the "
            "gradient of another sample. Leave generator out, or seed it inside the checkpointed "
            "function."
        )
    yield


def philox(key: Tensor, c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor) -> Tensor:
    """Four random words (..., 4) for each counter. Words are held as int64, and broadcast.

    A round's two halves share their calls, along a leading axis: on a GPU each call is a launch.
    """
    c0, c1, c2, c3 = torch.broadcast_tensors(c0, c1, c2, c3)
    even, odd = torch.stack([c0, c2]), torch.stack([c1, c3])
    pair = (2, *[1] * c0.dim())
    first = (torch.arange(2, device=key.device) == 0).view(pair)
    # Each factor is taken less 2^32, so that no product overflows. The high word gets that back.
    factors = torch.where(first, 0xCD9E8D57 - 2**32, 0xD2511F53 - 2**32)
    rounds = torch.arange(10, device=key.device).view(10, *[1] * len(pair))
    for round_key in key.view(pair) + rounds * torch.where(first, 0x9E3779B9, 0xBB67AE85):
        swapped = even.flip(0)
        product = swapped * factors
        even, odd = (((product >> 32) + swapped) ^ odd ^ round_key) & _WORD, product
    odd = odd & _WORD
    return torch.stack([even[0], odd[0], even[1], odd[1]], dim=-1)


def dropout_threshold(p: float) -> int:
    """A weight is kept if its 16 random bits are at least this."""
    return round(p * 65536)


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0
