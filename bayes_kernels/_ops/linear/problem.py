"""The arguments of one call, and their gradients."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    """Strides are arbitrary."""

    input: Tensor  # (..., in)
    weight: Tensor  # (out, in)
    bias: Tensor | None  # (out,), as are the norm's weight and bias
    residual: Tensor | None  # (..., out)
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    input_norm_weight: Tensor | None  # (in,), as is its bias
    input_norm_bias: Tensor | None
    mask: Tensor | None  # (...) boolean
    dropout_key: Tensor | None  # (2,) int64, present exactly when there is dropout
    input_dropout_p: float
    relu: bool
    dropout_p: float
    eps: float
    gelu: bool
    # Of the result and the residual, for a kernel under autocast. The weight and the bias then have
    # the product's dtype, and the other tensors any.
    dtype: torch.dtype | None


class Gradients(NamedTuple):
    """Those that are not wanted are None."""

    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    input_norm_weight: Tensor | None
    input_norm_bias: Tensor | None
