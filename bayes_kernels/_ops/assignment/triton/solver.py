"""Exact assignment by shortest augmenting paths, in float64. One program solves one matrix.

Every vector is indexed by column and stays in registers, so a step is one row's load and a few
reductions. They are of integers, which one warp reduces in one instruction.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from bayes_kernels._ops.assignment.triton import MOST_COLUMNS
from bayes_kernels._runtime.triton_parts import INF, any_of

_NONE, _COLUMN = tl.constexpr(2**31 - 1), tl.constexpr(MOST_COLUMNS - 1)
_ROW_SHIFT = tl.constexpr(MOST_COLUMNS.bit_length() - 1)


class Matrix(NamedTuple):
    ptr: Any
    by_row: Any  # its columns are adjacent
    sign: Any  # -1 to maximise
    rows: Any
    columns: Any  # at least as many


@triton.jit(do_not_specialize=["rows"])
def assignment(
    cost: tl.tensor, by_matrix: tl.tensor, by_row: tl.tensor, sign: tl.tensor, out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    item, j = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    row_of, solved = match(Matrix(cost + item * by_matrix, by_row, sign, rows, columns), SIZE)
    if solved:
        tl.store(out + item * rows + row_of, j, mask=row_of >= 0)
    else:
        tl.store(out + item * rows + j, -1, mask=j < rows)


@triton.jit
def match(cost: Matrix, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each column's row or -1; and false for NaN, -inf, or no matching that avoids +inf."""
    floors, prices, row_of, solved = _start(cost, SIZE)
    for row in range(cost.rows):
        if solved & ~any_of(row_of == row):
            prices, row_of, solved = _add_row(cost, floors, prices, row_of, row)
    return row_of, solved


@triton.jit
def _row(cost: Matrix, row: tl.tensor, j: tl.tensor) -> tl.tensor:
    at = cost.ptr + tl.cast(row, tl.int64) * cost.by_row + j
    return tl.where(j < cost.columns, cost.sign * tl.load(at, mask=j < cost.columns, other=0), INF)


@triton.jit
def _start(cost: Matrix, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's floor is its least cost. Taking it off keeps a huge row from rounding others away.

    A square matrix then starts from its columns' minima, and each row takes a column whose minimum
    it holds. Otherwise the free columns must share one price.
    """
    j = tl.arange(0, SIZE)
    floors = tl.zeros((SIZE,), cost.ptr.dtype.element_ty)
    least, holder = tl.full((SIZE,), INF, tl.float64), tl.full((SIZE,), -1, tl.int32)
    valid = tl.full((SIZE,), 1, tl.int1)
    for row in tl.range(cost.rows, num_stages=3 if SIZE <= 2048 else 1):
        given = _row(cost, row, j)
        floor = tl.min(given)
        floors = tl.where(j == row, floor, floors)
        above = given.to(tl.float64) - floor.to(tl.float64)
        valid &= above >= 0  # NaN, -inf and a row that is all +inf each give NaN
        least, holder = tl.minimum(least, above), tl.where(above < least, row, holder)
    prices = tl.where((cost.rows == cost.columns) & (least < INF), least, 0.0)
    holder = tl.where(prices == least, holder, -1)
    row_of = tl.full((SIZE,), -1, tl.int32)
    for row in range(cost.rows):
        row_of = tl.where(j == tl.min(tl.where(holder == row, j, _NONE)), row, row_of)
    return floors, prices, row_of, ~any_of(~valid)


@triton.jit
def _reduced(
    cost: Matrix, floors: tl.tensor, prices: tl.tensor, row: tl.tensor, j: tl.tensor
) -> tl.tensor:
    return (_row(cost, row, j).to(tl.float64) - _pick(floors, j == row).to(tl.float64)) - prices


@triton.jit
def _add_row(
    cost: Matrix, floors: tl.tensor, prices: tl.tensor, row_of: tl.tensor, start: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Dijkstra's search from a free row to the nearest free column. Each turn settles a column."""
    j = tl.arange(0, row_of.shape[0])
    distance = tl.maximum(_reduced(cost, floors, prices, start, j), 0.0)
    came_from, unsettled = tl.full(j.shape, -1, tl.int32), j < cost.columns
    reach, nearest = _nearest(distance, unsettled, row_of, j)
    while (nearest > _COLUMN) & (reach < INF):
        column = nearest & _COLUMN
        unsettled &= j != column
        reduced = _reduced(cost, floors, prices, (nearest >> _ROW_SHIFT) - 1, j)
        through = tl.maximum(reduced - _pick(reduced, j == column), 0.0) + reach
        shorter = unsettled & (through < distance)
        distance, came_from = (
            tl.where(shorter, through, distance),
            tl.where(shorter, column, came_from),
        )
        reach, nearest = _nearest(distance, unsettled, row_of, j)
    prices += tl.where(unsettled | (j >= cost.columns), 0.0, distance - reach)
    # Each row on the path moves to its next column. A column came from one settled before it.
    column = tl.where(reach < INF, nearest, -1)
    while column >= 0:
        before = tl.max(tl.where(j == column, came_from, -1))
        row = tl.max(tl.where(j == before, row_of, -1))
        row_of, column = tl.where(j == column, tl.where(before < 0, start, row), row_of), before
    return prices, row_of, reach < INF


@triton.jit
def _nearest(
    distance: tl.tensor, unsettled: tl.tensor, row_of: tl.tensor, j: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The least distance, and its column with that one's row + 1 above it.

    So a free column wins a tie, which keeps tied costs quadratic. The bits of floats that are not
    negative sort as integers do.
    """
    bits = tl.abs(tl.where(unsettled, distance, INF)).to(tl.int64, bitcast=True)
    high, low = (bits >> 32).to(tl.int32), bits.to(tl.int32) ^ -(2**31)
    least_high = tl.min(high)
    least_low = tl.min(tl.where(high == least_high, low, _NONE))
    wins = (high == least_high) & (low == least_low)
    nearest = tl.min(tl.where(wins, (row_of + 1) << _ROW_SHIFT | j, _NONE))
    return _joined(least_high, least_low ^ -(2**31)), nearest


@triton.jit
def _joined(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    bits = (high.to(tl.int64) << 32) | (low.to(tl.int64) & 0xFFFFFFFF)
    return bits.to(tl.float64, bitcast=True)


@triton.jit
def _pick(x: tl.tensor, marked: tl.tensor) -> tl.tensor:
    """The one entry that is marked."""
    if x.dtype == tl.float32:
        picked = tl.sum(tl.where(marked, x.to(tl.int32, bitcast=True), 0)).to(x.dtype, bitcast=True)
    else:
        bits = tl.where(marked, x.to(tl.int64, bitcast=True), 0)
        picked = _joined(tl.sum((bits >> 32).to(tl.int32)), tl.sum(bits.to(tl.int32)))
    return picked
