"""The layer's steps, as calls of the CPU's kernels. All that they are given has been checked."""

import functools

import torch
from torch import Tensor

from bayes_kernels._ops.attention import cpu as attention
from bayes_kernels._ops.attention.api import PassMoments
from bayes_kernels._ops.attention.problem import Problem as Attention
from bayes_kernels._ops.attention.problem import split_sums, sums_size
from bayes_kernels._ops.encoder.problem import Affine, Layer, Scored, Scoring, Tokens
from bayes_kernels._ops.linear import cpu as linear
from bayes_kernels._ops.linear.problem import Problem as Linear
from bayes_kernels._ops.orders import cpu as orders
from bayes_kernels._ops.orders.problem import Problem as Orders
from bayes_kernels._ops.scores import cpu as scores
from bayes_kernels._ops.scores.problem import Batch
from bayes_kernels._ops.summary import cpu as summary
from bayes_kernels._ops.summary.problem import Problem as Summary

_NO_NORM = (None, None)


@functools.cache
def is_available(scored: bool) -> bool:
    needed = (linear, orders, attention, *((summary, scores) if scored else ()))
    return not any(kernels.why_missing() for kernels in needed)


def run(given: Tokens, layer: Layer, scoring: Scoring | None) -> tuple[Tensor, Scored | None]:
    x, real, first = given.x, given.real, layer.norm_first

    def stage(
        x: Tensor, weights: Affine, half: int, residual: Tensor | None = None, active: bool = False
    ) -> Tensor:
        """A half's norm goes before its first stage, or after the one that adds the residual."""
        norm, closes = layer.norm2 if half else layer.norm1, residual is not None
        before = norm if first and not closes else _NO_NORM
        after = norm if closes and not first else _NO_NORM
        relu, gelu = active and not layer.gelu, active and layer.gelu
        options = 0.0, relu, 0.0, layer.eps[half], gelu, None
        out = x.new_empty(*x.shape[:2], weights.weight.shape[0])
        linear.forward(
            Linear(x, *weights, residual, *after, *before, real, None, *options), out, None
        )
        return out

    mean, moments = _attend(stage(x, layer.in_proj, 0), given, layer, scoring is not None)
    x = stage(mean, layer.out_proj, 0, residual=x)
    features = stage(x, layer.linear1, 1, active=True)
    x = stage(features, layer.linear2, 1, residual=x)
    if scoring is None or moments is None:
        return x, None
    return x, _scored(x, real, moments, features, scoring)


def _attend(
    projected: Tensor, given: Tokens, layer: Layer, pooled: bool
) -> tuple[Tensor, PassMoments | None]:
    (batch, n, d), heads, real = given.x.shape, layer.bias.shape[0], given.real
    indices = projected.new_empty(layer.k + 1, 1 if real is None else batch, n, dtype=torch.int64)
    positions = indices[:-1]
    problem = Orders(layer.key, layer.logits, real, "fixed", layer.k, n, layer.spread)
    orders.draw(problem, positions, indices[-1])

    query, key, value = projected.view(batch, n, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
    tensors = query, key, value, layer.bias, None, positions, None, given.attention, real, None
    p = Attention(*tensors, 0.0, given.causal, (d // heads) ** -0.5, "pooled" if pooled else "mean")
    mean = projected.new_empty(batch, n, d)
    sums = projected.new_empty(sums_size(p)) if pooled else None
    attention.forward(p, mean.view(1, batch, n, heads, -1).transpose(2, 3), sums, mean)
    return mean, None if sums is None else PassMoments(*split_sums(p, sums))


def _scored(
    x: Tensor, real: Tensor | None, moments: PassMoments, features: Tensor, s: Scoring
) -> Scored:
    batch, n, d = x.shape
    new = x.new_empty
    out = Scored(
        new(batch), new(batch, n), new(batch), new(batch, n), new(batch), new(batch), new(batch, n)
    )
    pooled = new(batch, 2 * d), new(batch, features.shape[2])
    problem = Summary(moments.variance, moments.mean, features, real, moments.by_token)
    summary.forward(problem, (*pooled, out.spread, out.token_spread))
    weights = *s.from_moments, s.from_peaks, *s.norm, *s.head, s.log_temperature, *s.token_head
    rows = Batch(s.state, x, real, out.estimate, out.token_estimate)
    scores.estimates(rows, s.eps, (*pooled, *weights), out.estimate, out.token_estimate)  # type: ignore[arg-type]
    scores.distance_scores(rows, out.total, out.distance, out.token_total)
    return out
