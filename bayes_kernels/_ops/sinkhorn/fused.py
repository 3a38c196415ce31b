"""The torch.library ops that every fused backend sits behind.

A backend module defines, besides what `backends` asks for:

- `empty_saved(problem)`: an uninitialised tensor, for what forward hands to backward. It holds
  vectors at most, never a matrix or the noise;
- `forward(problem, out, saved)`, which fills them in. `out` is (n_samples, M, n, n). A hard sample
  needs no iterations: it is `reference.matching(reference.noisy_scores(problem), ...)`;
- `backward(problem, saved, grad_out, grad)`, which fills in `grad` (M, n, n) with the soft samples'
  gradient, hard or not, summed over the samples. It draws the noise again from the key.

`out` and `grad` are contiguous, in the dtype of the scores; `grad_out` has that dtype and any
strides. Neither function is called on empty inputs. A row or column that is all `-inf` gives zeros.
"""

from typing import Any

from torch import Tensor

from bayes_kernels._ops.sinkhorn.problem import Problem
from bayes_kernels._runtime import backends
from bayes_kernels._runtime.library import define_op

_ARGUMENTS = (
    "Tensor scores, Tensor? sizes, Tensor? key, SymInt n_samples, float tau, int n_iters, "
    "float noise_scale, bool hard, str backend"
)
_N_TENSORS = Problem._fields.index("n_samples")


def _split(args: tuple[Any, ...]) -> tuple[Problem, Any]:
    return Problem(*args[:-1]), backends.module("sinkhorn", args[-1])


def _empty_outputs(*args: Any) -> tuple[Tensor, Tensor]:
    p, kernels = _split(args)
    return p.scores.new_empty(p.n_samples, *p.scores.shape), kernels.empty_saved(p)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    p, kernels = _split(args)
    out, saved = _empty_outputs(*args)
    if out.numel():
        kernels.forward(p, out, saved)
    return out, saved


def _empty_gradient(saved: Tensor, grad_out: Tensor, scores: Tensor, *rest: Any) -> Tensor:
    return scores.new_empty(scores.shape)


def _backward(saved: Tensor, grad_out: Tensor, *args: Any) -> Tensor:
    p, kernels = _split(args)
    grad = _empty_gradient(saved, grad_out, *args)
    if not grad_out.numel():
        return grad.zero_()
    kernels.backward(p, saved, grad_out, grad)
    return grad


_run_backward = define_op(
    "sinkhorn_backward",
    f"(Tensor saved, Tensor grad_out, {_ARGUMENTS}) -> Tensor",
    _backward,
    _empty_gradient,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:_N_TENSORS])
    ctx.options = inputs[_N_TENSORS:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, *tensors = ctx.saved_tensors
    return _run_backward(saved, grad_out, *tensors, *ctx.options), *(None,) * len(Problem._fields)


run = define_op(
    "sinkhorn",
    f"({_ARGUMENTS}) -> (Tensor, Tensor)",
    _forward,
    _empty_outputs,
    setup_context=_setup_context,
    backward=_differentiate,
)
