"""Two launches forward and three backward. Nothing here reads a tensor's values."""

import math
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.attention.problem import Gradients, Problem
from bayes_kernels._ops.attention.triton import layout
from bayes_kernels._ops.attention.triton.gradients import attention_gradients
from bayes_kernels._ops.attention.triton.layout import (
    Config,
    Inputs,
    Saved,
    Scalars,
    Strided,
    Upstream,
    strided,
)
from bayes_kernels._ops.attention.triton.parameter_grads import SUM_TILE, Parts, sum_parts
from bayes_kernels._ops.attention.triton.passes import attention_forward, attention_statistics
from bayes_kernels._ops.attention.triton.prepare import MASK_COLS, prepare_tables
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold
from bayes_kernels._runtime.triton import ceil_div

# A summed gradient is split among about this many programs: a few for each multiprocessor.
SUMMING_PROGRAMS = 1024


def forward(p: Problem, out: Tensor, var: Tensor | None, saved: Tensor) -> Tensor | None:
    config, tables = layout.configure(p), layout.unpack(p, saved)
    inputs, s = _inputs(p, tables, config), _scalars(p, config)
    _prepare(p, tables, inputs, config)
    flags = _empty_flags(p, s) if config.shared else None
    attention_forward[(len(p.query) * s.heads * _tiles(s),)](
        inputs, s, strided(out), _optional(var, p), _optional(tables.mean, p), _optional(flags, p),
        p.reduce, config, **_options(config.rows, config),
    )  # fmt: skip
    return None if flags is None else flags[:, :, :, 0, : _tiles(s)].permute(1, 2, 0, 3)


def backward(
    p: Problem, saved: Tensor, grad_out: Tensor, grad_var: Tensor | None, grads: Gradients
) -> None:
    config, tables = layout.configure(p), layout.unpack(p, saved)
    inputs, s = _inputs(p, tables, config), _scalars(p, config)
    reduce = "mean" if p.reduce == "mean_var" and grad_var is None else p.reduce
    upstream = _empty_upstream(p, s, grad_out, reduce, config)
    attention_statistics[(len(p.query) * s.heads * _tiles(s),)](
        inputs, s, strided(grad_out), _optional(grad_var, p), _optional(tables.mean, p), upstream,
        reduce, config, **_options(config.rows, config),
    )  # fmt: skip

    weight = 1.0 if reduce == "none" else 1 / s.passes
    block = 0 if p.relaxed is None else p.relaxed.shape[1]
    bias, relaxed = _bias_parts(p, s, config), _relaxed_parts(p, s, block, config)
    token_tiles = ceil_div(s.n, config.cols) + ceil_div(s.n + config.shift, config.cols)
    programs = relaxed.programs + bias.programs + len(p.query) * s.heads * token_tiles
    attention_gradients[(programs,)](
        inputs, s, upstream, weight, *map(strided, grads[:3]),
        *bias, *relaxed, _optional(tables.by_rank, p), block, len(p.query),
        block > 0, config, **_options(config.cols, config),
    )  # fmt: skip

    columns = ceil_div(bias.size, SUM_TILE.value) + ceil_div(relaxed.size, SUM_TILE.value)
    grad_relaxed = grads.relaxed if block else grads.bias
    sum_parts[(columns,)](
        *bias[:3], grads.bias, *relaxed[:3], grad_relaxed, weight, enable_fp_fusion=True
    )


