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
    by_row: Any
    sign: Any  # -1 to maximise
    rows: Any
    columns: Any  # at least as many
    by_column: Any = tl.constexpr(1)


@triton.jit
def match(cost: Matrix, SIZE: tl.constexpr, gate: tl.tensor = None) -> tuple[tl.tensor, tl.tensor]:
    """Each column's row or -1; and false for NaN, -inf, or no matching that avoids +inf.

    With a float64 `gate`, any row may be left out at that cost, and a pair must cost less.
    """
    floors, prices, row_of, solved = _start(cost, gate, SIZE)
    for row in range(cost.rows):
        if solved & ~any_of(row_of == row):
            prices, row_of, solved = _add_row(cost, gate, floors, prices, row_of, row)
    return row_of, solved


@triton.jit
def _row(cost: Matrix, gate: tl.tensor, row: tl.tensor, j: tl.tensor) -> tl.tensor:
    at = cost.ptr + tl.cast(row, tl.int64) * cost.by_row + j * cost.by_column
    given = tl.where(j < cost.columns, cost.sign * tl.load(at, mask=j < cost.columns, other=0), INF)
    if gate is not None:
        given = tl.where(given.to(tl.float64) >= gate, INF, given)
    return given


@triton.jit
def _start(
    cost: Matrix, gate: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's floor is its least cost. Taking it off keeps a huge row from rounding others away.

    If every column will be matched, prices then start from the columns' minima. Otherwise the free
    columns must share one price. Each row takes a column at whose price it holds the minimum.
    """
    j = tl.arange(0, SIZE)
    floors = tl.zeros((SIZE,), cost.ptr.dtype.element_ty)
    least, holder = tl.full((SIZE,), INF, tl.float64), tl.full((SIZE,), -1, tl.int32)
    valid = tl.full((SIZE,), 1, tl.int1)
    for row in tl.range(cost.rows, num_stages=3 if SIZE <= 2048 else 1):
        given = _row(cost, gate, row, j)
        floor = tl.min(given)
        if gate is not None:
            floor = tl.where(floor == INF, 0.0, floor)  # such a row is just left out
        floors = tl.where(j == row, floor, floors)
        above = given.to(tl.float64) - floor.to(tl.float64)
        valid &= above >= 0  # NaN, -inf and a floor of +inf each give NaN
        least, holder = tl.minimum(least, above), tl.where(above < least, row, holder)
    if gate is None:
        prices = tl.where((cost.rows == cost.columns) & (least < INF), least, 0.0)
    else:
        prices = tl.zeros((SIZE,), tl.float64)
    holder = tl.where(prices == least, holder, -1)
    row_of = tl.full((SIZE,), -1, tl.int32)
    for row in range(cost.rows):
        row_of = tl.where(j == tl.min(tl.where(holder == row, j, _NONE)), row, row_of)
    return floors, prices, row_of, ~any_of(~valid)


@triton.jit
def _reduced(
    cost: Matrix,
    gate: tl.tensor,
    floors: tl.tensor,
    prices: tl.tensor,
    row: tl.tensor,
    j: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A row's costs less its floor and the prices; and that floor."""
    given = _row(cost, gate, row, j).to(tl.float64)
    floor = _pick(floors, j == row).to(tl.float64)
    return (given - floor) - prices, floor


@triton.jit
def _add_row(
    cost: Matrix, gate: tl.tensor, floors: tl.tensor, prices: tl.tensor, row_of: tl.tensor,
    start: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Dijkstra's search from a free row to the nearest free column. Each turn settles a column.

    With a gate, it may be shorter to end at a matched column, and pay the gate to leave its row
    out. The gate is only compared, and never enters a price, so a huge one rounds nothing away.
    """
    j = tl.arange(0, row_of.shape[0])
    reduced, floor = _reduced(cost, gate, floors, prices, start, j)
    distance = tl.maximum(reduced, 0.0)
    came_from, unsettled = tl.full(j.shape, -1, tl.int32), j < cost.columns
    # The shortest path that leaves a row out, less the gate; that row's column; the last distance.
    leaving, end, last = -floor, tl.full((), -1, tl.int32), tl.zeros((), tl.float64)
    reach, nearest = _nearest(distance, unsettled, row_of, j)
    while (nearest > _COLUMN) & _is_within(reach, gate, leaving):
        column = nearest & _COLUMN
        unsettled &= j != column
        reduced, floor = _reduced(cost, gate, floors, prices, (nearest >> _ROW_SHIFT) - 1, j)
        own = _pick(reduced, j == column)
        through = tl.maximum(reduced - own, 0.0) + reach
        shorter = unsettled & (through < distance)
        distance, came_from = (
            tl.where(shorter, through, distance),
            tl.where(shorter, column, came_from),
        )
        if gate is not None:
            without = (reach - own) - floor
            end = tl.where(without < leaving, column, end)
            leaving, last = tl.minimum(without, leaving), reach
        reach, nearest = _nearest(distance, unsettled, row_of, j)
    solved = _is_within(reach, gate, leaving)
    column = tl.where(solved, nearest, end)
    if gate is not None:
        reach, solved = tl.where(solved, reach, last), tl.full((), 1, tl.int1)
    prices += tl.where(unsettled | (j >= cost.columns), 0.0, distance - reach)
    # Each row on the path moves to its next column. A column came from one settled before it.
    while column >= 0:
        before = tl.max(tl.where(j == column, came_from, -1))
        row = tl.max(tl.where(j == before, row_of, -1))
        row_of, column = tl.where(j == column, tl.where(before < 0, start, row), row_of), before
    return prices, row_of, solved


@triton.jit
def _is_within(reach: tl.tensor, gate: tl.tensor, leaving: tl.tensor) -> tl.tensor:
    return reach < (INF if gate is None else gate + leaving)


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
