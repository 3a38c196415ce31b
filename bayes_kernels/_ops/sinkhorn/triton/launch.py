"""Chooses the kernel and tiles for a square with equal sums. It reads no tensor's values."""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.assignment.triton import tuning_key
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._ops.sinkhorn.triton.hard import hard_samples
from bayes_kernels._ops.sinkhorn.triton.host import (
    PHILOX_ROWS,
    floats,
    in_fp32,
    round_up,
    run_tuned,
    strided,
    temperature,
)
from bayes_kernels._ops.sinkhorn.triton.on_chip import sinkhorn_on_chip
from bayes_kernels._ops.sinkhorn.triton.streamed import Scratch, sinkhorn_streamed
from bayes_kernels._ops.sinkhorn.triton.tiles import VECTORS
from bayes_kernels._runtime import native, tuning
from bayes_kernels._runtime.triton import ceil_div, next_power_of_two

ON_CHIP_UP_TO = 128
ONE_LAUNCH_UP_TO = 256
# Elements of a tile: the fewest on chip, where small matrices share one, and those of a panel.
SMALLEST_TILE = 256
PANEL = 4096
# Every chunk reads every chunk's column sums, so chunks must be few and tall.
MOST_CHUNKS = 32
LEAST_HEIGHT = 32


def forward(p: Problem, out: Tensor) -> None:
    _launch(p, out, None)


def backward(p: Problem, grad_out: Tensor, each: Tensor) -> None:
    _launch(p, each, grad_out)


def sample_hard(p: Problem, out: Tensor) -> None:
    count, n, _ = p.scores.shape
    items, key = p.n_samples * count, tuning_key(n)
    arguments = (
        strided(p.scores), *native.contiguous(p.key), strided(in_fp32(p, out)), strided(out),
        items, count, n, p.noise_scale, PHILOX_ROWS, key.size,
    )  # fmt: skip
    run_tuned(hard_samples[(items,)], key, p, *arguments)


def _launch(p: Problem, result: Tensor, upstream: Tensor | None) -> None:
    count, n, _ = p.scores.shape
    arguments = (
        strided(p.scores), *native.contiguous(p.sizes, p.key), strided(result),
        None if upstream is None else strided(upstream),
        p.n_samples * count, count, n, p.n_iters, p.noise_scale, *temperature(p),
    )  # fmt: skip
    (_on_chip if n <= ON_CHIP_UP_TO else _streamed)(p, arguments, upstream is not None)


def _on_chip(p: Problem, arguments: tuple[Any, ...], gradient: bool) -> None:
    count, n, _ = p.scores.shape
    cols = max(next_power_of_two(n), PHILOX_ROWS)
    together = max(SMALLEST_TILE // cols**2, 1)
    programs = ceil_div(p.n_samples * count, together)
    history = floats(p, programs * together, p.n_iters, VECTORS.value, cols) if gradient else None
    _run(sinkhorn_on_chip[(programs,)], p, together * cols**2, *arguments, history, together, cols)


def _streamed(p: Problem, arguments: tuple[Any, ...], gradient: bool) -> None:
    count, n, _ = p.scores.shape
    items, cols = p.n_samples * count, next_power_of_two(n)
    rows = max(PANEL // cols, PHILOX_ROWS)
    width = round_up(n, max(rows, 16))  # Triton vectorises on multiples of 16
    height = round_up(max(ceil_div(n, MOST_CHUNKS), LEAST_HEIGHT), max(rows, 16))
    height = width if n <= ONE_LAUNCH_UP_TO else height
    chunks, slots = ceil_div(width, height), p.n_iters if gradient else 2
    e = floats(p, items, width, width)
    scratch = Scratch(
        e=e,
        grad=torch.empty_like(e) if gradient else e,
        peaks=floats(p, items, chunks, 2, cols),
        sums=floats(p, items, 2, chunks, cols),
        history=floats(p, items, slots, VECTORS.value, cols),
    )
    last = (1 + gradient) * p.n_iters + 1
    for steps in [(0, last)] if chunks == 1 else [(step, step) for step in range(last + 1)]:
        rest = scratch, *steps, chunks, slots, height, width, rows, cols
        _run(sinkhorn_streamed[(items * chunks,)], p, rows * cols, *arguments, *rest)


def _run(kernel: Any, p: Problem, elements: int, *arguments: Any) -> None:
    run_tuned(kernel, tuning.Key("sinkhorn", elements), p, *arguments)
