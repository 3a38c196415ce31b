"""What the kernels take: their structs of arguments, their constants and the saved tables."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_kernels._ops.attention.problem import Problem
from bayes_kernels._runtime import triton
from bayes_kernels._runtime.op import Layout
from bayes_kernels._runtime.triton import (
    ceil_div,
    dot_precision,
    is_interpreted,
    next_power_of_two,
)
from bayes_kernels._runtime.tuning import Tiles

# Gathering one near key for each query costs about as much as this many keys of a window.
GATHER_COST = 32
# Below this length no window is wide enough to repay the gathers' code and registers.
GATHER_FROM = 1024
PLAN_SIZE = 16
_WIDEST_HELD = 128
_USUAL_MOVE = 6  # slots, by which a tile's window may pass R and still be held


class Strided(NamedTuple):
    """A (passes, B, H, rows, columns) tensor. An axis that it lacks has stride 0."""

    ptr: Any
    by_pass: Any
    by_batch: Any
    by_head: Any
    by_row: Any
    by_col: Any


class Inputs(NamedTuple):
    query: Strided
    key: Strided
    value: Strided
    bias: Strided  # one row
    gentle: Strided  # one entry: whether the head's bias can be applied as a factor
    order: Strided  # three rows: each token's slot, each slot's token, and R - slot: the origin
    plan: Strided  # a row for each tile: see prepare.py
    key_mask: Strided  # one row, added to the scores: -inf for a key that no query sees
    pair_mask: Strided
    query_mask: Strided  # one row
    words: Strided  # two rows, for dropout: each token's as a query, and as a key


class Scalars(NamedTuple):
    """Triton compiles anew as an integer in a struct becomes 1, or a multiple of 16.

    `do_not_specialize` does not reach in here, so nothing else that varies with B or n belongs.
    """

    heads: Any
    n: Any
    odd_tiles: Any  # 2 * tiles + 1, which is neither
    passes: Any
    radius: Any
    scale: Any
    keep_above: Any  # a weight is kept if the product of its words is above this
    keep_scale: Any


class Head(NamedTuple):
    """Inputs narrowed to one sample and head, with the scalars."""

    query: Strided
    key: Strided
    value: Strided
    bias: Strided
    gentle: Strided
    order: Strided
    plan: Strided
    key_mask: Strided
    pair_mask: Strided
    query_mask: Strided
    words: Strided
    b: Any
    h: Any
    s: Scalars


class Far(NamedTuple):
    """Each query's softmax over its far field, which the backward pass starts from."""

    output: Strided
    stats: Strided  # two rows: the top score, and the sum of weights


class Upstream(NamedTuple):
    """What the first backward launch leaves for the others. The far field is pass number k."""

    stats: Strided  # three rows: see slopes.Stats
    grad: Strided  # of each pass's output
    far_grad: Strided
    direct: Strided  # one row: 1 for each tile of queries whose strays would cancel


class Config(NamedTuple):
    """What is fixed at compile time."""

    d: int
    padded_d: int
    precision: str
    unit: float  # scores are held times this
    late_scale: bool  # whether the top of the scaled scores is the scaled top of the products
    table: int  # the size of the bias table on the chip, or 0 if it is read from memory
    shuffles: bool  # whether the lanes of a warp hold that table
    causal: bool
    dropout: bool
    key_mask: bool
    pair_mask: bool
    planned_mask: bool  # whether the plan knows the mask: one of keys, which the heads share
    query_mask: bool
    straddles: bool  # whether a far tile may lie on both sides of the window: fewer, dearer tiles
    gather: bool  # whether a sample with wide windows gathers its strays instead
    reloads: bool  # whether operands take registers, and are better read again than kept
    awaits: bool  # see tiles.awaited. Only the H100 needs it, and its heirs cannot compile it
    scan: int  # tokens that a program of the plan reads at a time
    rows: int  # tokens that a program owns
    step: int  # tokens in a tile of the window
    held: int  # a window of up to so many keys stays in registers
    cols: int  # tokens in a tile of the far field


