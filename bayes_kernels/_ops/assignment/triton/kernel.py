"""linear_assignment's kernel: a program finds one item's block, and writes its matching."""

import triton
import triton.language as tl

from bayes_kernels._ops.assignment.triton.solver import Matrix, match


@triton.jit(do_not_specialize=["rows", "turned", "unsolved"])
def assignment(
    cost: tl.tensor, by_matrix: tl.tensor, by_row: tl.tensor, sign: tl.tensor, gate: tl.float64,
    sizes: tl.tensor, column_sizes: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    turned: tl.tensor, unsolved: tl.tensor, GATED: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """`cost` has rows <= columns. If it is `turned`, `out` has an entry for each of its columns."""
    item, j = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    by_columns, by_column = turned != 0, 1
    length = tl.where(by_columns, columns, rows)
    if column_sizes is not None:
        r, c = _clamped(sizes + item, rows), _clamped(column_sizes + item, columns)
        tall = r > c
        rows, columns, by_columns = tl.minimum(r, c), tl.maximum(r, c), by_columns != tall
        by_row, by_column = tl.where(tall, 1, by_row), tl.where(tall, by_row, 1).to(tl.int64)
    elif sizes is not None:
        rows = _clamped(sizes + item, rows)
        columns = rows
    matrix = Matrix(cost + item * by_matrix, by_row, sign, rows, columns, by_column)
    if GATED:
        row_of, solved = match(matrix, SIZE, tl.full((), gate, tl.float64))
    else:
        row_of, solved = match(matrix, SIZE)
    out += item * length
    tl.store(out + j, tl.where(solved, tl.where(by_columns, row_of, -1), unsolved), mask=j < length)
    tl.debug_barrier()  # other threads may now overwrite some of those
    if solved & ~by_columns:
        tl.store(out + row_of, j, mask=row_of >= 0)


@triton.jit
def _clamped(size: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(size), 0), most).to(tl.int32)
