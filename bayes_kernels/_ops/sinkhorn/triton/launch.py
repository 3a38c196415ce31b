"""Chooses the kernel and its tiles. Nothing here reads a tensor's values."""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.triton import tuning_key
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._ops.sinkhorn.triton.hard import hard_samples
from bayes_kernels._ops.sinkhorn.triton.on_chip import sinkhorn_on_chip
from bayes_kernels._ops.sinkhorn.triton.streamed import Scratch, sinkhorn_streamed
from bayes_kernels._ops.sinkhorn.triton.tiles import LARGEST_INVERSE_TAU, VECTORS, Strided
from bayes_kernels._runtime import tuning
from bayes_kernels._runtime.triton import ceil_div, next_power_of_two

ON_CHIP_UP_TO = 128
ONE_LAUNCH_UP_TO = 256
# Elements of a tile: the fewest on chip, where small matrices share one, and those of a panel.
SMALLEST_TILE = 256
PANEL = 4096
# Every chunk reads every chunk's column sums, so chunks must be few and tall.
MOST_CHUNKS = 32
LEAST_HEIGHT = 32
_PHILOX_ROWS = 4  # one counter serves this many rows


def forward(p: Problem, out: Tensor) -> None:
    _launch(p, out, None)


def sample_hard(p: Problem, out: Tensor) -> None:
    count, n, _ = p.scores.shape
    items, key = p.n_samples * count, tuning_key(n)
    noisy = out if out.dtype == torch.float32 else _floats(p, *out.shape)
    arguments = (
        Strided(p.scores, 0, *p.scores.stride()), None if p.key is None else p.key.contiguous(),
        Strided(noisy, *noisy.stride()), Strided(out, *out.stride()),
        items, count, n, p.noise_scale, _PHILOX_ROWS, key.size,
    )  # fmt: skip
    tuning.launch(key, out, lambda tiles: hard_samples[(items,)](*arguments, **tiles.options()))


def backward(p: Problem, grad_out: Tensor, grad: Tensor) -> None:
    """Samples run side by side, and are summed afterwards: atomics would not be reproducible."""
    if p.n_samples == 1:
        _launch(p, grad.unsqueeze(0), grad_out)
        return
    each = grad.new_empty(grad_out.shape, dtype=torch.float32)
    _launch(p, each, grad_out)
    if grad.dtype == each.dtype:
        torch.sum(each, 0, out=grad)
    else:
        grad.copy_(each.sum(0))


def _launch(p: Problem, result: Tensor, upstream: Tensor | None) -> None:
    count, n, _ = p.scores.shape
    arguments = (
        Strided(p.scores, 0, *p.scores.stride()),
        None if p.sizes is None else p.sizes.contiguous(),
        None if p.key is None else p.key.contiguous(),
        Strided(result, *result.stride()),
        None if upstream is None else Strided(upstream, *upstream.stride()),
        p.n_samples * count, count, n, p.n_iters, p.noise_scale,
        min(1 / p.tau, LARGEST_INVERSE_TAU), p.tau_tensor,
    )  # fmt: skip
    (_on_chip if n <= ON_CHIP_UP_TO else _streamed)(p, arguments, upstream is not None)


def _on_chip(p: Problem, arguments: tuple[Any, ...], gradient: bool) -> None:
    count, n, _ = p.scores.shape
    cols = max(next_power_of_two(n), _PHILOX_ROWS)
    together = max(SMALLEST_TILE // cols**2, 1)
    programs = ceil_div(p.n_samples * count, together)
    history = _floats(p, programs * together, p.n_iters, VECTORS.value, cols) if gradient else None
    _run(sinkhorn_on_chip[(programs,)], p, together * cols**2, *arguments, history, together, cols)


def _streamed(p: Problem, arguments: tuple[Any, ...], gradient: bool) -> None:
    count, n, _ = p.scores.shape
    items, cols = p.n_samples * count, next_power_of_two(n)
    rows = max(PANEL // cols, _PHILOX_ROWS)
    width = _round_up(n, max(rows, 16))  # Triton vectorises on multiples of 16
    height = _round_up(max(ceil_div(n, MOST_CHUNKS), LEAST_HEIGHT), max(rows, 16))
    height = width if n <= ONE_LAUNCH_UP_TO else height
    chunks, slots = ceil_div(width, height), p.n_iters if gradient else 2
    e = _floats(p, items, width, width)
    scratch = Scratch(
        e=e,
        grad=torch.empty_like(e) if gradient else e,
        peaks=_floats(p, items, chunks, 2, cols),
        sums=_floats(p, items, 2, chunks, cols),
        history=_floats(p, items, slots, VECTORS.value, cols),
    )
    last = (1 + gradient) * p.n_iters + 1
    for steps in [(0, last)] if chunks == 1 else [(step, step) for step in range(last + 1)]:
        rest = scratch, *steps, chunks, slots, height, width, rows, cols
        _run(sinkhorn_streamed[(items * chunks,)], p, rows * cols, *arguments, *rest)


def _run(kernel: Any, p: Problem, elements: int, *arguments: Any) -> None:
    key = tuning.Key("sinkhorn", elements)
    tuning.launch(key, p.scores, lambda tiles: kernel(*arguments, **tiles.options()))


def _floats(p: Problem, *shape: int) -> Tensor:
    return p.scores.new_empty(shape, dtype=torch.float32)


def _round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
