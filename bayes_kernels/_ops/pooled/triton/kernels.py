"""Each feature's maximum over tokens, and the gradients that go back to the tokens that won."""

import triton
import triton.language as tl

from bayes_kernels._runtime.triton_parts import any_of

COLS, FEATURES = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def peaks(
    features: tl.tensor, mask: tl.tensor, n: tl.tensor, size: tl.tensor, col: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Of a sample's (n, size) features: the maximum, and the first token with it or -1.

    The maximum is at least 0, and NaN if any is.
    """
    top, winner = tl.zeros((ROWS, COLS), tl.float32), tl.full((ROWS, COLS), -1, tl.int32)
    for start in tl.range(0, n, ROWS, num_stages=4):
        token = start + tl.arange(0, ROWS)[:, None]
        real = token < n
        if mask is not None:
            real = tl.load(mask + token, mask=real, other=0) != 0
        at = features + token.to(tl.int64) * size + col[None, :]
        x = tl.load(at, mask=real & (col[None, :] < size), other=0.0).to(tl.float32)
        winner = tl.where(x > top, token, winner)
        top = tl.maximum(top, x, propagate_nan=tl.PropagateNan.ALL)
    best = tl.max(tl.where(top == top, top, 0.0), 0)
    first = tl.min(tl.where((top == best[None, :]) & (winner >= 0), winner, n), 0)
    return best + tl.sum(tl.where(top == top, 0.0, top), 0), tl.where(first < n, first, -1)


@triton.jit(do_not_specialize=["n"])
def pooled_peaks(
    features: tl.tensor, mask: tl.tensor, out: tl.tensor, winners: tl.tensor, n: tl.tensor,
    size: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    chunks = tl.cdiv(size, COLS)
    b, col = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * COLS
    col += tl.arange(0, COLS)
    if mask is not None:
        mask += b * n
    top, winner = peaks(features + b * n * size, mask, n, size, col, ROWS)
    tl.store(out + b * size + col, top, mask=col < size)
    tl.store(winners + b * size + col, winner, mask=col < size)


@triton.jit
def _won(
    winners: tl.tensor, grad: tl.tensor, b: tl.tensor, feature: tl.tensor, size: tl.tensor,
    n: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Each feature's token, or -1, and its gradient."""
    at = tl.cast(b, tl.int64) * size + feature
    winner = tl.load(winners + at, mask=feature < size, other=-1)
    winner = tl.where(winner < n, winner, -1)
    return winner, tl.load(grad + at, mask=winner >= 0, other=0.0)


@triton.jit(do_not_specialize=["batch", "n"])
def pooled_gradients(
    x: tl.tensor, weight: tl.tensor, winners: tl.tensor, grad: tl.tensor,
    grad_x: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor,
    batch: tl.tensor, n: tl.tensor, width: tl.tensor, size: tl.tensor, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs own tiles of the weight's gradient, and the others of the tokens'."""
    chunks, feature_tiles = tl.cdiv(width, COLS), tl.cdiv(size, FEATURES)
    tile, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    col = chunk * COLS + tl.arange(0, COLS)[None, :]
    if tile < feature_tiles:
        own = tile * FEATURES + tl.arange(0, FEATURES)[:, None]
        weights, biases = (
            tl.zeros((FEATURES, COLS), tl.float32),
            tl.zeros((FEATURES, 1), tl.float32),
        )
        for b in range(batch):
            winner, pull = _won(winners, grad, b, own, size, n)
            at = x + (tl.cast(b, tl.int64) * n + winner) * width + col
            won = tl.load(at, mask=(winner >= 0) & (col < width), other=0.0)
            weights, biases = weights + pull.to(tl.float32) * won, biases + pull
        if grad_weight is not None:
            inside = (own < size) & (col < width)
            tl.store(grad_weight + own.to(tl.int64) * width + col, weights, mask=inside)
        if grad_bias is not None:  # noqa: SIM102
            if chunk == 0:
                tl.store(grad_bias + own, biases, mask=own < size)
    elif grad_x is not None:
        tiles = tl.cdiv(n, COLS)
        sample, first = (tile - feature_tiles) // tiles, (tile - feature_tiles) % tiles * COLS
        token, total = first + tl.arange(0, COLS)[:, None], tl.zeros((COLS, COLS), tl.float32)
        for start in range(0, size, FEATURES):
            feature = start + tl.arange(0, FEATURES)
            tokens, pulls = _won(winners, grad, sample, feature, size, n)
            if any_of((tokens >= first) & (tokens < first + COLS)):
                source = weight + feature.to(tl.int64)[:, None] * width + col
                rows = tl.load(source, mask=(feature < size)[:, None] & (col < width), other=0.0)
                picks = tl.where(tokens[None, :] == token, pulls[None, :], 0.0).to(rows.dtype)
                total = tl.dot(picks, rows, total, input_precision=PRECISION)
        target = grad_x + (sample.to(tl.int64) * n + token) * width + col
        tl.store(target, total, mask=(token < n) & (col < width))