def configure(p: Problem, tiles: Tiles) -> Config:
    _, _, n, d = p.query.shape
    padded_d, width, rows = padded_size(p), p.bias.shape[1], tile_rows(p)
    half = p.query.dtype != torch.float32
    # Base 2 saves a product for each score, but rounds it, and would overflow a mask of finfo.min.
    base_two = half and (p.mask is None or p.mask.dtype == torch.bool)
    table = max(32, next_power_of_two(width)) if width < 256 and tiles.lookup != "load" else 0
    step = max(rows // 2, 16)
    held = step * ceil_div(rows + 2 * aligned(width // 2 + _USUAL_MOVE), step)
    # Beside the window's weights, the variance keeps four tiles of outputs, and the mean one.
    fits = padded_d * (1 if half else 2) <= (128 if p.reduce == "mean" else 64)
    return Config(
        d=d,
        padded_d=padded_d,
        precision=dot_precision(p.query.dtype),
        unit=math.log2(math.e) if base_two else 1.0,
        late_scale=base_two and p.scale > 0,
        table=table,
        shuffles=table == 32 and tiles.lookup == "shuffle" and not is_interpreted(),
        causal=p.is_causal,
        dropout=p.dropout_key is not None,
        key_mask=p.mask is not None,
        pair_mask=has_pair_mask(p),
        planned_mask=_has_planned_mask(p),
        query_mask=p.query_mask is not None,
        straddles=n < GATHER_FROM,
        gather=n >= GATHER_FROM and width * GATHER_COST <= n,
        reloads=triton.holds_operands(p.query),
        awaits=triton.architecture(p.query) == 90,
        scan=2048 if n >= GATHER_FROM else 512,
        rows=rows,
        step=step,
        held=held if fits and held <= _WIDEST_HELD else 0,
        cols=tiles.width,
    )


def tile_rows(p: Problem) -> int:
    """Not tuned, since the windows and the saved tables depend on it."""
    row_bytes = p.query.shape[3] * p.query.element_size()
    return 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16


def padded_size(p: Problem) -> int:
    return max(16, next_power_of_two(p.query.shape[3]))


def has_pair_mask(p: Problem) -> bool:
    return p.mask is not None and p.mask.shape[2] > 1 and p.mask.stride(2) != 0


def _has_planned_mask(p: Problem) -> bool:
    return p.mask is not None and p.mask.shape[1] == 1 and not has_pair_mask(p)


def row_length(n: int) -> int:
    """Of a table by token. A window may reach past n unmasked, and no stride needs a new kernel."""
    return aligned(n + _WIDEST_HELD)


def aligned(length: int) -> int:
    return 16 * ceil_div(length, 16)


def strided(x: Tensor) -> Strided:
    """Axes are matched from the right, and those of size 1 broadcast."""
    steps = [step if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True)]
    return Strided(x, *[0] * (5 - len(steps)), *steps)


class Saved(NamedTuple):
    """Views of the one tensor that forward hands to backward. Those not needed are empty."""

    far_output: Tensor
    far_stats: Tensor
    key_mask: Tensor
    gentle: Tensor
    order: Tensor
    plan: Tensor
    words: Tensor
    by_rank: Tensor  # each rank's token. Last, because backward may drop `relaxed`


def _saved_shapes(p: Problem, for_backward: bool) -> list[tuple[int, ...]]:
    """In 32-bit words. Each is a multiple of 16, so that all stay aligned."""
    batch, heads, n, _ = p.query.shape
    row, tiles = row_length(n), ceil_div(n, tile_rows(p))
    shared = p.positions.shape[1] == 1 and p.query_mask is None
    shared &= not _has_planned_mask(p) or p.mask.shape[0] == 1  # type: ignore[union-attr]
    whole = batch * for_backward, heads
    return [
        (*whole, tiles * tile_rows(p), padded_size(p) * p.query.element_size() // 4),
        (*whole, 2, tiles * tile_rows(p)),
        (*((1, 1) if p.mask is None else p.mask.shape[:2]), 1, row),
        (heads, 1, PLAN_SIZE),
        (*p.positions.shape[:2], 1, 3, row),
        (1 if shared else batch, 1, tiles, PLAN_SIZE),
        (0,) if p.dropout_key is None else (batch, heads, 2, row),
        (0,) if p.ranks is None else (batch, 1, 1, row),
    ]


def saved_layout(p: Problem, for_backward: bool) -> Layout:
    return Layout((sum(map(math.prod, _saved_shapes(p, for_backward))),), torch.int32)


def unpack(p: Problem, saved: Tensor, for_backward: bool) -> Saved:
    shapes = _saved_shapes(p, for_backward)
    sizes = [math.prod(shape) for shape in shapes]
    parts = saved.split_with_sizes([*sizes, len(saved) - sum(sizes)])
    output, stats, key_mask, *rest = map(Tensor.view, parts, shapes)
    floats = output.view(p.query.dtype), stats.view(torch.float32), key_mask.view(torch.float32)
    return Saved(*floats, *rest)