def _options(rows: int, config: Config) -> dict[str, Any]:
    return {"num_warps": max(rows // 16, 4), "num_stages": config.stages, "enable_fp_fusion": True}


def _optional(x: Tensor | None, p: Problem) -> Strided:
    """A tensor that is absent or empty is never touched; any pointer can stand for it."""
    return Strided(p.bias, 0, 0, 0, 0, 0) if x is None or not x.numel() else strided(x)


def _query_mask(p: Problem) -> Strided:
    """A batch of one keeps its stride, which would otherwise compile the kernels anew."""
    if p.query_mask is None:
        return _optional(None, p)
    by_batch, by_token = p.query_mask.stride()
    return Strided(p.query_mask, 0, by_batch, 0, 0, by_token)


def _inputs(p: Problem, tables: Saved, config: Config) -> Inputs:
    return Inputs(
        query=strided(p.query),
        key=strided(p.key),
        value=strided(p.value),
        bias=Strided(p.bias, 0, 0, p.bias.stride(0), 0, p.bias.stride(1)),
        order=strided(tables.order),
        key_mask=_optional(tables.key_mask, p),
        pair_mask=_optional(p.mask if config.pair_mask else None, p),
        query_mask=_query_mask(p),
        dropout_key=p.bias if p.dropout_key is None else p.dropout_key.contiguous(),
    )


def _scalars(p: Problem, config: Config) -> Scalars:
    _, heads, n, _ = p.query.shape
    radius = p.bias.shape[1] // 2
    return Scalars(
        heads=heads,
        n=n,
        odd_tiles=2 * ceil_div(n + config.shift, config.rows) + 1,
        passes=len(p.positions),
        radius=radius,
        margin=layout.margin(radius, config),
        scale=p.scale,
        keep_from=dropout_threshold(p.dropout_p),
        keep_scale=dropout_scale(p.dropout_p),
    )


def _prepare(p: Problem, tables: Saved, inputs: Inputs, config: Config) -> None:
    passes, samples, n = p.positions.shape
    by_pass, by_batch, by_token = p.positions.stride()
    rank_programs = 0 if p.ranks is None else len(p.ranks)
    mask_slices = (0, 0) if p.mask is None else p.mask.shape[:2]
    mask_programs = math.prod(mask_slices) * ceil_div(n, MASK_COLS.value)
    prepare_tables[(passes * samples + rank_programs + mask_programs,)](
        Strided(p.positions, by_pass, by_batch, 0, 0, by_token), inputs.order,
        _optional(None if p.ranks is None else p.ranks[:, None, None], p),
        _optional(tables.by_rank, p), _optional(p.mask, p), inputs.key_mask,
        n, p.bias.shape[1] // 2 if config.shared else 0, passes, mask_slices[1],
        passes * samples, rank_programs,
        p.ranks is not None, config.key_mask, config.pair_mask, config.causal,
        num_warps=8, enable_fp_fusion=True,
    )  # fmt: skip


def _tiles(s: Scalars) -> int:
    return s.odd_tiles // 2


def _empty_flags(p: Problem, s: Scalars) -> Tensor:
    row = layout.aligned(_tiles(s))
    return p.bias.new_empty(s.passes, len(p.query), s.heads, 1, row, dtype=torch.int32)


def _empty_upstream(
    p: Problem, s: Scalars, grad_out: Tensor, reduce: str, config: Config
) -> Upstream:
    """Under "mean" every pass has the output's gradient, and so has the far field."""
    grad = p.query.new_empty(s.passes, *p.query.shape) if reduce == "mean_var" else grad_out
    far_grad = p.query.new_empty(p.query.shape) if config.shared and reduce != "mean" else grad_out
    stats = (s.passes + config.shared, len(p.query), s.heads, 3, layout.aligned(s.n))
    return Upstream(
        stats=strided(p.bias.new_empty(stats)),
        grad=strided(grad),
        far_grad=strided(far_grad),
        direct=_optional(_empty_flags(p, s) if config.shared else None, p),
    )


def _bias_parts(p: Problem, s: Scalars, config: Config) -> Parts:
    tiles = s.heads * ceil_div(p.bias.shape[1], config.step)
    items = len(p.query) * s.passes * ceil_div(s.n, config.step)
    parts = min(items, ceil_div(SUMMING_PROGRAMS, tiles))
    return Parts(p.bias.new_empty(parts, p.bias.numel()), parts, p.bias.numel(), parts * tiles)


def _relaxed_parts(p: Problem, s: Scalars, block: int, config: Config) -> Parts:
    if not block:
        return Parts(p.bias, 0, 0, 0)
    tiles, size = s.passes * ceil_div(block, config.step) ** 2, s.passes * block * block
    items = len(p.query) * s.heads * ceil_div(s.n, block)
    parts = 2 * min(items, ceil_div(SUMMING_PROGRAMS, 2 * tiles))  # as a query, and as a key
    return Parts(p.bias.new_empty(parts, size), parts, size, parts * tiles)
