"""A rank's slot is the number of real ranks whose sort key is lower, so nothing is sorted.

A key is near its rank, or within its block, so only a few tiles need comparing.
"""

import triton
import triton.language as tl

from bayes_kernels._ops.assignment.triton.solver import Matrix, match
from bayes_kernels._ops.orders import triton as backend
from bayes_kernels._ops.orders.triton import noise
from bayes_kernels._runtime.triton_parts import INF

TILE, _SCAN = tl.constexpr(backend.TILE), tl.constexpr(512)


@triton.jit(do_not_specialize=["batch", "n", "reach"])
def draw_orders(
    source: tl.tensor, logits: tl.tensor, mask: tl.tensor, scratch: tl.tensor,
    positions: tl.tensor, ranks: tl.tensor, k: tl.tensor, batch: tl.tensor, n: tl.tensor,
    block: tl.tensor, reach: tl.tensor, spread: tl.float64, KIND: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one pass, and some tiles of tokens."""
    m, slots = tl.program_id(0) % k, None
    if KIND == "slots":
        slots = source + m.to(tl.int64) * block
    elif logits is not None:
        own = scratch + tl.program_id(0).to(tl.int64) * (block + 1) * block
        slots = _matched(logits, source, spread, m, own, block, SIZE)
    place_tokens(source, slots, mask, positions, ranks, k, batch, n, block, reach, spread, KIND)


@triton.jit
def place_tokens(
    source: tl.tensor, slots: tl.tensor, mask: tl.tensor, positions: tl.tensor, ranks: tl.tensor,
    k: tl.tensor, batch: tl.tensor, n: tl.tensor, block: tl.tensor, reach: tl.tensor,
    spread: tl.tensor, KIND: tl.constexpr,
) -> None:  # fmt: skip
    """By the pass's `slots`, or without them by jitter. Ranks `reach` apart never swap."""
    m, tiles = tl.program_id(0) % k, tl.cdiv(n, TILE)
    for item in range(tl.program_id(0) // k, batch * tiles, tl.num_programs(0) // k):
        sample, start = tl.cast(item // tiles, tl.int64), item % tiles * TILE
        token = start + tl.arange(0, TILE)
        real, before, length = token < n, start, n
        if mask is not None:
            real = tl.load(mask + sample * n + token, mask=real, other=0) != 0
            before, length = _counts(mask + sample * n, start, n)
        seen = before + tl.cumsum(real.to(tl.int32), 0)
        rank = tl.maximum(seen - 1, 0)
        if slots is None:
            first, last = tl.maximum(before - reach, 0), before + TILE + reach
        else:
            first, last = before // block * block, tl.cdiv(before + TILE, block) * block
        key, slot = _sort_keys(source, slots, m, rank, block, spread, KIND), first + 0 * rank
        for at in range(first, tl.minimum(last, length), TILE):
            others = at + tl.arange(0, TILE)
            theirs = _sort_keys(source, slots, m, others, block, spread, KIND)[None, :]
            tied = (theirs == key[:, None]) & (others[None, :] < rank[:, None])
            lower = ((theirs < key[:, None]) | tied) & (others < length)[None, :]
            slot += tl.sum(lower.to(tl.int32), 1)
        row = positions + (m * batch.to(tl.int64) + sample) * n
        tl.store(row + token, tl.where(real, slot, length + token - seen), mask=token < n)
        if m == 0:
            tl.store(ranks + sample * n + token, tl.where(real, rank, -1), mask=token < n)


@triton.jit
def _counts(mask: tl.tensor, start: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the real tokens before `start`, and of all."""
    before, total = tl.zeros((_SCAN,), tl.int32), tl.zeros((_SCAN,), tl.int32)
    for at in range(0, n, _SCAN):
        token = at + tl.arange(0, _SCAN)
        real = (tl.load(mask + token, mask=token < n, other=0) != 0).to(tl.int32)
        before, total = before + tl.where(token < start, real, 0), total + real
    return tl.sum(before), tl.sum(total)


@triton.jit
def _sort_keys(
    source: tl.tensor, slots: tl.tensor, m: tl.tensor, rank: tl.tensor, block: tl.tensor,
    spread: tl.tensor, KIND: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if slots is not None:
        slot = tl.minimum(tl.maximum(tl.load(slots + rank % block), 0), block - 1)
        key = rank // block * block + slot.to(tl.int32)
    else:
        if KIND == "fixed":
            word = noise.fixed_word(noise.fixed_word(noise.saved_word(source), m), rank)
        else:
            word = noise.fresh_word(source, m, rank)
        normal = noise.normal(word)
        key = tl.where(spread == INF, normal, rank.to(tl.float64) + spread * normal)
    return key


@triton.jit
def _matched(
    logits: tl.tensor, key: tl.tensor, unit: tl.tensor, m: tl.tensor, scratch: tl.tensor,
    block: tl.tensor, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Points to each rank's slot, which follow the noisy scores in the scratch."""
    ROWS: tl.constexpr = max(512 // SIZE, 1)
    word, j = noise.fixed_word(noise.saved_word(key), m), tl.arange(0, SIZE)
    logits += m.to(tl.int64) * block * block
    for top in range(0, block, ROWS):
        i = top + tl.arange(0, ROWS)[:, None]
        at, inside = i * block + j[None, :], (i < block) & (j[None, :] < block)
        gumbel = noise.gumbel(noise.fixed_word(noise.fixed_word(word, i), j[None, :]))
        given = tl.load(logits + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(scratch + at, tl.cast(unit, tl.float32) * given + gumbel, mask=inside)
    tl.debug_barrier()
    row_of, solved = match(Matrix(scratch, block, -1.0, block, block), SIZE)
    return stored_slots(scratch + block * block, row_of, solved, block)


@triton.jit
def stored_slots(
    slots: tl.tensor, row_of: tl.tensor, solved: tl.tensor, block: tl.tensor
) -> tl.tensor:
    """Writes each rank's slot there, as a float. Without a matching, the ranks keep their order."""
    j = tl.arange(0, row_of.shape[0])
    tl.store(slots + tl.where(solved, row_of, j), j.to(tl.float32), mask=j < block)
    tl.debug_barrier()
    return slots
