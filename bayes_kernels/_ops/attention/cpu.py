"""The fused SIMD kernel in csrc/attention/cpu/."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.attention.checks import check_index_values
from bayes_kernels._ops.attention.problem import RELAXED_LOG_CAP, Gradients, Problem
from bayes_kernels._runtime import build, native
from bayes_kernels._runtime.native import view
from bayes_kernels._runtime.op import NOTHING, Layout
from bayes_kernels._runtime.philox import dropout_scale, dropout_threshold

DEVICE = "cpu"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LIBRARY = build.Library.simd("attention")


def why_missing() -> str | None:
    return build.why_missing(LIBRARY)


def saved_layout(p: Problem, for_backward: bool) -> Layout:
    return NOTHING  # the backward pass recomputes all that it needs


def forward(p: Problem, out: Tensor, var: Tensor | None, saved: Tensor) -> float:
    """Returns the share of (pass, query) rows that took the direct formula."""
    direct_rows = _call("forward", p, _with_pass_axis(out), var)
    return direct_rows / (len(p.positions) * p.query.shape[:3].numel())


def backward(
    p: Problem, saved: Tensor, grad_out: Tensor, grad_var: Tensor | None, grads: Gradients
) -> None:
    wide = [grad.float() for grad in grads[3:]]
    _call("backward", p, _with_pass_axis(grad_out), grad_var, *grads[:3], *wide)
    for grad, found in zip(grads[3:], wide, strict=True):
        if found is not grad:
            grad.copy_(found)


def _with_pass_axis(x: Tensor) -> Tensor:
    return x if x.dim() == 5 else x.unsqueeze(0)


def _call(entry: str, p: Problem, *tensors: Tensor | None) -> Any:
    module, p = build.load(LIBRARY), p._replace(bias=p.bias.float())
    try:
        problem = _native_problem(module, p)
    except IndexError:  # the native check is fast; this one says what is wrong
        check_index_values(p.positions, p.ranks)
        raise
    return native.call(module, entry, problem, *map(view, tensors))


def _native_problem(module: ModuleType, p: Problem) -> Any:
    batch, heads, n, _ = p.query.shape
    return module.Problem(
        shape=p.query.shape,
        passes=len(p.positions),
        radius=p.bias.shape[1] // 2,
        query=view(p.query),
        key=view(p.key),
        value=view(p.value),
        bias=view(p.bias),
        positions=view(p.positions.expand(-1, batch, -1)),
        ranks=view(p.ranks),
        mask=view(None if p.mask is None else p.mask.expand(batch, heads, n, n)),
        query_mask=view(p.query_mask),
        block=0 if p.relaxed is None else p.relaxed.shape[1],
        log_cap=RELAXED_LOG_CAP,
        dropout_key=native.words(p.dropout_key),
        dropout_threshold=dropout_threshold(p.dropout_p),
        dropout_scale=dropout_scale(p.dropout_p),
        causal=p.is_causal,
        scale=p.scale,
        reduce=p.reduce,
    )
