"""Chooses the kernel and its tiles. Nothing here reads a tensor's values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._ops.sinkhorn.triton.host import (
    PHILOX_ROWS,
    floats,
    round_up,
    run_tuned,
    strided,
    temperature,
)
from bayes_kernels._ops.sinkhorn.triton.plans.on_chip import plans_on_chip
from bayes_kernels._ops.sinkhorn.triton.plans.potentials import COLUMNS, ROWS
from bayes_kernels._ops.sinkhorn.triton.plans.scratch import FIELDS, Config, Scratch
from bayes_kernels._ops.sinkhorn.triton.plans.streamed import SWEEP_BOTH, launches, plans_streamed
from bayes_kernels._runtime import native, tuning
from bayes_kernels._runtime.triton import ceil_div, next_power_of_two

# On chip: the elements of a tile, which small matrices share, and the lines of a side.
SMALLEST_TILE, LARGEST_TILE = 256, 8192
LONGEST_ON_CHIP = 512
ONE_LAUNCH_UP_TO = 2**16  # elements
TILE = 4096
WIDEST_PANEL = 4096  # Past this shorter side, an iteration reads the matrix twice.
# A chunk's part of a reduction is as large as two of its lines, and is written and read.
LEAST_HEIGHT = 16
MOST_CHUNKS = 512
_COLLECTED = 32


def forward(p: Problem, out: Tensor, error: Tensor | None, counts: Tensor) -> None:
    _launch(p, (strided(out), error, _if_stops(p, counts), None, None, None), p.tol, False)


def backward(
    p: Problem, counts: Tensor, grad_out: Tensor, each: Tensor, grad_sums: Sequence[Tensor] | None
) -> None:
    """It repeats the iterations that the forward pass counted, and measures nothing."""
    tensors = strided(each), None, _if_stops(p, counts), strided(grad_out)
    _launch(p, (*tensors, *(grad_sums or (None, None))), None, True)


def _if_stops(p: Problem, counts: Tensor) -> Tensor | None:
    return None if p.tol is None else counts


def _launch(p: Problem, tensors: tuple[Any, ...], tol: float | None, gradient: bool) -> None:
    count, r, c = p.scores.shape
    arguments = (
        strided(p.scores),
        *native.contiguous(p.row_sums, p.col_sums, p.sizes, p.column_sizes, p.key), *tensors,
        p.n_samples * count, count, r, c, p.n_iters, p.noise_scale, *temperature(p), tol,
    )  # fmt: skip
    height, width = max(next_power_of_two(r), PHILOX_ROWS), next_power_of_two(c)
    if height * width <= LARGEST_TILE and max(height, width) <= LONGEST_ON_CHIP:
        _on_chip(p, arguments, gradient, height, width)
    else:
        _streamed(p, arguments, gradient)


def _on_chip(
    p: Problem, arguments: tuple[Any, ...], gradient: bool, height: int, width: int
) -> None:
    together = max(SMALLEST_TILE // (height * width), 1)
    programs = ceil_div(p.n_samples * len(p.scores), together)
    history = floats(p, programs * together, p.n_iters + 1, 2, height + width) if gradient else None
    key = tuning.Key("sinkhorn_plans", together * height * width)
    rest = history, p.log, together, height, width
    run_tuned(plans_on_chip[(programs,)], key, p, *arguments, *rest)


def _streamed(p: Problem, arguments: tuple[Any, ...], gradient: bool) -> None:
    count, r, c = p.scores.shape
    items, short, long = p.n_samples * count, *sorted((round_up(r, 4), round_up(c, 4)))
    block = min(next_power_of_two(short), TILE // LEAST_HEIGHT)
    panel = next_power_of_two(short) if short <= WIDEST_PANEL else 0
    height = long if r * c <= ONE_LAUNCH_UP_TO else ceil_div(long, MOST_CHUNKS)
    height = round_up(height, TILE // block)
    chunks, slots = ceil_div(long, height), p.n_iters + 1 if gradient else 2
    config = Config(
        long=(ROWS if r >= c else COLUMNS).value,
        alone=chunks == 1,
        elements=TILE,
        block=block,
        collected=min(block, _COLLECTED),
        panel=panel,
        # Each panel also updates the shorter side's totals, which pays only over a few lines.
        panel_elements=TILE if 4 * panel <= TILE else 2 * TILE,
        log=p.log,
        measures=not gradient and (p.tol is not None or p.return_error),
    )
    scratch = Scratch(
        d=floats(p, items, long, short),
        peaks=floats(p, items, 2, long + short),
        history=floats(p, items, slots, FIELDS.value, long + short),
        parts=floats(p, items, chunks, 2, short),
        notes=p.scores.new_empty((items, 3, chunks), dtype=torch.int32),
    )
    kernel = plans_streamed[(items * chunks,)]
    for kind, sweep in launches(config, p.n_iters, gradient):
        key = tuning.Key("sinkhorn_plans", config.panel_elements if kind is SWEEP_BOTH else TILE)
        run_tuned(kernel, key, p, *arguments, scratch, chunks, slots, height, sweep, kind, config)
