"""Plain flash attention in Triton, as a baseline: no mask, and whole tiles of contiguous heads.

The method is FlashAttention-2's (Dao, 2023). As ours does, the backward pass sweeps twice, so that
it needs no atomics.
"""

import torch
import triton
import triton.language as tl

KERNELS = ("flash_forward", "flash_queries", "flash_keys")


@triton.jit
def _tile(x: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    return x + start * D + (tl.arange(0, ROWS)[:, None] * D + tl.arange(0, D)[None, :])


@triton.jit
def flash_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor, n: tl.tensor,
    scale: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64) * n
    own = head + tl.program_id(0) * ROWS
    queries = tl.load(_tile(q, own, ROWS, D))
    top, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, D), tl.float32)
    for start in range(0, n, COLS):
        dots = tl.dot(queries, tl.trans(tl.load(_tile(k + head * D, start, COLS, D))))
        new_top = tl.maximum(top, tl.max(dots, 1) * scale)
        weights, decay = tl.exp2(dots * scale - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        values = tl.load(_tile(v + head * D, start, COLS, D))
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
    tl.store(_tile(out, own, ROWS, D), weighted * (1 / total)[:, None])
    tl.store(lse + own + tl.arange(0, ROWS), top + tl.log2(total))


@triton.jit
def flash_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, grad: tl.tensor, dq: tl.tensor,
    lse: tl.tensor, deltas: tl.tensor, n: tl.tensor, scale: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64) * n
    own = head + tl.program_id(0) * ROWS
    queries, grads = tl.load(_tile(q, own, ROWS, D)), tl.load(_tile(grad, own, ROWS, D))
    delta = tl.sum(grads.to(tl.float32) * tl.load(_tile(out, own, ROWS, D)), 1)
    tl.store(deltas + own + tl.arange(0, ROWS), delta)
    top, total = tl.load(lse + own + tl.arange(0, ROWS)), tl.zeros((ROWS, D), tl.float32)
    for start in range(0, n, COLS):
        keys = tl.load(_tile(k + head * D, start, COLS, D))
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * scale - top[:, None])
        dots = tl.dot(grads, tl.trans(tl.load(_tile(v + head * D, start, COLS, D))))
        total = tl.dot((weights * (dots - delta[:, None])).to(keys.dtype), keys, total)
    tl.store(_tile(dq, own, ROWS, D), total * (scale * 0.6931471805599453))


@triton.jit
def flash_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    lse: tl.tensor, deltas: tl.tensor, n: tl.tensor, scale: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64) * n
    own = head + tl.program_id(0) * ROWS
    keys, values = tl.load(_tile(k, own, ROWS, D)), tl.load(_tile(v, own, ROWS, D))
    of_keys, of_values = tl.zeros((ROWS, D), tl.float32), tl.zeros((ROWS, D), tl.float32)
    for start in range(0, n, COLS):
        queries = tl.load(_tile(q + head * D, start, COLS, D))
        grads = tl.load(_tile(grad + head * D, start, COLS, D))
        top = tl.load(lse + head + start + tl.arange(0, COLS))
        delta = tl.load(deltas + head + start + tl.arange(0, COLS))
        weights = tl.exp2(tl.dot(keys, tl.trans(queries)) * scale - top[None, :])
        of_values = tl.dot(weights.to(grads.dtype), grads, of_values)
        slopes = weights * (tl.dot(values, tl.trans(grads)) - delta[None, :])
        of_keys = tl.dot(slopes.to(queries.dtype), queries, of_keys)
    tl.store(_tile(dk, own, ROWS, D), of_keys * (scale * 0.6931471805599453))
    tl.store(_tile(dv, own, ROWS, D), of_values)


def run(shape: tuple[int, ...], device: str, rows: int, cols: int, warps: int, stages: int) -> None:
    """Launches the three kernels."""
    batch, heads, n, d = shape
    q, k, v, out, grad, dq, dk, dv = torch.zeros(8, *shape, dtype=torch.bfloat16, device=device)
    lse, deltas = torch.zeros(2, batch, heads, n, device=device)
    grid, rest = (n // rows, batch * heads), (n, 1.4426950408889634 / d**0.5, rows, cols, d)
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    flash_forward[grid](q, k, v, out, lse, *rest, **options)
    flash_queries[grid](q, k, v, out, grad, dq, lse, deltas, *rest, **options)
    flash_keys[grid](q, k, v, grad, dk, dv, lse, deltas, *rest, **options)
