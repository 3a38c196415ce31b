"""From the user's `row_sums` and `col_sums` to a problem's."""

import math
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._runtime.checks import FLOATS, INTEGERS, bad_shape, check_dtype
from bayes_kernels._runtime.library import define_op, in_forward_mode

_NAMES = ("row_sums", "col_sums")
_TOLERANCE = 1e-4  # between the totals, unless a dtype rounds by more


def completed(
    row_sums: Tensor | None,
    col_sums: Tensor | None,
    scores: Tensor,
    inside: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:
    """(M, r) and (M, c), with zeros outside the blocks. One that is None shares the other's total.

    Bad values are refused on the CPU. A GPU is not waited for: there they make their matrix NaN.
    """
    batch, (r, c) = scores.shape[:-2], scores.shape[-2:]
    if inside is None:
        inside = scores.new_ones(r, dtype=torch.bool), scores.new_ones(c, dtype=torch.bool)
    # An empty block has nothing to share out.
    taking_part = [inside[side] & inside[1 - side].any(-1, keepdim=True) for side in (0, 1)]
    given = row_sums, col_sums
    sums = {
        side: _broadcast(_NAMES[side], x, scores, (*batch, (r, c)[side])).where(
            taking_part[side], 0
        )
        for side, x in enumerate(given)
        if x is not None
    }
    floats = [x.dtype for x in given if x is not None and x.is_floating_point()]
    tolerance = max([_TOLERANCE, *(2 * torch.finfo(dtype).eps for dtype in floats)])
    valid = _are_valid(*[sums[s].detach() if s in sums else None for s in (0, 1)], tolerance)
    for side in (0, 1):
        if side not in sums:
            count = taking_part[side].sum(-1, keepdim=True).clamp(min=1)
            sums[side] = (sums[1 - side].sum(-1, keepdim=True) / count).where(taking_part[side], 0)
    a, b = (sums[side].where(valid.unsqueeze(-1), math.nan) for side in (0, 1))
    return a.reshape(math.prod(batch), r), b.reshape(math.prod(batch), c)


def _broadcast(name: str, x: Tensor, scores: Tensor, shape: tuple[int, ...]) -> Tensor:
    check_dtype(name, x, (*FLOATS, *INTEGERS))
    if x.device != scores.device:
        raise ValueError(f"{name} is on {x.device}; expected {scores.device}, as for scores")
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.dim() > len(shape) or any(own != 1 and own != wanted for own, wanted in pairs):
        raise bad_shape(name, x, f"one that broadcasts to {shape}")
    dtype = torch.promote_types(scores.dtype, torch.float32)
    if x.dtype == torch.float16 and x.requires_grad and not in_forward_mode():
        x = _Widened.apply(x)
    return x.to(dtype).expand(shape)


class _Widened(torch.autograd.Function):
    """fp16 as fp32. A zero's huge gradient stays finite, or a mask would make NaN of it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.float()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        most = torch.finfo(torch.float16).max
        return grad.clamp(-most, most).where(ctx.saved_tensors[0] == 0, grad).half()


def _check(row_sums: Tensor | None, col_sums: Tensor | None, tolerance: float) -> Tensor:
    """Whether each matrix's sums are valid."""
    valid, totals = [], []
    for name, x in zip(_NAMES, (row_sums, col_sums), strict=True):
        if x is not None:
            good = (x >= 0) & (x < math.inf)
            if (index := _first_false(good)) is not None:
                raise ValueError(
                    f"{name}{index} is {x[tuple(index)]:g}; expected a finite number, 0 or more"
                )
            valid.append(good.all(-1))
            totals.append(x.sum(-1))
    a, b = totals[0], totals[-1]
    equal = (a - b).abs() <= tolerance * torch.maximum(a, b)
    if (index := _first_false(equal)) is not None:
        raise ValueError(
            f"row_sums{index or ''} add up to {a[tuple(index)]:g} and col_sums{index or ''} to "
            f"{b[tuple(index)]:g}; expected equal, finite totals"
        )
    return valid[0] & valid[-1] & equal


def _first_false(good: Tensor) -> list[int] | None:
    return (~good).nonzero()[0].tolist() if good.is_cpu and not good.all() else None


def _fake(row_sums: Tensor | None, col_sums: Tensor | None, tolerance: float) -> Tensor:
    x = next(x for x in (row_sums, col_sums) if x is not None)
    return x.new_empty(x.shape[:-1], dtype=torch.bool)


# An op, so that values are checked under torch.compile and vmap too.
_are_valid = define_op(
    "bayes_kernels::are_valid_sums",
    "(Tensor? row_sums, Tensor? col_sums, float tolerance) -> Tensor",
    _check,
    _fake,
)
