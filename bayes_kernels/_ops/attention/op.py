"""Connects the definition to the backends.

A fused backend's module defines, besides what `backends` asks for:

- `saved_layout(problem, for_backward)`: of the tensor that forward hands to backward;
- `forward(problem, out, var, saved)`, which fills them in. `var` is None unless it is asked for;
- `backward(problem, saved, grad_out, grad_var, grads)`, which fills in `grads`.

Neither is called on empty inputs. Both write zeros outside `query_mask`, and read nothing there.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.attention import BACKENDS, checks, reference
from bayes_kernels._ops.attention.problem import MAX_FUSED_HEAD_SIZE, Gradients, Problem, sums_size
from bayes_kernels._runtime.op import NOTHING, Layout, Op, Optionals, Tensors


class Attention(Op[Problem]):
    name = "permuted_attention"
    problem = Problem
    arguments = (
        "Tensor query, Tensor key, Tensor value, Tensor bias, Tensor? relaxed, Tensor positions, "
        "Tensor? ranks, Tensor? mask, Tensor? query_mask, Tensor? dropout_key, float dropout_p, "
        "bool is_causal, float scale, str reduce"
    )
    n_results = 2  # the variance is empty unless it is asked for
    n_differentiable = 5

    def checked(self, p: Problem) -> Problem:
        return checks.checked(p)

    def obstacle(self, p: Problem) -> str | None:
        if p.query.dim() == 4 and p.query.shape[3] > MAX_FUSED_HEAD_SIZE:
            return f"a head size above {MAX_FUSED_HEAD_SIZE}"
        if p.mask is not None and p.mask.requires_grad and torch.is_grad_enabled():
            return "an attn_mask that requires a gradient"
        return None

    def in_pytorch(self, p: Problem, chosen: str, named: str | None) -> Tensors:
        return reference.run(p)

    def results(self, p: Problem) -> Sequence[Layout]:
        passes = p.positions.shape[:1] if p.reduce == "none" else ()
        var = _like_heads(p.query, torch.float32) if p.reduce == "mean_var" else NOTHING
        if p.reduce == "pooled":
            var = Layout((sums_size(p),), torch.float32)
        return _like_heads(p.query, p.query.dtype, *passes), var

    def saved(self, kernels: Any, p: Problem, for_backward: bool) -> Layout:
        return kernels.saved_layout(p, for_backward)

    def forward(self, kernels: Any, p: Problem, results: Tensors, saved: Tensor) -> None:
        out, var = results
        if out.numel():
            kernels.forward(p, out, var if var.numel() else None, saved)

    def gradients(self, p: Problem, wanted: Sequence[bool]) -> Sequence[Layout]:
        tokens = (_like_heads(x, x.dtype) for x in (p.query, p.key, p.value))
        relaxed = NOTHING
        if p.relaxed is not None and wanted[4]:
            relaxed = Layout(p.relaxed.shape, p.relaxed.dtype)
        return *tokens, Layout(p.bias.shape, p.bias.dtype), relaxed

    def backward(
        self, kernels: Any, p: Problem, saved: Tensor, upstream: Optionals, grads: Tensors
    ) -> None:
        grad_out, grad_var = upstream
        if p.reduce == "pooled":
            raise ValueError("reduce is 'pooled', which has no gradient; expected 'mean_var'")
        if not p.query.numel():
            for grad in grads:
                grad.zero_()
            return
        if grad_out is None:
            grad_out = self.results(p)[0].empty(p.query).zero_()
        if not grads[4].numel():
            p = p._replace(relaxed=None, ranks=None)
        grad_var = grad_var if p.reduce == "mean_var" else None
        kernels.backward(p, saved, grad_out, grad_var, Gradients(*grads))


def _like_heads(x: Tensor, dtype: torch.dtype, *leading: int) -> Layout:
    """Keeps heads inside tokens where x has them so: a layer then merges heads without a copy."""
    return Layout((*leading, *x.shape), dtype, swapped=x.stride(1) < x.stride(2))


ATTENTION = Attention(*BACKENDS)
