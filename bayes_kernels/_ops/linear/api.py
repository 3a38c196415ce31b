"""The public function."""

from typing import Any

from torch import Tensor

from bayes_kernels._ops.linear.checks import check_options
from bayes_kernels._ops.linear.op import LINEAR
from bayes_kernels._ops.linear.problem import Problem
from bayes_kernels._runtime.checks import check_dense
from bayes_kernels._runtime.philox import draw_key


def fused_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    input_norm_weight: Tensor | None = None,
    input_norm_bias: Tensor | None = None,
    input_dropout_p: float = 0.0,
    relu: bool = False,
    gelu: bool = False,
    dropout_p: float = 0.0,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    mask: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`norm(residual + dropout(activation(linear(dropout(norm(input))))))`, each step on request.

    Args:
        input, weight, bias: (..., in), (out, in) and (out,), as in `torch.nn.functional.linear`.
        input_norm_weight, input_norm_bias: of a layer norm before all else, as in a pre-norm layer.
        input_dropout_p, dropout_p: dropout before and after the linear map.
        relu, gelu: the activation. Neither can be combined with `residual` or `norm_weight`.
        residual: (..., out).
        norm_weight, norm_bias, eps: as in `layer_norm`. A norm runs only if it has a weight.
        mask: (...) boolean. Where it is False the result is zero, no gradient flows, and `input`
            and `residual` may hold anything. On the CPU those rows are skipped.
        backend: None for the fastest that fits, or the name of one, which never falls back.
    """
    norm = {"norm_weight": norm_weight, "norm_bias": norm_bias}
    norm |= {"input_norm_weight": input_norm_weight, "input_norm_bias": input_norm_bias}
    check_dense(
        {"input": input, "weight": weight},
        {"bias": bias, "residual": residual, **norm, "mask": mask},
    )
    tensors: Any = (input, weight, bias, residual, norm_weight, norm_bias)
    tensors += (input_norm_weight, input_norm_bias, mask)
    check_options(
        Problem._make([*tensors, None, input_dropout_p, relu, dropout_p, eps, gelu, None])
    )
    key = draw_key(input.device) if input_dropout_p or dropout_p else None
    options = float(input_dropout_p), bool(relu), float(dropout_p), float(eps), bool(gelu)
    return LINEAR(Problem._make([*tensors, key, *options, None]), backend)[0]
