"""Three launches for a batch's scores or moments, and one to merge those into the state.

Triton is imported on the first call.
"""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.scores.problem import MOST_ROWS, Batch, Merge, Moments
from bayes_kernels._runtime import native, tuning
from bayes_kernels._runtime.triton import (
    DEVICE,
    ceil_div,
    next_power_of_two,
    on_device_of,
    why_missing,
)

__all__ = ["DEVICE", "DTYPES", "batch_moments", "distance_scores", "merged_moments", "why_missing"]

DTYPES = (torch.float32,)
_OPTIONS = tuning.Tiles(0).options()


def distance_scores(p: Batch, total: Tensor, distance: Tensor, token_total: Tensor) -> None:
    from bayes_kernels._ops.scores.triton.distances import SAMPLES, sample_scores

    if not p.tokens.numel():
        total.zero_(), distance.zero_()
        return
    with on_device_of(total):
        given, sizes = _measured(p, picks=None)
        grid = (ceil_div(len(total), SAMPLES.value),)
        sample_scores[grid](given, total, distance, token_total, *sizes, **_OPTIONS)


def batch_moments(p: Batch, out: Tensor) -> None:
    from bayes_kernels._ops.scores.triton.moments import COLS, batch_statistics

    if not p.tokens.numel():
        out.zero_()
        return
    d, picks = p.tokens.shape[2], out.new_empty(2, MOST_ROWS + 1, dtype=torch.int64)
    with on_device_of(out):
        given, sizes = _measured(p, picks)
        grid = (2 + 2 * ceil_div(d, COLS.value) ** 2,)
        batch_statistics[grid](given, picks, Moments.of(out, d), *sizes, **_OPTIONS)


def merged_moments(p: Merge, out: Tensor) -> None:
    from bayes_kernels._ops.scores.triton.merge import ROWS, merged_state

    block = min(max(next_power_of_two(p.d), 16), 64)
    parts = (Moments.of(x.contiguous(), p.d) for x in (p.state, p.batch, out))
    scratch = out.new_empty(2, ceil_div(p.d, block), block, block)
    with on_device_of(out):
        grid = (2 * (2 + ceil_div(p.d, ROWS.value)),)
        merged_state[grid](*parts, scratch, p.d, block, **tuning.Tiles(0, 8).options())


def _measured(p: Batch, picks: Tensor | None) -> tuple[Any, tuple[int, ...]]:
    """The batch with its mean tokens and their distances, as the kernels take it; and its sizes."""
    from bayes_kernels._ops.scores.triton import distances, means

    (batch, n, d), state = p.tokens.shape, p.state.contiguous()
    cols = min(max(next_power_of_two(d), 16), 128)
    chunks, blocks = ceil_div(d, means.COLS.value), ceil_div(d, cols)
    safe = state.new_empty(batch, chunks, dtype=torch.int32)
    found = state.new_empty(batch, d), safe, state.new_empty(blocks, batch * (n + 1))
    given = means.Given._make([Moments.of(state, d), *native.contiguous(*p[1:]), *found])
    picking = 0 if picks is None else 2
    means.sample_means[(picking + batch * chunks,)](given, picks, batch, n, d, **_OPTIONS)

    def run(tiles: tuning.Tiles) -> None:
        rows = ceil_div(batch, tiles.width) + ceil_div(batch * n, tiles.width)
        distances.whitened_squares[(rows * blocks,)](
            given, batch, n, d, tiles.width, cols, **tiles.options()
        )

    tuning.launch(tuning.Key("whitened_squares", cols), state, run)
    return given, (batch, n, d, blocks)
