"""Hard samples: a program draws one matrix's noise, matches it, and writes the matching."""

import triton
import triton.language as tl

from bayes_kernels._ops.assignment.triton.solver import Matrix, match
from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.tiles import Item, Strided


@triton.jit
def noisy_match(
    scores: Strided, item: Item, key: tl.tensor, noise_scale: tl.tensor, noisy: Strided,
    n: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`match` of the noisy scores, which it leaves in `noisy`."""
    for top in range(0, n, ROWS):
        row, col = tiles.indices(top, ROWS, COLS)
        x = tiles.add_noise(tiles.read(scores, item, row, col, 0.0), item, top, key, noise_scale)
        tiles.write(noisy, item, row, col, x)
    tl.debug_barrier()
    corner = noisy.ptr + item.sample * noisy.by_sample + item.matrix * noisy.by_matrix
    return match(Matrix(corner, noisy.by_row, -1.0, n, n), COLS)


@triton.jit(do_not_specialize=["items", "count"])
def hard_samples(
    scores: Strided, key: tl.tensor, noisy: Strided, result: Strided, items: tl.tensor,
    count: tl.tensor, n: tl.tensor, noise_scale: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """`noisy` is fp32 scratch, and may be `result`."""
    item = tiles.locate(tl.program_id(0).to(tl.int64), items, count, n, None)
    row_of, solved = noisy_match(scores, item, key, noise_scale, noisy, n, ROWS, COLS)
    tl.debug_barrier()
    for top in range(0, n, ROWS):
        row, col = tiles.indices(top, ROWS, COLS)
        matched = (row_of[None, None, :] == row).to(tl.float32)
        tiles.write(result, item, row, col, tl.where(solved, matched, float("nan")))
