"""The torch.library ops that every fused backend sits behind.

A backend module defines, besides what `backends` asks for:

- `forward(problem, out, sums)`, which fills them in. `sums`, the rows before normalisation, is
  None unless the backward pass will need it;
- `backward(problem, saved, grad_out, grads)`, which fills in those of `grads` that are not None.
  `saved` is `out` after a ReLU and `sums` after normalisation. The problem has no bias,
  residual or norm_bias.

What they fill in is contiguous.
"""

from typing import Any

import torch
from torch import Tensor

from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime import backends
from bayes_kernels._runtime.library import define_op

_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor? residual, Tensor? norm_weight, "
    "Tensor? norm_bias, Tensor? mask, Tensor? dropout_key, float input_dropout_p, bool relu, "
    "float dropout_p, float eps, str backend"
)
_N_DIFFERENTIABLE = Problem._fields.index("mask")
_N_TENSORS = Problem._fields.index("input_dropout_p")


def run(p: Problem, backend: str) -> Tensor:
    differentiable = torch.is_grad_enabled() or torch.compiler.is_exporting()
    return _run_forward(*p, backend, differentiable and p.norm_weight is not None)[0]


def _empty_outputs(*args: Any) -> tuple[Tensor, Tensor]:
    p, with_sums = Problem(*args[:-2]), args[-1]
    shape = (*p.input.shape[:-1], p.weight.shape[0])
    return p.input.new_empty(shape), p.input.new_empty(shape if with_sums else 0)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    *problem, backend, with_sums = args
    out, sums = _empty_outputs(*args)
    kernels = backends.module("fused_linear", backend)
    kernels.forward(Problem(*problem), out, sums if with_sums else None)
    return out, sums


def _empty_gradients(
    saved: Tensor | None, grad_out: Tensor, wanted: int, *args: Any
) -> tuple[Tensor, ...]:
    """`wanted` has a bit for each differentiable argument. The others' gradients are empty."""
    p = Problem(*args[:-1])
    vector = p.weight.shape[:1]
    shapes = (p.input.shape, p.weight.shape, vector, grad_out.shape, vector, vector)
    return tuple(p.input.new_empty(x if wanted >> i & 1 else 0) for i, x in enumerate(shapes))


def _backward(
    saved: Tensor | None, grad_out: Tensor, wanted: int, *args: Any
) -> tuple[Tensor, ...]:
    if saved is not None and saved.shape != grad_out.shape:
        raise RuntimeError("fused_linear was traced with gradients off; trace it with them on.")
    grads = _empty_gradients(saved, grad_out, wanted, *args)
    kernels = backends.module("fused_linear", args[-1])
    kernels.backward(Problem(*args[:-1]), saved, grad_out, _only(wanted, grads))
    return grads


def _only(wanted: int, grads: tuple[Tensor, ...]) -> list[Tensor | None]:
    return [grad if wanted >> i & 1 else None for i, grad in enumerate(grads)]


_run_backward = define_op(
    "fused_linear_backward",
    f"(Tensor? saved, Tensor grad_out, int wanted, {_ARGUMENTS})"
    f" -> ({', '.join(['Tensor'] * _N_DIFFERENTIABLE)})",
    _backward,
    _empty_gradients,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    p = Problem(*inputs[:-2])._replace(bias=None, residual=None, norm_bias=None)
    saved = output[0] if p.relu else None if p.norm_weight is None else output[1]
    ctx.save_for_backward(saved, *p[:_N_TENSORS])
    ctx.options = inputs[_N_TENSORS:-1]
    # The sums stay in the graph, so that a second derivative through them reaches the refusal.
    ctx.set_materialize_grads(False)  # or the sums would get a gradient of zeros


def _differentiate(
    ctx: Any, grad_out: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if grad_out is None:
        return (None,) * len(needed)
    wanted = sum(1 << i for i in range(_N_DIFFERENTIABLE) if needed[i])
    saved, *tensors = ctx.saved_tensors
    grads = _run_backward(saved, grad_out, wanted, *tensors, *ctx.options)
    return *_only(wanted, grads), *(None,) * (len(needed) - _N_DIFFERENTIABLE)


_run_forward = define_op(
    "fused_linear",
    f"({_ARGUMENTS}, bool with_sums) -> (Tensor, Tensor)",
    _forward,
    _empty_outputs,
    setup_context=_setup_context,
    backward=_differentiate,
)
