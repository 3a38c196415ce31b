"""A linear module with the steps around it: one op if they are plain modules, and else they run."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from bayes_kernels import fused_linear
from bayes_kernels._private import map_tokens, pooled_linear, token_peaks, zero_padding


class Stage(NamedTuple):
    """`norm(residual + dropout(activation(linear(input_dropout(input_norm(x))))))`, or part."""

    linear: Any
    input_dropout: Any = None
    relu: bool = False
    dropout: Any = None
    norm: Any = None
    gelu: bool = False
    input_norm: Any = None  # never beside `norm`

    def __call__(self, x: Tensor, real: Tensor | None, residual: Tensor | None = None) -> Tensor:
        """Zero outside `real`, where `x` and `residual` may hold anything."""
        if self.is_plain():
            return self._fused(x, real, residual)
        x = zero_padding(x, real)
        if self.input_norm is not None:  # the other steps may be plain
            return self._replace(input_norm=None)(self.input_norm(x), real, residual)
        if self.is_token_wise():
            return map_tokens(self._modules, real, x, residual)
        residual = None if residual is None else zero_padding(residual, real)
        return zero_padding(self._modules(x, residual), real)

    def peaks(self, x: Tensor, real: Tensor | None) -> Tensor:
        """For a linear module alone: each feature's maximum over real tokens, and at least 0."""
        if self.is_plain():
            return pooled_linear(x, self.linear.weight, self.linear.bias, real)
        return token_peaks(self(x, real))

    def is_token_wise(self) -> bool:
        """Whether each module is known to take tokens one by one, and nobody watches it."""
        norm = self._either_norm()
        quantised = type(self.linear).__module__.startswith("torch.ao.nn.quantized.")
        return (
            is_stock(self.linear, type(self.linear) if quantised else nn.Linear)
            and is_stock(self.input_dropout, nn.Dropout)
            and is_stock(self.dropout, nn.Dropout)
            and is_stock(norm, nn.LayerNorm)
            and (norm is None or len(norm.normalized_shape) == 1)
            and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
            and not (every_module._global_backward_hooks or every_module._global_backward_pre_hooks)
        )

    def is_plain(self) -> bool:
        """As on PyTorch's own fast path, not if a module was replaced, wrapped or hooked."""
        if type(self.linear) is not nn.Linear or not self.is_token_wise():
            return False
        weight, norm = self.linear.weight, self._either_norm()
        scale = weight if norm is None else norm.weight
        return weight.layout == torch.strided and scale is not None and scale.dtype == weight.dtype

    def _either_norm(self) -> Any:
        return self.input_norm if self.norm is None else self.norm

    def _fused(self, x: Tensor, real: Tensor | None, residual: Tensor | None) -> Tensor:
        first, norm, either = self.input_norm, self.norm, self._either_norm()
        return fused_linear(
            x,
            self.linear.weight,
            self.linear.bias,
            input_norm_weight=None if first is None else first.weight,
            input_norm_bias=None if first is None else first.bias,
            input_dropout_p=_rate(self.input_dropout),
            relu=self.relu,
            gelu=self.gelu,
            dropout_p=_rate(self.dropout),
            residual=residual,
            norm_weight=None if norm is None else norm.weight,
            norm_bias=None if norm is None else norm.bias,
            eps=0.0 if either is None else either.eps,
            mask=real,
        )

    def _modules(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x = self.linear(x if self.input_dropout is None else self.input_dropout(x))
        x = x.relu() if self.relu else nn.functional.gelu(x) if self.gelu else x
        x = x if self.dropout is None else self.dropout(x)
        x = x if residual is None else residual + x
        return x if self.norm is None else self.norm(x)


def is_stock(module: Any, kind: Any) -> bool:
    if module is None:
        return True
    if not isinstance(module, kind) or type(module).forward is not kind.forward:
        return False
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return not (hooked or module._backward_hooks or module._backward_pre_hooks)


def _rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0
