"""The public function."""

import torch
from torch import Tensor

from bayes_kernels._ops.linear import checks, fused, reference
from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime import backends
from bayes_kernels._runtime.philox import draw_key


def fused_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    input_dropout_p: float = 0.0,
    relu: bool = False,
    dropout_p: float = 0.0,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`layer_norm(residual + dropout(relu(linear(dropout(input)))))`, each step on request.

    Args:
        input, weight, bias: (..., in), (out, in) and (out,), as in `torch.nn.functional.linear`.
        input_dropout_p, dropout_p: dropout before and after the linear map. No mask is stored.
        relu: cannot be combined with `residual` or `norm_weight`.
        residual: (..., out).
        norm_weight, norm_bias, eps: as in `layer_norm`, which runs only if it has a weight.
        mask: (...) boolean. Where it is False the result is zero, no gradient flows, and `input`
            and `residual` may hold anything. On the CPU those rows cost no arithmetic.
        backend: None for the fastest that fits, or the name of one, which never falls back.
    """
    tensors = (input, weight, bias, residual, norm_weight, norm_bias, mask)
    p = Problem(*tensors, None, input_dropout_p, relu, dropout_p, eps)
    checks.check_types(p)
    autocast = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    checks.check_tensors(p, autocast)
    checks.check_options(p)
    backend = backends.choose("fused_linear", backend, input, "autocast" if autocast else None)
    key = draw_key(input.device) if input_dropout_p or dropout_p else None
    p = Problem(*tensors, key, float(input_dropout_p), bool(relu), float(dropout_p), float(eps))
    return reference.run(p) if backend == "reference" else fused.run(p, backend)
