"""Ragged batches: `sizes` limits each matrix to a block in its top-left corner.

A problem holds them as two tensors. `sizes` counts the rows, and the columns too if `column_sizes`
is None. They keep the batch's shape until their values are checked, by which a bad one is named.
"""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._runtime.checks import INTEGERS, bad_shape, check_dense, check_dtype

Sizes = Tensor | tuple[Tensor, Tensor] | None


def split(sizes: Any, matrices: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The user's argument as a problem's `sizes` and `column_sizes`."""
    if sizes is None:
        return None, None
    pair = isinstance(sizes, (tuple, list)) and len(sizes) == 2
    parts = tuple(sizes) if pair else (sizes,)
    for name, part in zip(_names(pair), parts, strict=False):
        if not isinstance(part, Tensor):
            raise TypeError(
                f"{name} is of type {type(part).__name__}; expected a tensor with a size for each "
                "matrix, or for sizes a pair of them, (rows, columns)"
            )
        check_dense({name: part}, {})
        if part.shape != matrices.shape[:-2]:
            raise bad_shape(name, part, f"{tuple(matrices.shape[:-2])}, one for each matrix")
    return parts[0], parts[1] if pair else None


def checked(
    sizes: Tensor | None, column_sizes: Tensor | None, count: int
) -> tuple[Tensor | None, Tensor | None]:
    """Both in int64, for `count` matrices."""
    if sizes is None:
        if column_sizes is not None:
            raise ValueError("column_sizes is given; expected sizes too")
        return None, None
    for name, part in zip(_names(column_sizes is not None), (sizes, column_sizes), strict=True):
        if part is not None:
            check_dtype(name, part, INTEGERS)
            if part.numel() != count:
                raise bad_shape(name, part, "one for each matrix")
    return sizes.long(), None if column_sizes is None else column_sizes.long()


def check_values(sizes: Tensor | None, column_sizes: Tensor | None, r: int, c: int) -> None:
    """A GPU is not waited for: its kernels clamp them."""
    if sizes is None or not sizes.is_cpu or not sizes.numel():
        return
    pair = column_sizes is not None
    parts = (sizes, r if pair else min(r, c)), (column_sizes, c)
    for name, (part, most) in zip(_names(pair), parts, strict=True):
        if part is None:
            continue
        lowest, highest = torch.aminmax(part)
        if int(lowest) < 0 or int(highest) > most:
            index = ((part < 0) | (part > most)).nonzero()[0].tolist()
            raise ValueError(
                f"{name}{index or ''} is {int(part[tuple(index)])}; expected 0 to {most}"
            )


def inside(sizes: Tensor, column_sizes: Tensor | None, r: int, c: int) -> tuple[Tensor, Tensor]:
    """Which rows (..., r) and columns (..., c) take part."""
    if column_sizes is None:
        sizes = column_sizes = sizes.clamp(max=torch.sym_min(r, c))
    rows, columns = (torch.arange(n, device=sizes.device) for n in (r, c))
    return rows < sizes.unsqueeze(-1), columns < column_sizes.unsqueeze(-1)


def _names(pair: bool) -> tuple[str, str]:
    return ("sizes[0]", "sizes[1]") if pair else ("sizes", "")
