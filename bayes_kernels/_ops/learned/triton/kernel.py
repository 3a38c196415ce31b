"""A program draws one pass's hard sample, and places some tiles of tokens by it."""

import triton
import triton.language as tl

from bayes_kernels._ops.orders.triton.kernels import place_tokens, stored_slots
from bayes_kernels._ops.sinkhorn.triton import tiles
from bayes_kernels._ops.sinkhorn.triton.hard import noisy_match
from bayes_kernels._ops.sinkhorn.triton.tiles import Strided


@triton.jit(do_not_specialize=["batch", "n"])
def sample_orders(
    scores: tl.tensor, key: tl.tensor, tau: tl.tensor, mask: tl.tensor, scratch: tl.tensor,
    positions: tl.tensor, ranks: tl.tensor, relaxed: tl.tensor, saved: tl.tensor,
    k: tl.tensor, batch: tl.tensor, n: tl.tensor, block: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = max(512 // SIZE, 4)
    m, j = (tl.program_id(0) % k).to(tl.int64), tl.arange(0, SIZE)
    own = scratch + tl.program_id(0).to(tl.int64) * (block + 1) * block
    item, given = tiles.locate(m, k, k, block, None), Strided(scores, 0, block * block, block, 1)
    row_of, solved = noisy_match(
        given, item, key, 1.0, Strided(own, 0, 0, block, 1), block, ROWS, SIZE
    )
    slots = stored_slots(own + block * block, row_of, solved, block)
    place_tokens(None, slots, mask, positions, ranks, k, batch, n, block, 0, 0.0, "slots")
    if tl.program_id(0) < k:
        tl.store(saved + m * block + j, tl.where(solved, row_of, j), mask=j < block)
        for top in range(0, block, ROWS):
            row, col = tiles.indices(top, ROWS, SIZE)
            identity = tl.where(solved, (row == col).to(tl.float32), float("nan"))
            tiles.write(Strided(relaxed, 0, block * block, block, 1), item, row, col, identity)
    if tl.program_id(0) == 0:
        tl.store(saved + k * block, tl.load(tau).to(tl.float64).to(tl.int64, bitcast=True))
