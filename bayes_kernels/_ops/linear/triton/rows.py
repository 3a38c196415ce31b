"""The steps on one side of a product, forward and backward. All tensors are contiguous rows.

Before it: norm, then dropout. After it: activation, dropout, residual, then norm. A program takes
a tile. A norm needs whole rows, so where a tile does not hold them it sweeps them again.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._runtime.triton_parts import seed_of

BEFORE, AFTER = map(tl.constexpr, range(2))  # also dropout's streams
_ROOT_HALF, _NORMAL_PEAK = tl.constexpr(0.7071067811865476), tl.constexpr(0.3989422804014327)


class Steps(NamedTuple):
    """A tensor is None if its step is left out."""

    width: Any
    mask: Any
    key: Any
    keep_from: Any
    keep_scale: Any
    norm_weight: Any
    norm_bias: Any
    eps: Any


class Config(NamedTuple):
    side: int
    activation: str  # "relu", "gelu" or ""
    rows: int
    cols: int  # a multiple of 128
    whole: bool  # whether a tile holds whole rows
    stages: int  # tiles in flight, in the backward pass


class Tile(NamedTuple):
    row: Any  # (rows, 1), int64
    real: Any  # (rows, 1): not masked, nor past the end
    start: Any  # its first column


@triton.jit
def _tile(s: Steps, count: tl.tensor, first: tl.tensor, start: tl.tensor, C: tl.constexpr) -> Tile:
    row = tl.cast(first, tl.int64) * C.rows + tl.arange(0, C.rows)[:, None]
    real = row < count
    if s.mask is not None:
        real = tl.load(s.mask + row, mask=real, other=0) != 0
    return Tile(row, real, start)


@triton.jit
def _columns(t: Tile, C: tl.constexpr) -> tl.tensor:
    return t.start + tl.arange(0, C.cols)[None, :]


@triton.jit
def _load(x: tl.tensor, s: Steps, t: Tile, C: tl.constexpr) -> tl.tensor:
    col = _columns(t, C)
    return tl.load(x + t.row * s.width + col, mask=t.real & (col < s.width), other=0.0).to(
        tl.float32
    )


@triton.jit
def _store(
    x: tl.tensor, tile: tl.tensor, s: Steps, count: tl.tensor, t: Tile, C: tl.constexpr
) -> None:
    col = _columns(t, C)
    inside = (t.row < count) & (col < s.width)
    tl.store(x + t.row * s.width + col, tl.where(t.real, tile, 0.0), mask=inside)


@triton.jit
def _vector(x: tl.tensor, s: Steps, t: Tile, C: tl.constexpr) -> tl.tensor:
    return tl.load(x + _columns(t, C), mask=_columns(t, C) < s.width, other=0.0).to(tl.float32)


@triton.jit
def _dropout(x: tl.tensor, s: Steps, t: Tile, C: tl.constexpr) -> tl.tensor:
    """With the bits that csrc/linear/cpu/dropout.h describes."""
    if s.key is not None:
        counter = t.start // 8 + tl.arange(0, C.cols // 8)[None, :]
        zero = tl.full((C.rows, C.cols // 8), 0, tl.int32)
        low, high = t.row.to(tl.int32) + zero, (t.row >> 32).to(tl.int32) + zero
        w0, w1, w2, w3 = tl.philox(seed_of(s.key), counter + zero, low, high, zero + C.side)
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3))
        kept = tl.join(words & 0xFFFF, words >> 16).to(tl.int32) >= s.keep_from
        kept = tl.permute(tl.reshape(kept, (C.rows, C.cols // 128, 16, 8)), (0, 1, 3, 2))
        x = tl.where(tl.reshape(kept, (C.rows, C.cols)), x * s.keep_scale, 0.0)
    return x


@triton.jit
def _normal_below(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * _ROOT_HALF)


@triton.jit
def _to_normalise(
    x: tl.tensor, residual: tl.tensor, s: Steps, t: Tile, FRESH: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """FRESH rows come from the product. Others are as the norm takes them."""
    tile = _load(x, s, t, C)
    if FRESH:
        if C.activation == "relu":
            tile = tl.where(tile < 0, 0.0, tile)
        elif C.activation == "gelu":
            tile *= _normal_below(tile)
        tile = _dropout(tile, s, t, C)
        if residual is not None:
            tile += _load(residual, s, t, C)
    return tile


@triton.jit
def _centred(tile: tl.tensor, mean: tl.tensor, s: Steps, t: Tile, C: tl.constexpr) -> tl.tensor:
    return tl.where(_columns(t, C) < s.width, tile - mean, 0.0)


@triton.jit
def _moments(
    tile: tl.tensor, x: tl.tensor, residual: tl.tensor, s: Steps, t: Tile,
    FRESH: tl.constexpr, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each row's mean, and the inverse of its deviation."""
    if C.whole:
        mean = tl.sum(tile, 1, keep_dims=True) / s.width
        centred = _centred(tile, mean, s, t, C)
        squares = tl.sum(centred * centred, 1, keep_dims=True)
    else:
        mean, squares = tl.full((C.rows, 1), 0, tl.float32), tl.full((C.rows, 1), 0, tl.float32)
        for start in range(0, s.width, C.cols):
            part = _to_normalise(x, residual, s, Tile(t.row, t.real, start), FRESH, C)
            mean += tl.sum(part, 1, keep_dims=True) / s.width
        for start in range(0, s.width, C.cols):
            other = Tile(t.row, t.real, start)
            part = _centred(_to_normalise(x, residual, s, other, FRESH, C), mean, s, other, C)
            squares += tl.sum(part * part, 1, keep_dims=True)
    return mean, tl.where(t.real, tl.rsqrt(squares / s.width + s.eps), 0.0)


