"""A program takes some channels of one sample's moments or features, or else its tokens."""

import triton
import triton.language as tl

from bayes_kernels._ops.pooled.triton.kernels import COLS, peaks
from bayes_kernels._ops.summary.problem import VARIANCE_FLOOR
from bayes_kernels._runtime.triton_parts import column_sums, real_count

_FLOOR = tl.constexpr(VARIANCE_FLOOR)
_TOKENS, _PARTS = tl.constexpr(64), tl.constexpr(16)


@triton.jit(do_not_specialize=["rows", "n", "m"])
def summary_forward(
    variance: tl.tensor, mean: tl.tensor, features: tl.tensor, mask: tl.tensor, by_token: tl.tensor,
    moments: tl.tensor, tops: tl.tensor, spread: tl.tensor, token_spread: tl.tensor,
    rows: tl.tensor, parts: tl.tensor, n: tl.tensor, d: tl.tensor, m: tl.tensor, c: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    of_moments, of_features = tl.cdiv(d, COLS), tl.cdiv(c, COLS)
    b = (tl.program_id(0) // (of_moments + of_features + 1)).to(tl.int64)
    chunk = tl.program_id(0) % (of_moments + of_features + 1) - 1
    if chunk < 0:
        total = tl.zeros((_TOKENS,), tl.float32)
        for start in range(0, n, _TOKENS):
            token, sums = start + tl.arange(0, _TOKENS), tl.zeros((_TOKENS, _PARTS), tl.float32)
            for first in range(0, parts, _PARTS):
                part = first + tl.arange(0, _PARTS)[None, :]
                at = by_token + (b * n + token[:, None]) * parts + part
                sums += tl.load(at, mask=(token[:, None] < n) & (part < parts), other=0.0)
            each = tl.sum(sums, 1) / d
            tl.store(token_spread + b * n + token, each, mask=token < n)
            total += each
        tl.store(spread + b, tl.sum(total) / tl.maximum(real_count(mask, b, n), 1))
    elif chunk < of_moments:
        col, count = chunk * COLS + tl.arange(0, COLS), tl.maximum(real_count(mask, b, n), 1)
        means = column_sums(mean + b * rows * d, rows, d, col, ROWS) / count
        variances = column_sums(variance + b * rows * d, rows, d, col, ROWS) / count
        tl.store(moments + b * 2 * d + col, means, mask=col < d)
        tl.store(moments + b * 2 * d + d + col, tl.sqrt_rn(variances + _FLOOR), mask=col < d)
    else:
        feature = (chunk - of_moments) * COLS + tl.arange(0, COLS)
        top = peaks(features + b * m * c, None, m, c, feature, ROWS)[0]
        tl.store(tops + b * c + feature, top, mask=feature < c)


@triton.jit
def _upstream(grad: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.zeros(at.shape, tl.float32) if grad is None else tl.load(grad + at, inside, 0.0)


@triton.jit(do_not_specialize=["n", "m"])
def summary_backward(
    variance: tl.tensor, features: tl.tensor, mask: tl.tensor,
    of_moments: tl.tensor, of_tops: tl.tensor, of_spread: tl.tensor, of_tokens: tl.tensor,
    grad_variance: tl.tensor, grad_mean: tl.tensor, grad_features: tl.tensor,
    n: tl.tensor, d: tl.tensor, m: tl.tensor, c: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The four `of_` are the results' gradients."""
    chunks = tl.cdiv(d, COLS) + tl.cdiv(c, COLS)
    b, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    if chunk < tl.cdiv(d, COLS):
        col, count = chunk * COLS + tl.arange(0, COLS), tl.maximum(real_count(mask, b, n), 1)
        to_mean = _upstream(of_moments, b * 2 * d + col, col < d) / count
        deviation = tl.sqrt_rn(column_sums(variance + b * n * d, n, d, col, ROWS) / count + _FLOOR)
        to_variance = _upstream(of_moments, b * 2 * d + d + col, col < d) / (2 * deviation)
        to_variance = (to_variance + _upstream(of_spread, b + 0 * col, col < d) / d) / count
        for start in range(0, n, ROWS):
            token = start + tl.arange(0, ROWS)[:, None]
            at, inside = (b * n + token) * d + col[None, :], (token < n) & (col[None, :] < d)
            if grad_mean is not None:
                tl.store(grad_mean + at, to_mean[None, :], mask=inside)
            if grad_variance is not None:
                by_token = _upstream(of_tokens, b * n + token, token < n) / d
                tl.store(grad_variance + at, to_variance[None, :] + by_token, mask=inside)
    elif grad_features is not None:
        feature = (chunk - tl.cdiv(d, COLS)) * COLS + tl.arange(0, COLS)
        winner = peaks(features + b * m * c, None, m, c, feature, ROWS)[1][None, :]
        pull = _upstream(of_tops, b * c + feature, feature < c)[None, :]
        for first in range(0, m, ROWS):
            row = first + tl.arange(0, ROWS)[:, None]
            target = grad_features + (b * m + row) * c + feature[None, :]
            tl.store(target, tl.where(row == winner, pull, 0.0), (row < m) & (feature[None, :] < c))
