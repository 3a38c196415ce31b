"""Hard samples of rectangles and blocks: a kernel on each side of `linear_assignment`."""

import triton
import triton.language as tl
from torch import Tensor

from bayes_kernels._ops.assignment.api import linear_assignment
from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.host import PHILOX_ROWS, in_fp32, strided
from bayes_kernels._ops.sinkhorn.triton.tiles import Strided
from bayes_kernels._runtime import native
from bayes_kernels._runtime.triton import ceil_div, next_power_of_two

TILE = 1024


def sample_hard(p: Problem, out: Tensor, solver: str) -> None:
    count, r, c = p.scores.shape
    width = min(next_power_of_two(c), TILE // PHILOX_ROWS)
    height, items = TILE // width, p.n_samples * count
    grid = (items * ceil_div(r, height) * ceil_div(c, width),)
    key, *sizes = native.contiguous(p.key, p.sizes, p.column_sizes)
    shape, noisy = (*sizes, items, count, r, c, height, width), in_fp32(p, out)
    # The noise is rounded apart from the sum, as in PyTorch: fusing them could flip a near tie.
    write_noisy_scores[grid](
        strided(p.scores), key, p.noise_scale, strided(noisy), *shape, enable_fp_fusion=False
    )
    given = [x.expand(p.n_samples, count) for x in sizes if x is not None]
    blocks = (given[0], given[1]) if len(given) == 2 else given[0] if given else None
    columns = linear_assignment(noisy, maximize=True, check=False, sizes=blocks, backend=solver)
    write_matchings[grid](columns, columns.amax(-1), strided(out), *shape, enable_fp_fusion=False)


@triton.jit(do_not_specialize=["items", "count"])
def write_noisy_scores(
    scores: Strided, key: tl.tensor, noise_scale: tl.tensor, noisy: Strided, sizes: tl.tensor,
    column_sizes: tl.tensor, items: tl.tensor, count: tl.tensor, r: tl.tensor, c: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    index, top, left = _own_tile(r, c, HEIGHT, WIDTH)
    item = tiles.locate_rectangle(index, items, count, r, c, sizes, column_sizes)
    row, col = tiles.indices(top, HEIGHT, WIDTH)
    x = tiles.read(scores, item, row, left + col, 0.0)
    tiles.write(noisy, item, row, left + col, tiles.add_noise(x, item, top, key, noise_scale, left))


@triton.jit(do_not_specialize=["items", "count"])
def write_matchings(
    columns: tl.tensor, highest: tl.tensor, result: Strided, sizes: tl.tensor,
    column_sizes: tl.tensor, items: tl.tensor, count: tl.tensor, r: tl.tensor, c: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """An item's `highest` column is -1 if it has no matching."""
    index, top, left = _own_tile(r, c, HEIGHT, WIDTH)
    item = tiles.locate_rectangle(index, items, count, r, c, sizes, column_sizes)
    row, col = tiles.indices(top, HEIGHT, WIDTH)
    matched = tl.load(columns + index * r + row, mask=row < r, other=-1) == left + col
    out = tl.where(tl.load(highest + index) < 0, float("nan"), matched.to(tl.float32))
    tiles.write(result, item, row, left + col, out)


@triton.jit
def _own_tile(r: tl.tensor, c: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """Its item, first row and first column."""
    down, across = tl.cdiv(r, HEIGHT), tl.cdiv(c, WIDTH)
    band = tl.program_id(0) // across
    return (band // down).to(tl.int64), band % down * HEIGHT, tl.program_id(0) % across * WIDTH