@triton.jit
def _affine(unit: tl.tensor, s: Steps, t: Tile, C: tl.constexpr) -> tl.tensor:
    tile = unit * _vector(s.norm_weight, s, t, C)
    if s.norm_bias is not None:
        tile += _vector(s.norm_bias, s, t, C)
    return tile


@triton.jit(do_not_specialize=["count"])
def linear_rows(
    x: tl.tensor, residual: tl.tensor, out: tl.tensor, sums: tl.tensor, count: tl.tensor, s: Steps,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """`out` may be `x`, unless a norm sweeps the rows. `sums` receives what the norm takes."""
    chunks = tl.cdiv(s.width, C.cols)
    t = _tile(s, count, tl.program_id(0) // chunks, tl.program_id(0) % chunks * C.cols, C)
    tile = _to_normalise(x, residual, s, t, C.side == AFTER, C)
    if sums is not None:
        _store(sums, tile, s, count, t, C)
    if s.norm_weight is not None:
        mean, inverse = _moments(tile, x, residual, s, t, C.side == AFTER, C)
        tile = _affine((tile - mean) * inverse, s, t, C)
    if C.side == BEFORE:
        tile = _dropout(tile, s, t, C)
    _store(out, tile, s, count, t, C)


@triton.jit(do_not_specialize=["count"])
def zero_rows(out: tl.tensor, count: tl.tensor, s: Steps, C: tl.constexpr) -> None:
    """Touches the masked rows alone."""
    chunks = tl.cdiv(s.width, C.cols)
    t = _tile(s, count, tl.program_id(0) // chunks, tl.program_id(0) % chunks * C.cols, C)
    col = _columns(t, C)
    tl.store(out + t.row * s.width + col, 0.0, mask=~t.real & (t.row < count) & (col < s.width))


@triton.jit
def _upstream(grad: tl.tensor, s: Steps, t: Tile, C: tl.constexpr) -> tl.tensor:
    """The gradient of the norm's result, or of what stands in its place."""
    tile = _load(grad, s, t, C)
    return _dropout(tile, s, t, C) if C.side == BEFORE else tile


@triton.jit
def _through_norm(
    up: tl.tensor, unit: tl.tensor, mean: tl.tensor, inverse: tl.tensor,
    grad: tl.tensor, kept: tl.tensor, s: Steps, t: Tile, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pull = up * _vector(s.norm_weight, s, t, C)
    if C.whole:
        total, along = tl.sum(pull, 1, keep_dims=True), tl.sum(pull * unit, 1, keep_dims=True)
    else:
        total, along = tl.zeros_like(mean), tl.zeros_like(mean)
        for start in range(0, s.width, C.cols):
            other = Tile(t.row, t.real, start)
            part = _upstream(grad, s, other, C) * _vector(s.norm_weight, s, other, C)
            total += tl.sum(part, 1, keep_dims=True)
            along += tl.sum(part * (_load(kept, s, other, C) - mean) * inverse, 1, keep_dims=True)
    return (pull - (total + unit * along) / s.width) * inverse


@triton.jit(do_not_specialize=["count"])
def linear_rows_backward(
    grad: tl.tensor, kept: tl.tensor, out: tl.tensor, other_out: tl.tensor,
    bias_parts: tl.tensor, scale_parts: tl.tensor, shift_parts: tl.tensor,
    count: tl.tensor, s: Steps, C: tl.constexpr,
) -> None:  # fmt: skip
    """`out` receives the gradient of the steps' input, from `grad`, that of their result.

    After the product, `kept` is the op's saved tensor, and `other_out` the residual's gradient.
    Before it, `kept` is the input, and `other_out` the steps' result once more. Each program sums
    the gradients of the product's bias and of the norm's weight and bias into a row of parts.
    """
    chunks = tl.cdiv(s.width, C.cols)
    part, start = tl.program_id(0) // chunks, tl.program_id(0) % chunks * C.cols
    zeros = tl.full((C.rows, C.cols), 0, tl.float32)
    biases, scales, shifts = zeros, zeros, zeros
    parts = tl.num_programs(0) // chunks
    for first in tl.range(part, tl.cdiv(count, C.rows), parts, num_stages=C.stages):
        t = _tile(s, count, first, start, C)
        tile = zeros if grad is None else _upstream(grad, s, t, C)
        given = zeros if kept is None else _load(kept, s, t, C)
        if s.norm_weight is not None:
            mean, inverse = _moments(given, kept, None, s, t, False, C)
            unit = (given - mean) * inverse
            given, scales, shifts = _affine(unit, s, t, C), scales + tile * unit, shifts + tile
            if grad is not None:
                tile = _through_norm(tile, unit, mean, inverse, grad, kept, s, t, C)
        if other_out is not None:
            _store(
                other_out, _dropout(given, s, t, C) if C.side == BEFORE else tile, s, count, t, C
            )
        if C.activation == "relu":  # a result above 0 was also kept
            tile = tl.where(given > 0, tile * s.keep_scale, 0.0)
        elif C.side == AFTER:
            tile = _dropout(tile, s, t, C)
        if C.activation == "gelu":
            tile *= _normal_below(given) + given * _NORMAL_PEAK * tl.exp(-0.5 * given * given)
        if out is not None:
            _store(out, tile, s, count, t, C)
        biases += tile
    col = start + tl.arange(0, C.cols)
    _store_sum(bias_parts, biases, part, col, s.width)
    _store_sum(scale_parts, scales, part, col, s.width)
    _store_sum(shift_parts, shifts, part, col, s.width)


@triton.jit
def _store_sum(
    parts: tl.tensor, tile: tl.tensor, part: tl.tensor, col: tl.tensor, width: tl.tensor
) -> None:
    if parts is not None:
        tl.store(parts + part.to(tl.int64) * width + col, tl.sum(tile, 0), mask=col < width)
