"""Two launches forward and four or five backward. Nothing here reads a tensor's values."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from bayes_kernels._ops.attention.problem import Gradients, Problem, split_sums
from bayes_kernels._ops.attention.triton import layout
from bayes_kernels._ops.attention.triton.layout import (
    Config,
    Far,
    Inputs,
    Saved,
    Scalars,
    Strided,
    Upstream,
    strided,
    tile_rows,
)
from bayes_kernels._ops.attention.triton.outputs import Results, attention_forward
from bayes_kernels._ops.attention.triton.parameter_grads import RUN, bias_parts, relaxed_parts
from bayes_kernels._ops.attention.triton.prepare import MASK_COLS, prepare_tables
from bayes_kernels._ops.attention.triton.token_grads import key_gradients, query_gradients
from bayes_kernels._runtime import tuning
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold
from bayes_kernels._runtime.triton import ceil_div
from bayes_kernels._runtime.triton_parts import sum_parts
from bayes_kernels._runtime.tuning import Tiles

# A summed gradient is split among programs of about this many warps in all: enough to fill a card.
SUMMING_WARPS = 4096


def forward(p: Problem, out: Tensor, var: Tensor | None, saved: Tensor) -> None:
    saves = len(saved) > layout.saved_layout(p, False).shape[0]
    tables = layout.unpack(p, saved, saves)
    inputs, s = _inputs(p, tables), _scalars(p)
    _prepare(p, tables, inputs, s)
    moments: list[Tensor | None] = [var if p.reduce == "mean_var" else None, None, None, None]
    if var is not None and p.reduce == "pooled":
        *by_run, by_token = split_sums(p, var)
        by_tile = [x.unflatten(2, (p.query.shape[1], -1)) for x in by_run]
        moments[1:] = *(x.transpose(1, 2) for x in by_tile), by_token.mT.unsqueeze(2)
    results = Results(_of_heads(out), *(_optional(x, p) for x in moments))
    _by_tile(attention_forward, p, inputs, s, results, _far(p, tables), p.reduce, saves)


def backward(
    p: Problem, saved: Tensor, grad_out: Tensor, grad_var: Tensor | None, grads: Gradients
) -> None:
    tables = layout.unpack(p, saved, True)
    inputs, s = _inputs(p, tables), _scalars(p)
    reduce = "mean" if p.reduce == "mean_var" and grad_var is None else p.reduce
    up = _empty_upstream(p, s, grad_out, reduce)
    given = _of_heads(grad_out), _optional(grad_var, p)
    weight = s.keep_scale / (1 if reduce == "none" else s.passes)
    dq, dk, dv = map(_of_heads, grads[:3])
    _by_tile(query_gradients, p, inputs, s, _far(p, tables), *given, up, weight, dq, reduce)
    _by_tile(key_gradients, p, inputs, s, up, weight, dk, dv, reduce == "mean")
    sums = [(_bias_parts(p, inputs, s, up), grads.bias)]
    if p.relaxed is not None:
        parts = _relaxed_parts(p, inputs, s, up, strided(tables.by_rank), p.relaxed.shape[1])
        sums.append((parts, grads.relaxed))
    sum_parts(sums, weight)


def _tuned(kernel: Any, p: Problem, run: Callable[[Tiles, Config], Any]) -> Any:
    name = kernel.__name__ + " fp32" * (p.query.dtype == torch.float32)
    key = tuning.Key(name, layout.padded_size(p))
    return tuning.launch(key, p.query, lambda tiles: run(tiles, layout.configure(p, tiles)))


def _by_tile(kernel: Any, p: Problem, inputs: Inputs, s: Scalars, *rest: Any) -> None:
    run = kernel[(len(p.query) * s.heads * _tiles(s),)]
    _tuned(kernel, p, lambda tiles, config: run(inputs, s, *rest, config, **tiles.options()))


def _bias_parts(p: Problem, inputs: Inputs, s: Scalars, up: Upstream) -> Tensor:
    def run(tiles: Tiles, config: Config) -> Tensor:
        each = s.heads * ceil_div(p.bias.shape[1], tiles.width + 1)
        count = _part_count(len(p.query) * ceil_div(s.n, RUN.value), each * tiles.warps)
        parts = _floats(p, count, p.bias.numel())
        bias_parts[(count * each,)](
            inputs, s, up, parts, count, len(p.query), config, **tiles.options()
        )
        return parts

    return _tuned(bias_parts, p, run)


def _relaxed_parts(
    p: Problem, inputs: Inputs, s: Scalars, up: Upstream, by_rank: Strided, size: int
) -> Tensor:
    def run(tiles: Tiles, config: Config) -> Tensor:
        each = s.passes * ceil_div(size, tiles.width) ** 2
        count = _part_count(len(p.query) * s.heads * ceil_div(s.n, size), each * tiles.warps)
        parts = _floats(p, count, s.passes * size * size)
        relaxed_parts[(count * each,)](
            inputs, s, up, by_rank, size, parts, count, len(p.query), size <= tiles.width, config,
            **tiles.options(),
        )  # fmt: skip
        return parts

    return _tuned(relaxed_parts, p, run)


def _part_count(items: int, warps_each: int) -> int:
    return min(items, ceil_div(SUMMING_WARPS, warps_each))


def _of_heads(x: Tensor) -> Strided:
    """The usual distances between rows are compiled in, which saves a tenth of a far loop."""
    heads, _, d = x.shape[-3:]
    usual = x.stride(-2) in (d, heads * d, 3 * heads * d)
    return strided(x)._replace(by_row=tl.constexpr(x.stride(-2))) if usual else strided(x)


def _optional(x: Tensor | None, p: Problem) -> Strided:
    """A tensor that is absent or empty is never touched; any pointer can stand for it."""
    return Strided(p.bias, 0, 0, 0, 0, 0) if x is None or not x.numel() else strided(x)


def _query_mask(p: Problem) -> Strided:
    """A batch of one keeps its stride, which would otherwise compile the kernels anew."""
    if p.query_mask is None:
        return _optional(None, p)
    by_batch, by_token = p.query_mask.stride()
    return Strided(p.query_mask, 0, by_batch, 0, 0, by_token)


def _far(p: Problem, tables: Saved) -> Far:
    output = _optional(tables.far_output, p)._replace(by_row=tl.constexpr(layout.padded_size(p)))
    return Far(output, _optional(tables.far_stats, p))


def _inputs(p: Problem, tables: Saved) -> Inputs:
    return Inputs(
        query=_of_heads(p.query),
        key=_of_heads(p.key),
        value=_of_heads(p.value),
        bias=Strided(p.bias, 0, 0, p.bias.stride(0), 0, p.bias.stride(1)),
        gentle=strided(tables.gentle),
        order=strided(tables.order),
        plan=strided(tables.plan),
        key_mask=strided(tables.key_mask),
        pair_mask=_optional(p.mask if layout.has_pair_mask(p) else None, p),
        query_mask=_query_mask(p),
        words=_optional(tables.words, p),
    )


def _scalars(p: Problem) -> Scalars:
    _, heads, n, _ = p.query.shape
    return Scalars(
        heads=heads,
        n=n,
        odd_tiles=2 * ceil_div(n, tile_rows(p)) + 1,
        passes=len(p.positions),
        radius=p.bias.shape[1] // 2,
        scale=p.scale,
        # Products are odd, so none equals this.
        keep_above=min((dropout_threshold(p.dropout_p) << 16) - 2**31, 2**31 - 1),
        keep_scale=dropout_scale(p.dropout_p),
    )


def _prepare(p: Problem, tables: Saved, inputs: Inputs, s: Scalars) -> None:
    by_pass, by_batch, by_token = p.positions.stride()
    # One sample keeps its stride, as in `_query_mask`, unless the batch shares it.
    by_batch *= p.positions.shape[1] == len(p.query)
    slices = tables.key_mask.shape[:2]
    counts = (
        p.positions.shape[:2].numel(),
        len(tables.plan) * _tiles(s),
        len(tables.by_rank),
        tables.words.shape[:2].numel(),
    )
    config = layout.configure(p, Tiles(0))
    masks = math.prod(slices) * ceil_div(layout.row_length(s.n), MASK_COLS.value)
    prepare_tables[(sum(counts) + s.heads + masks,)](
        inputs, s, Strided(p.positions, by_pass, by_batch, 0, 0, by_token),
        _optional(p.mask, p), slices[1],
        _optional(None if p.ranks is None else p.ranks[:, None, None], p),
        _optional(tables.by_rank, p), None if p.dropout_key is None else p.dropout_key.contiguous(),
        *counts, p.ranks is not None, config, **Tiles(0, config.scan // 128).options(),
    )  # fmt: skip


def _floats(p: Problem, *shape: int) -> Tensor:
    return p.bias.new_empty(shape, dtype=torch.float32)


def _tiles(s: Scalars) -> int:
    return s.odd_tiles // 2


def _empty_upstream(p: Problem, s: Scalars, grad_out: Tensor, reduce: str) -> Upstream:
    """Under "mean" every pass has the output's gradient, and so has the far field."""
    heads = p.query.shape[:2]
    grad = p.query.new_empty(s.passes, *p.query.shape) if reduce == "mean_var" else grad_out
    return Upstream(
        stats=strided(_floats(p, s.passes + 1, *heads, 3, _tiles(s) * tile_rows(p))),
        grad=_of_heads(grad),
        far_grad=_of_heads(grad_out if reduce == "mean" else p.query.new_empty(p.query.shape)),
        direct=strided(p.bias.new_empty(*heads, 1, layout.aligned(_tiles(s)), dtype=torch.int32)),
    )
