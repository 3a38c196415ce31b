"""Refuses bad arguments before any backend sees them."""

import math

import torch
from torch import Tensor

from bayes_kernels._ops.attention.problem import Problem
from bayes_kernels._runtime import limits
from bayes_kernels._runtime.checks import (
    FLOATS,
    INTEGERS,
    REAL,
    bad_shape,
    check_devices,
    check_dtype,
    check_key,
)
from bayes_kernels._runtime.library import define_op


def checked(p: Problem) -> Problem:
    check_devices(p)
    _check_inputs(p.query, p.key, p.value, p.positions, p.bias)
    _check_mask(p.mask, p.query)
    _check_query_mask(p.query_mask, p.query)
    _check_relaxed(p.relaxed, p.ranks, p.query, p.positions)
    check_options(p.dropout_p, p.scale, "mean" if p.reduce == "pooled" else p.reduce)
    check_key("dropout_key", p.dropout_key, p.dropout_p > 0)
    batch, _, n, _ = p.query.shape
    ranks = None if p.relaxed is None else p.ranks
    if p.relaxed is not None and ranks is None:
        ranks = torch.arange(n, device=p.query.device).expand(batch, n)
    return p._replace(
        positions=(p.positions if p.positions.dim() == 3 else p.positions.unsqueeze(1)).long(),
        ranks=None if ranks is None else ranks.long(),
        mask=None if p.mask is None else p.mask[(None,) * (4 - p.mask.dim())],
    )


def _check_inputs(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, bias: Tensor
) -> None:
    check_dtype("query", query, FLOATS)
    if query.dim() != 4 or query.shape[3] == 0 or query.shape[2] > limits.SIDE:
        raise bad_shape("query", query, "(B, H, n, d) with d >= 1 and n <= 2**30")
    for name, x in (("key", key), ("value", value)):
        check_dtype(name, x, (query.dtype,))
        if x.shape != query.shape:
            raise bad_shape(name, x, f"query's {tuple(query.shape)}: this is self-attention")
    batch, heads, n, _ = query.shape
    check_dtype("positions", positions, INTEGERS)
    shared = positions.dim() == 2 or (positions.dim() == 3 and positions.shape[1] == 1)
    per_sample = positions.dim() == 3 and positions.shape[1] == batch
    if not (shared or per_sample) or positions.shape[-1] != n or positions.shape[0] == 0:
        raise bad_shape("positions", positions, f"(k, {n}) or (k, {batch}, {n}) with k >= 1")
    check_dtype("bias", bias, FLOATS)
    if bias.dim() != 2 or bias.shape[0] != heads or bias.shape[1] % 2 == 0:
        raise bad_shape("bias", bias, f"({heads}, 2R+1): an odd number of offsets for each head")


def _check_mask(mask: Tensor | None, query: Tensor) -> None:
    if mask is None:
        return
    check_dtype("attn_mask", mask, (torch.bool, query.dtype, torch.float32))
    full = (*query.shape[:3], query.shape[2])
    sizes = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise bad_shape("attn_mask", mask, f"one that broadcasts to (B, H, n, n) = {full}")


def _check_query_mask(query_mask: Tensor | None, query: Tensor) -> None:
    if query_mask is None:
        return
    check_dtype("query_mask", query_mask, (torch.bool,))
    if query_mask.shape != (query.shape[0], query.shape[2]):
        raise bad_shape("query_mask", query_mask, f"(B, n) = {query.shape[0], query.shape[2]}")


def _check_relaxed(
    relaxed: Tensor | None, ranks: Tensor | None, query: Tensor, positions: Tensor
) -> None:
    if relaxed is not None:
        check_dtype("relaxed", relaxed, FLOATS)
        k, shape = positions.shape[0], relaxed.shape
        if relaxed.dim() != 3 or shape[0] != k or shape[1] != shape[2] or shape[1] == 0:
            raise bad_shape("relaxed", relaxed, f"({k}, N, N) with N >= 1")
    if ranks is not None:
        check_dtype("ranks", ranks, INTEGERS)
        if ranks.shape != (query.shape[0], query.shape[2]):
            raise bad_shape("ranks", ranks, f"(B, n) = {query.shape[0], query.shape[2]}")


def check_options(dropout_p: float, scale: float | None, reduce: str) -> None:
    if not isinstance(dropout_p, REAL) or not 0 <= float(dropout_p) <= 1:
        raise ValueError(f"dropout_p is {dropout_p!r}; expected a number from 0 to 1")
    if scale is not None and not (isinstance(scale, REAL) and abs(float(scale)) < math.inf):
        raise ValueError(f"scale is {scale!r}; expected a finite number or None")
    if reduce not in ("mean", "mean_var", "none"):
        raise ValueError(f"reduce is {reduce!r}; expected 'mean', 'mean_var' or 'none'")


def check_index_values(positions: Tensor, ranks: Tensor | None) -> None:
    """Reads the values, so it is for the CPU: on a GPU it would wait for the device."""
    n = positions.shape[-1]
    rule = f"each row to be a permutation of 0...{n - 1}"
    _check_distinct("positions", positions, 0, rule)
    if ranks is not None:
        _check_distinct("ranks", ranks, -1, f"distinct ranks below {n}, or -1 for padding")


def _check_distinct(name: str, rows: Tensor, lowest: int, expected: str) -> None:
    ordered = rows.sort().values
    outside = (ordered < lowest) | (ordered >= rows.shape[-1])
    repeated = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)
    for wrong, verb in ((outside, "holds"), (repeated, "repeats")):
        if wrong.any():
            index = wrong.nonzero()[0].tolist()
            row = index[:1] if rows.shape[1:-1] == (1,) else index[:-1]
            raise ValueError(
                f"{name}{row} {verb} {int(ordered[tuple(index)])}; expected {expected}"
            )


def _checked_positions(positions: Tensor, ranks: Tensor | None) -> Tensor:
    if positions.is_cpu:
        check_index_values(positions, ranks)
    return positions.clone()


# An op, so that the reference checks values under torch.compile and vmap too.
checked_positions = define_op(
    "bayes_kernels::checked_positions",
    "(Tensor positions, Tensor? ranks) -> Tensor",
    _checked_positions,
    lambda positions, ranks: torch.empty_like(positions),
)
