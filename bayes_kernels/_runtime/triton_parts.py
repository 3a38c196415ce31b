"""Triton code that several ops share: Philox keys, counts, and sums in a fixed order."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from bayes_kernels._runtime.triton import ceil_div

INF = tl.constexpr(float("inf"))
_PARTS, _COLUMNS, _SCAN = tl.constexpr(128), tl.constexpr(32), tl.constexpr(512)


@triton.jit
def seed_of(key: tl.tensor) -> tl.tensor:
    """For tl.philox, from the two words of `draw_key`."""
    return tl.load(key) | (tl.load(key + 1) << 32)


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def real_count(mask: tl.tensor, b: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Of sample b, under a contiguous (B, n) mask or None."""
    count = tl.cast(n, tl.int32)
    if mask is not None:
        counts = tl.zeros((_SCAN,), tl.int32)
        for start in range(0, n, _SCAN):
            token = start + tl.arange(0, _SCAN)
            at = mask + tl.cast(b, tl.int64) * n + token
            counts += (tl.load(at, mask=token < n, other=0) != 0).to(tl.int32)
        count = tl.sum(counts)
    return count


@triton.jit
def column_sums(
    x: tl.tensor, rows: tl.tensor, width: tl.tensor, col: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Of some columns of a contiguous matrix, in fp32."""
    total = tl.zeros((ROWS, col.shape[0]), tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (row < rows) & (col[None, :] < width)
        total += tl.load(x + row * width + col[None, :], mask=inside, other=0.0)
    return tl.sum(total, 0)


def sum_parts(pairs: Sequence[tuple[Tensor, Tensor]], weight: float = 1.0) -> None:
    """For each (parts, total), in one launch: `total = weight * parts.sum(0)`. All are contiguous.

    Programs write rows of their own and this adds them, since atomics would not be repeatable.
    """
    if pairs:
        parts, totals = zip(*pairs, strict=True)
        # Doubled and made odd, so that Triton does not compile anew as a count becomes 1 or 16.
        counts = tuple(2 * len(x) + 1 for x in parts)
        sizes = tuple(x.numel() for x in totals)
        grid = ceil_div(max(sizes), _COLUMNS.value), len(pairs)
        summed_parts[grid](parts, counts, totals, sizes, weight, enable_fp_fusion=True)


@triton.jit
def summed_parts(
    parts: tl.tuple, counts: tl.tuple, totals: tl.tuple, sizes: tl.tuple, weight: tl.tensor
) -> None:
    cols = tl.program_id(0).to(tl.int64) * _COLUMNS + tl.arange(0, _COLUMNS)
    for which in tl.static_range(len(parts)):
        if (tl.program_id(1) == which) & (tl.program_id(0) * _COLUMNS < sizes[which]):
            total = column_sums(parts[which], counts[which] >> 1, sizes[which], cols, _PARTS)
            tl.store(totals[which] + cols, weight * total, mask=cols < sizes[which])
