"""Refuses bad arguments before any backend sees them."""

import math
from numbers import Real

import torch
from torch import Tensor

from bayes_kernels._runtime.library import define_op

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MAX_LENGTH = 2**30  # kernels hold token indices in 32 bits


def check_tensors(required: dict[str, Tensor], optional: dict[str, Tensor | None]) -> None:
    given = required | {name: x for name, x in optional.items() if x is not None}
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; expected a tensor")
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} is sparse or nested; expected a dense tensor")
        if x.device != given["query"].device:
            raise ValueError(f"{name} is on {x.device}; expected query's {given['query'].device}")


def _check_dtype(name: str, x: Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    if x.dtype not in allowed:
        expected = " or ".join(dict.fromkeys(map(str, allowed)))
        raise TypeError(f"{name} has dtype {x.dtype}; expected {expected}")


def _bad_shape(name: str, x: Tensor, expected: str) -> ValueError:
    return ValueError(f"{name} has shape {tuple(x.shape)}; expected {expected}")


def check_inputs(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, bias: Tensor
) -> None:
    _check_dtype("query", query, _FLOATS)
    if query.dim() != 4 or query.shape[3] == 0 or query.shape[2] > _MAX_LENGTH:
        raise _bad_shape("query", query, "(B, H, n, d) with d >= 1 and n <= 2**30")
    for name, x in (("key", key), ("value", value)):
        _check_dtype(name, x, (query.dtype,))
        if x.shape != query.shape:
            raise _bad_shape(name, x, f"query's {tuple(query.shape)}: this is self-attention")
    batch, heads, n, _ = query.shape
    _check_dtype("positions", positions, _INTEGERS)
    shared = positions.dim() == 2 or (positions.dim() == 3 and positions.shape[1] == 1)
    per_sample = positions.dim() == 3 and positions.shape[1] == batch
    if not (shared or per_sample) or positions.shape[-1] != n or positions.shape[0] == 0:
        raise _bad_shape("positions", positions, f"(k, {n}) or (k, {batch}, {n}) with k >= 1")
    _check_dtype("bias", bias, _FLOATS)
    if bias.dim() != 2 or bias.shape[0] != heads or bias.shape[1] % 2 == 0:
        raise _bad_shape("bias", bias, f"({heads}, 2R+1): an odd number of offsets for each head")


def check_mask(mask: Tensor | None, query: Tensor) -> None:
    if mask is None:
        return
    _check_dtype("attn_mask", mask, (torch.bool, query.dtype, torch.float32))
    full = (*query.shape[:3], query.shape[2])
    sizes = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.dim() > 4 or any(size != 1 and size != wanted for size, wanted in sizes):
        raise _bad_shape("attn_mask", mask, f"one that broadcasts to (B, H, n, n) = {full}")


def check_query_mask(query_mask: Tensor | None, query: Tensor) -> None:
    if query_mask is None:
        return
    _check_dtype("query_mask", query_mask, (torch.bool,))
    if query_mask.shape != (query.shape[0], query.shape[2]):
        raise _bad_shape("query_mask", query_mask, f"(B, n) = {query.shape[0], query.shape[2]}")


def check_relaxed(
    relaxed: Tensor | None, ranks: Tensor | None, query: Tensor, positions: Tensor
) -> None:
    if relaxed is not None:
        _check_dtype("relaxed", relaxed, _FLOATS)
        k, shape = positions.shape[0], relaxed.shape
        if relaxed.dim() != 3 or shape[0] != k or shape[1] != shape[2] or shape[1] == 0:
            raise _bad_shape("relaxed", relaxed, f"({k}, N, N) with N >= 1")
    if ranks is not None:
        _check_dtype("ranks", ranks, _INTEGERS)
        if ranks.shape != (query.shape[0], query.shape[2]):
            raise _bad_shape("ranks", ranks, f"(B, n) = {query.shape[0], query.shape[2]}")


def check_options(dropout_p: float, scale: float | None, reduce: str) -> None:
    if not isinstance(dropout_p, Real) or not 0 <= float(dropout_p) <= 1:
        raise ValueError(f"dropout_p is {dropout_p!r}; expected a number from 0 to 1")
    if scale is not None and not (isinstance(scale, Real) and abs(float(scale)) < math.inf):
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
    "checked_positions",
    "(Tensor positions, Tensor? ranks) -> Tensor",
    _checked_positions,
    lambda positions, ranks: torch.empty_like(positions),
)
