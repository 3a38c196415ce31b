"""Runs PyTorch code that takes tokens one by one: without padding, and in pieces of a good size."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

# malloc maps an array of twice this size afresh, page by page, on each call.
MOST_ELEMENTS = 2**22
# With more real tokens than this, gathering them costs inference more than the padding does.
_FULLEST_GATHERED = 0.75


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` is (..., c), and `mask` is (...), with False at padding."""
    return x if mask is None else torch.where(mask.unsqueeze(-1), x, 0)


def map_tokens(function: Callable[..., Tensor], mask: Tensor | None, *xs: Tensor | None) -> Tensor:
    """`function(*xs)`, with zeros outside `mask`, where `xs` may hold anything.

    The function takes each row of the (..., c) tensors by itself, and returns a new tensor.
    """
    count = None if mask is None else _count(mask)
    if mask is None or (count is not None and count == mask.numel()):
        return function(*xs)
    differentiable = torch.is_grad_enabled() or torch.compiler.is_exporting()
    if not count:
        if differentiable:  # or a NaN would reach the weights' gradients
            xs = tuple(None if x is None else zero_padding(x, mask) for x in xs)
        return zero_padding(function(*xs), mask)
    flat = [None if x is None else x.flatten(0, -2) for x in xs]
    if count > _FULLEST_GATHERED * mask.numel() and not differentiable:
        out = function(*flat).index_fill_(0, (~mask).flatten().nonzero()[:, 0], 0)
    else:
        rows = mask.flatten().nonzero()[:, 0]
        real = function(*(None if x is None else x.index_select(0, rows) for x in flat))
        out = real.new_zeros(mask.numel(), real.shape[1]).index_copy_(0, rows, real)
    return out.unflatten(0, mask.shape)


def _count(mask: Tensor) -> int | None:
    """None where reading it would stall a GPU, or cannot be done: under tracing and vmap."""
    if mask.is_cpu and not torch.compiler.is_compiling():
        with contextlib.suppress(RuntimeError):
            return int(mask.sum())
    return None


def in_pieces(
    function: Callable[..., dict[str, Tensor]], width: int, x: Tensor, *rest: Tensor | None
) -> dict[str, Tensor]:
    """`function(x, *rest)`, a few samples at a time where that is faster.

    The function takes each sample of the (B, n, ...) tensors by itself, and makes temporaries of
    `width` numbers a token.
    """
    if not x.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return function(x, *rest)
    size = max(MOST_ELEMENTS // max(x.shape[1] * width, 1), 1)
    if 2 * size > len(x):  # each piece reads the weights again
        return function(x, *rest)
    pieces = [
        function(*(None if y is None else y[at : at + size] for y in (x, *rest)))
        for at in range(0, len(x), size)
    ]
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
