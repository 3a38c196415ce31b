"""What the kernels take: their structs of arguments, their tile sizes and the saved tables."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_kernels._ops.attention.problem import Problem
from bayes_kernels._runtime.op import Layout
from bayes_kernels._runtime.triton import ceil_div, dot_precision, next_power_of_two

# The length from which the passes share their far field.
SHARE_FROM = 1024
# Gathering one near key for each query is taken to cost as much as this many keys of a sweep.
GATHER_COST = 32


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
    order: Strided  # three rows: each token's slot, each slot's token, each token's reach
    key_mask: Strided  # one row, added to the scores: -inf for a key that no query sees
    pair_mask: Strided
    query_mask: Strided  # one row
    dropout_key: Any


class Scalars(NamedTuple):
    """Triton compiles anew as an integer in a struct becomes 1, or a multiple of 16.

    `do_not_specialize` does not reach in here, so nothing else that varies with B or n belongs.
    """

    heads: Any
    n: Any
    odd_tiles: Any  # 2 * tiles + 1, which is neither. Dividing n in a kernel costs a register
    passes: Any
    radius: Any
    margin: Any  # a query's window holds every key up to this many tokens away
    scale: Any
    keep_from: Any  # the dropout threshold
    keep_scale: Any


class Head(NamedTuple):
    """Inputs narrowed to one sample and head, with the scalars."""

    query: Strided
    key: Strided
    value: Strided
    bias: Strided
    order: Strided
    key_mask: Strided
    pair_mask: Strided
    query_mask: Strided
    seed: Any
    b: Any
    h: Any
    s: Scalars


class Upstream(NamedTuple):
    """What the first backward launch leaves for the second. The far field is pass number k."""

    stats: Strided  # three rows: the top score, 1 / the sum of weights, output . its gradient
    grad: Strided  # of each pass's output
    far_grad: Strided
    direct: Strided  # one row: 1 for each tile of queries that took the direct formula


class Config(NamedTuple):
    """What is fixed at compile time."""

    d: int
    padded_d: int
    precision: str
    unit: float  # scores are held times this
    table: int  # the size of the bias table on the chip, or 0 if the band is too wide for one
    causal: bool
    dropout: bool
    key_mask: bool
    pair_mask: bool
    query_mask: bool
    shared: bool  # whether there is a far field
    gather: bool  # whether near keys in it are gathered; if not, they force the direct formula
    ragged: bool  # whether a tile of it can hold a key that does not count
    rows: int  # queries in a tile
    cols: int  # keys in a far tile; it divides `rows`
    step: int  # keys in a tile of the direct formula; it divides `cols` and `shift`
    shift: int  # tiles of queries start this early, so that their windows are whole far tiles
    stages: int


def configure(p: Problem) -> Config:
    _, _, n, d = p.query.shape
    padded_d, width = max(16, next_power_of_two(d)), p.bias.shape[1]
    half, precision = p.query.dtype != torch.float32, dot_precision(p.query.dtype)
    shared = n >= SHARE_FROM and 2 * width <= n
    row_bytes = padded_d * p.query.element_size()
    cols = 64 if row_bytes <= 256 and (half or precision == "tf32") else 32
    # Base 2 saves a product for each score, but rounds it, and would overflow a mask of finfo.min.
    base_two = half and (p.mask is None or p.mask.dtype == torch.bool)
    return Config(
        d=d,
        padded_d=padded_d,
        precision=precision,
        unit=math.log2(math.e) if base_two else 1.0,
        table=max(32, next_power_of_two(width)) if width < 256 else 0,
        causal=p.is_causal,
        dropout=p.dropout_key is not None,
        key_mask=p.mask is not None,
        pair_mask=p.mask is not None and p.mask.shape[2] > 1 and p.mask.stride(2) != 0,
        query_mask=p.query_mask is not None,
        shared=shared,
        gather=shared and width * GATHER_COST <= n,
        ragged=shared and (p.mask is not None or n % cols != 0),
        rows=2 * cols if shared and row_bytes <= 128 and half else cols,
        cols=cols,
        step=cols // 2,
        shift=cols // 2 if shared else 0,
        stages=3 if row_bytes <= 128 else 2 if row_bytes <= 512 else 1,
    )


def margin(radius: int, config: Config) -> int:
    """Room for the band, and for tokens that move a few slots."""
    wanted = radius + config.cols // 8
    return config.shift + config.cols * max(ceil_div(wanted - config.shift, config.cols), 0)


def aligned(length: int) -> int:
    """The length of a table's row. Its strides then need no new kernel when B or n changes."""
    return 16 * ceil_div(length, 16)


def strided(x: Tensor) -> Strided:
    """Axes are matched from the right, and those of size 1 broadcast."""
    steps = [step if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True)]
    return Strided(x, *[0] * (5 - len(steps)), *steps)


class Saved(NamedTuple):
    """Views of the one tensor that forward hands to backward. Those not needed are empty."""

    mean: Tensor  # of the passes in fp32, for the gradient of the variance
    key_mask: Tensor
    order: Tensor
    by_rank: Tensor  # each rank's token. Last, because backward may drop `relaxed`


def _saved_shapes(p: Problem) -> list[tuple[int, ...]]:
    batch, row = p.query.shape[0], aligned(p.query.shape[2])
    return [
        tuple(p.query.shape) if p.reduce == "mean_var" else (0,),
        (0,) if p.mask is None else (*p.mask.shape[:2], 1, row),
        (*p.positions.shape[:2], 1, 3, row),
        (0,) if p.ranks is None else (batch, 1, 1, row),
    ]


def saved_layout(p: Problem) -> Layout:
    return Layout((sum(map(math.prod, _saved_shapes(p))),), torch.int32)


def unpack(p: Problem, saved: Tensor) -> Saved:
    shapes = _saved_shapes(p)
    sizes = [math.prod(shape) for shape in shapes]
    parts = saved.split_with_sizes([*sizes, len(saved) - sum(sizes)])
    mean, key_mask, order, by_rank = map(Tensor.view, parts, shapes)
    return Saved(mean.view(torch.float32), key_mask.view(torch.float32), order, by_rank)
