"""Puts the kernels around PyTorch's products. Nothing here reads a tensor's values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.linear.problem import Gradients, Problem
from bayes_kernels._ops.linear.triton import rows
from bayes_kernels._ops.linear.triton.rows import AFTER, BEFORE, Config, Steps
from bayes_kernels._runtime import native, tuning
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold
from bayes_kernels._runtime.triton import ceil_div, next_power_of_two
from bayes_kernels._runtime.triton_parts import sum_parts

WIDEST_TILE = 8192  # of a norm's rows
_PLAIN_TILE = 256  # without a norm
# The backward kernel's programs each take many tiles, and leave a row of partial sums.
SUMMING_PROGRAMS = 512
Sums = list[tuple[Tensor, Tensor]]


class Side:
    """The steps before the product, or after it."""

    def __init__(self, p: Problem, side: int) -> None:
        after = side == AFTER.value
        rate = p.dropout_p if after else p.input_dropout_p
        norm = (p.norm_weight, p.norm_bias) if after else (p.input_norm_weight, p.input_norm_bias)
        mask, key, *norm_tensors = native.contiguous(p.mask, p.dropout_key if rate else None, *norm)
        self.like, self.side, self.count = p.input, side, p.input.shape[:-1].numel()
        self.width, self.activation = p.weight.shape[0 if after else 1], ""
        if after:
            self.activation = "relu" if p.relu else "gelu" if p.gelu else ""
        self.drops, self.normalises = bool(rate), norm[0] is not None
        dropout = dropout_threshold(rate), dropout_scale(rate)
        self.steps = Steps._make([self.width, mask, key, *dropout, *norm_tensors, p.eps])
        most = WIDEST_TILE if self.normalises else _PLAIN_TILE
        self.cols = min(max(next_power_of_two(self.width), 128), most)
        # Programs then read each other's columns, so nothing can be done in place.
        self.sweeps = self.normalises and self.cols < self.width

    def empty(self, dtype: torch.dtype) -> Tensor:
        return self.like.new_empty(self.count, self.width, dtype=dtype)

    def _tuned(self, name: str, run: Callable[[int, int, Config, dict[str, Any]], Any]) -> Any:
        def with_tiles(tiles: tuning.Tiles) -> Any:
            height = max(tiles.width // self.cols, 1)
            config = Config(
                self.side, self.activation, height, self.cols, not self.sweeps, tiles.stages
            )
            grid = ceil_div(self.count, height), ceil_div(self.width, self.cols)
            return run(*grid, config, tiles.options())

        return tuning.launch(tuning.Key(name, self.cols), self.like, with_tiles)

    def forward(self, kernel: Any, *tensors: Tensor | None) -> None:
        def run(tiles: int, chunks: int, config: Config, options: dict[str, Any]) -> None:
            kernel[(tiles * chunks,)](*tensors, self.count, self.steps, config, **options)

        self._tuned("linear_rows", run)

    def backward(self, tensors: list[Tensor | None], totals: list[Tensor | None]) -> Sums:
        def run(tiles: int, chunks: int, config: Config, options: dict[str, Any]) -> Sums:
            count = min(tiles, ceil_div(SUMMING_PROGRAMS, chunks))
            parts = [
                None if x is None else x.new_empty(count, self.width, dtype=torch.float32)
                for x in totals
            ]
            rows.linear_rows_backward[(count * chunks,)](
                *tensors, *parts, self.count, self.steps, config, **options
            )
            pairs = zip(parts, totals, strict=True)
            return [(part, x) for part, x in pairs if part is not None and x is not None]

        return self._tuned("linear_rows_backward", run)


def forward(p: Problem, out: Tensor, sums: Tensor | None) -> None:
    before, after, dtype = Side(p, BEFORE.value), Side(p, AFTER.value), p.weight.dtype
    x, out = p.input.reshape(-1, before.width), out.view(-1, after.width)
    if before.drops or before.normalises or x.dtype != dtype:
        given, x = x.contiguous(), before.empty(dtype)
        before.forward(rows.linear_rows, given, None, x, None)

    steps = p.gelu or after.drops or after.normalises or p.residual is not None
    product = out if out.dtype == dtype and not after.sweeps else after.empty(dtype)
    if p.gelu and sums is not None:
        product, sums = sums.view_as(out), None
    if p.bias is None:
        torch.mm(x, p.weight.T, out=product)
        steps |= p.relu
    elif p.relu and not steps:  # cuBLAS applies it, as on PyTorch's own fast path
        torch._addmm_activation(p.bias, x, p.weight.T, out=product)
    else:
        torch.addmm(p.bias, x, p.weight.T, out=product)

    if steps or product is not out:
        after.forward(rows.linear_rows, product, *native.contiguous(p.residual), out, sums)
    elif p.mask is not None:
        after.forward(rows.zero_rows, out)


def backward(p: Problem, saved: Tensor, grad_out: Tensor, grads: Gradients) -> None:
    before, after, dtype = Side(p, BEFORE.value), Side(p, AFTER.value), p.weight.dtype
    grad, sums = grad_out.reshape(-1, after.width), Sums()
    changes = after.drops or after.activation or grad.dtype != dtype
    if changes or after.normalises or p.mask is not None or grads.residual is not None:
        shared = grads.residual is not None and not changes  # the two gradients are equal
        given = grad.contiguous()
        grad = grads.residual.view_as(grad) if shared else after.empty(dtype)  # type: ignore[union-attr]
        kept = saved.contiguous() if saved.numel() else None
        tensors = [given, kept, grad, None if shared else grads.residual]
        sums += after.backward(tensors, [grads.bias, grads.norm_weight, grads.norm_bias])
    elif grads.bias is not None:
        torch.sum(grad, 0, out=grads.bias)

    x, of_norm = p.input.reshape(-1, before.width), [grads.input_norm_weight, grads.input_norm_bias]
    out = None if grads.input is None else grads.input.view_as(x)
    changes = before.drops or before.normalises or x.dtype != dtype
    upstream = None
    if out is not None or any(total is not None for total in of_norm):
        in_place = out is not None and out.dtype == dtype and not before.sweeps
        upstream = torch.mm(grad, p.weight, out=out if in_place else before.empty(dtype))
    # Masked rows may hold NaN, which a zero gradient would not remove.
    again = grads.weight is not None and (changes or p.mask is not None)
    if again or (changes and upstream is not None):
        given, x = x.contiguous(), before.empty(dtype) if again else x
        upstream, out = (upstream, out) if changes else (None, None)
        sums += before.backward([upstream, given, out, x if again else None], [None, *of_norm])
    if grads.weight is not None:
        torch.mm(grad.T, x, out=grads.weight)
    sum_parts(sums)
