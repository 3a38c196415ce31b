"""Sinkhorn's arithmetic on a tile of whole rows, (matrices, rows, columns).

After each step the matrix is `u_i K_ij v_j`, where `K_ij = 2^(E_ij + a_i + b_j)`.

- `E_ij = (x_ij - r_i - c_j) log2(e) / tau`. r_i is the largest noisy score of row i, and c_j the
  largest of column j once r is taken off, so at any tau each row and column of E peaks at 0. A
  small tau magnifies the rounding of x - r, so that is kept exactly, as a `Pair`.
- The shifts a and b are whole numbers. Each iteration first moves the exponents of u and v into
  them, which is exact. Every sum then lies within about a factor n of 1, and needs no maximum.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._runtime.triton_parts import INF, seed_of

LOG2_E = tl.constexpr(1.4426950408889634)
LARGEST_INVERSE_TAU = 1e300  # finite, or 0 / tau would be NaN
_SMALLEST_TAU = tl.constexpr(1 / LARGEST_INVERSE_TAU)
_LARGEST_FACTOR = tl.constexpr(2.0**100)
# The vectors kept for each iteration. V_BEFORE is v as the row step saw it.
A, U, B, V_BEFORE, V, VECTORS = map(tl.constexpr, range(6))


class Strided(NamedTuple):
    """A (samples, M, r, c) tensor."""

    ptr: Any
    by_sample: Any
    by_matrix: Any
    by_row: Any
    by_col: Any


class Pair(NamedTuple):
    """An exact sum of two fp32 numbers: float64 runs at 1/64 of their rate on consumer cards."""

    high: Any
    low: Any


class Item(NamedTuple):
    """One sample of one matrix, or several along the tile's first axis."""

    sample: Any
    matrix: Any
    r: Any  # 0 for an item past the last
    c: Any
    rows: Any  # of the block that takes part
    columns: Any


@triton.jit
def locate(
    index: tl.tensor, items: tl.tensor, count: tl.tensor, n: tl.tensor, sizes: tl.tensor
) -> Item:
    return locate_rectangle(index, items, count, n, n, sizes, None)


@triton.jit
def locate_rectangle(
    index: tl.tensor, items: tl.tensor, count: tl.tensor, r: tl.tensor, c: tl.tensor,
    sizes: tl.tensor, column_sizes: tl.tensor,
) -> Item:  # fmt: skip
    matrix = index % count
    height, width = tl.where(index < items, r, 0), tl.where(index < items, c, 0)
    rows, columns = height, width
    if column_sizes is not None:
        rows, columns = _clamped(sizes + matrix, height), _clamped(column_sizes + matrix, width)
    elif sizes is not None:
        rows = _clamped(sizes + matrix, tl.minimum(height, width))
        columns = rows
    return Item(index // count, matrix, height, width, rows, columns)


@triton.jit
def _clamped(size: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(size), 0), most).to(tl.int32)


