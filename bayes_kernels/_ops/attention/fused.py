"""The torch.library ops that every fused backend sits behind.

A backend module defines, besides what `backends` asks for:

- `empty_saved(problem)`: an uninitialised tensor, for what forward hands to backward;
- `forward(problem, out, var, saved)`, which fills them in. `var` is None unless it is asked for;
- `backward(problem, saved, grad_out, grad_var, grads)`, which fills in `grads`.

Neither is called on empty inputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_kernels._ops.attention.problem import Problem
from bayes_kernels._runtime import backends
from bayes_kernels._runtime.library import define_op

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor bias, Tensor? relaxed, Tensor positions, "
    "Tensor? ranks, Tensor? mask, Tensor? dropout_key, float dropout_p, bool is_causal, "
    "float scale, str reduce, Tensor? query_mask, str backend"
)
_N_TENSORS = Problem._fields.index("dropout_p")


class Gradients(NamedTuple):
    """Uninitialised. `bias` and `relaxed` are contiguous fp32; `relaxed` is empty if unwanted."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    relaxed: Tensor


def _empty_like_heads(x: Tensor, dtype: torch.dtype, *leading: int) -> Tensor:
    """Keeps heads inside tokens where x has them so: a layer then merges heads without a copy."""
    batch, heads, n, d = x.shape
    if x.stride(1) < x.stride(2):
        return x.new_empty(*leading, batch, n, heads, d, dtype=dtype).transpose(-2, -3)
    return x.new_empty(*leading, batch, heads, n, d, dtype=dtype)


def _split(args: tuple[Any, ...]) -> tuple[Problem, Any]:
    return Problem(*args[:-1]), backends.module("permuted_attention", args[-1])


def _empty_outputs(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    p, kernels = _split(args)
    passes = p.positions.shape[:1] if p.reduce == "none" else ()
    out = _empty_like_heads(p.query, p.query.dtype, *passes)
    with_var = p.reduce == "mean_var"
    var = _empty_like_heads(p.query, torch.float32) if with_var else p.bias.new_empty(0)
    return out, var, kernels.empty_saved(p)


def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    p, kernels = _split(args)
    out, var, saved = _empty_outputs(*args)
    if out.numel():
        kernels.forward(p, out, var if p.reduce == "mean_var" else None, saved)
    return out, var, saved


def _empty_gradients(*args: Any) -> tuple[Tensor, ...]:
    p, _ = _split(args[3:])
    relaxed = p.bias.new_empty(0 if p.relaxed is None else p.relaxed.shape)
    inputs = (_empty_like_heads(x, x.dtype) for x in (p.query, p.key, p.value))
    return *inputs, p.bias.new_empty(p.bias.shape), relaxed


def _backward(
    saved: Tensor, grad_out: Tensor, grad_var: Tensor | None, *args: Any
) -> tuple[Tensor, ...]:
    p, kernels = _split(args)
    grads = Gradients(*_empty_gradients(saved, grad_out, grad_var, *args))
    if not grad_out.numel():
        return tuple(grad.zero_() for grad in grads)
    kernels.backward(p, saved, grad_out, grad_var, grads)
    return tuple(grads)


_run_backward = define_op(
    "permuted_attention_backward",
    f"(Tensor saved, Tensor grad_out, Tensor? grad_var, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *ctx.options, query_mask, ctx.backend = inputs[_N_TENSORS:]
    ctx.save_for_backward(output[2], query_mask, *inputs[:_N_TENSORS])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)  # a variance that the loss ignores then costs nothing


def _differentiate(
    ctx: Any, grad_out: Tensor | None, grad_var: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    saved, query_mask, *tensors = ctx.saved_tensors
    p = Problem(*tensors, *ctx.options)._replace(query_mask=query_mask)
    if p.reduce != "mean_var":
        grad_var = None
    if grad_out is None and grad_var is None:
        return (None,) * (len(p) + 1)
    if grad_out is None:
        grad_out = torch.zeros_like(p.query)
    if not ctx.needs_input_grad[Problem._fields.index("relaxed")]:
        p = p._replace(relaxed=None, ranks=None)
    *grads, relaxed = _run_backward(saved, grad_out, grad_var, *p, ctx.backend)
    grads.append(None if p.relaxed is None else relaxed.to(p.relaxed.dtype))
    return *grads, *(None,) * (len(p) + 1 - len(grads))


run = define_op(
    "permuted_attention",
    f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _empty_outputs,
    setup_context=_setup_context,
    backward=_differentiate,
)