@triton.jit
def indices(top: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple:
    return top + tl.arange(0, ROWS)[None, :, None], tl.arange(0, COLS)[None, None, :]


@triton.jit
def _address(x: Strided, item: Item, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    corner = x.ptr + item.sample * x.by_sample + item.matrix * x.by_matrix
    return corner + row.to(tl.int64) * x.by_row + col.to(tl.int64) * x.by_col


@triton.jit
def read(x: Strided, item: Item, row: tl.tensor, col: tl.tensor, other: tl.constexpr) -> tl.tensor:
    inside = (row < item.rows) & (col < item.columns)
    return tl.load(_address(x, item, row, col), mask=inside, other=other).to(tl.float32)


@triton.jit
def write(
    x: Strided, item: Item, row: tl.tensor, col: tl.tensor, tile: tl.tensor,
    outside: tl.constexpr = 0.0,
) -> None:  # fmt: skip
    tile = tl.where((row < item.rows) & (col < item.columns), tile, outside)
    tl.store(_address(x, item, row, col), tile, mask=(row < item.r) & (col < item.c))


@triton.jit
def gumbel(words: tl.tensor) -> tl.tensor:
    """Noise from each word's top 23 bits. The uniform is exact, and never 0 or 1."""
    uniform = ((words >> 9).to(tl.float32) + 0.5) * (2.0**-23)
    return -tl.log(-tl.log(uniform))


@triton.jit
def add_noise(
    x: tl.tensor, item: Item, top: tl.tensor, key: tl.tensor, noise_scale: tl.tensor,
    left: tl.tensor = 0,
) -> tl.tensor:  # fmt: skip
    """Element (s, m, i, j) takes word i % 4 of the Philox counter (j, i // 4, m, s)."""
    if key is not None:
        group, col = indices(top // 4, x.shape[1] // 4, x.shape[2])
        zero = tl.zeros((x.shape[0], x.shape[1] // 4, x.shape[2]), tl.uint32)
        w0, w1, w2, w3 = tl.philox(
            seed_of(key),
            zero + (left + col).to(tl.uint32),
            zero + group.to(tl.uint32),
            zero + item.matrix.to(tl.uint32),
            zero + item.sample.to(tl.uint32),
        )
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3))  # (matrices, groups, columns, 2, 2)
        x += noise_scale * gumbel(tl.reshape(tl.permute(words, (0, 1, 3, 4, 2)), x.shape))
    return x


@triton.jit
def inverse_of(tau: tl.tensor) -> tl.tensor:
    """Of a temperature in memory. One that is not finite and above 0 gives NaN."""
    value = tl.load(tau).to(tl.float64)
    inverse = 1.0 / tl.maximum(value, tl.full((), _SMALLEST_TAU, tl.float64))
    return tl.where((value > 0) & (value < INF), inverse, inverse * 0 * INF)


@triton.jit
def finite_peak(largest: tl.tensor) -> tl.tensor:
    return tl.where(largest == -INF, 0.0, largest)  # a line that is all forbidden stays -inf


@triton.jit
def below_row_peak(x: tl.tensor) -> Pair:
    return below(x, tl.max(x, 2, keep_dims=True))


@triton.jit
def below(x: tl.tensor, r: tl.tensor) -> Pair:
    """(x - r) / 2, which cannot overflow, by Dekker's sum."""
    a, b = 0.5 * x, -0.5 * finite_peak(r)
    high = a + b
    low = tl.where(tl.abs(a) > tl.abs(b), (a - high) + b, (b - high) + a)
    return Pair(high, tl.where(high == -INF, 0.0, low))


@triton.jit
def highest(x: Pair, AXIS: tl.constexpr) -> Pair:
    high = tl.max(x.high, AXIS, keep_dims=True)
    return Pair(high, tl.max(tl.where(x.high == high, x.low, -INF), AXIS, keep_dims=True))


@triton.jit
def higher(a: Pair, b: Pair) -> Pair:
    first = (a.high > b.high) | ((a.high == b.high) & (a.low > b.low))
    return Pair(tl.where(first, a.high, b.high), tl.where(first, a.low, b.low))


@triton.jit
def centred(x: Pair, c: Pair) -> tl.tensor:
    """x - c, rounded once it is small."""
    return (x.high - finite_peak(c.high)) + (x.low - c.low)


@triton.jit
def exponents(x: Pair, c: Pair, inverse_tau: tl.tensor) -> tl.tensor:
    return over_tau(centred(x, c), inverse_tau * (2 * LOG2_E))


@triton.jit
def first_scaling(c: Pair, inverse_tau: tl.tensor) -> tl.tensor:
    """The v that undoes c. Where it underflows, the column is too small to count in any row."""
    return tl.exp2(over_tau(c.high, inverse_tau * (2 * LOG2_E)))


@triton.jit
def absorb(shift: tl.tensor, scaling: tl.tensor) -> tuple:
    """Moves the scaling's exponent into the shift, and leaves its mantissa."""
    bits = scaling.to(tl.int32, bitcast=True)
    mantissa = ((bits & 0x7FFFFF) | 0x3F800000).to(tl.float32, bitcast=True)
    return shift + ((bits >> 23) - 127).to(tl.float32), mantissa


@triton.jit
def gibbs(e: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """K. The shifts are added first: their sum is exact, and cancels E where K matters."""
    return tl.exp2(e + (a + b))


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    return 1.0 / tl.where(total == 0, 1.0, total)


@triton.jit
def row_scaling(k: tl.tensor, v: tl.tensor) -> tl.tensor:
    return reciprocal(tl.sum(k * v, 2, keep_dims=True))


@triton.jit
def undo_iteration(
    grad: tl.tensor, column_sums: tl.tensor, ku: tl.tensor, v_before: tl.tensor, v: tl.tensor
) -> tl.tensor:
    """Takes the gradient of the matrix's logarithm back through a column step and a row step."""
    grad -= ku * (v * column_sums)
    return grad - ku * v_before * tl.sum(grad, 2, keep_dims=True)


@triton.jit
def over_tau(x: tl.tensor, inverse_tau: tl.tensor) -> tl.tensor:
    first, second = factors(inverse_tau)
    return x * first * second


@triton.jit
def factors(inverse_tau: tl.tensor) -> tuple:
    """Two, since 1 / tau may not fit in fp32."""
    first = _factor(inverse_tau)
    return first.to(tl.float32), _factor(inverse_tau / first).to(tl.float32)


@triton.jit
def _factor(x: tl.tensor) -> tl.tensor:
    """A float64 scalar, clamped. NaN stays."""
    most = tl.full((), _LARGEST_FACTOR, tl.float64)
    x = tl.full((), 1.0, tl.float64) * x
    return tl.where(x > most, most, tl.where(x < 1 / most, 1 / most, x))
