"""A linear module with the steps around it: one kernel where that is safe, or else the modules."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from bayes_kernels import fused_linear

# A larger weight leaves the cache, and PyTorch's own products are then as fast or faster.
_LARGEST_FUSED_WEIGHT = 2**18
# With more real tokens than this, gathering them costs more than the padding does.
_FULLEST_GATHERED = 0.75


class Stage(NamedTuple):
    """`norm(residual + dropout(relu(linear(input_dropout(x)))))`, with the steps that it has."""

    linear: Any
    input_dropout: Any = None
    relu: bool = False
    dropout: Any = None
    norm: Any = None

    def __call__(self, x: Tensor, real: Tensor | None, residual: Tensor | None = None) -> Tensor:
        """Tokens outside `real` may be skipped. They are zero if the stage `fuses`."""
        if real is not None:
            real = real.expand(x.shape[:-1])
        if residual is not None:
            residual = residual.expand(*x.shape[:-1], -1)
        if self.fuses(x) and (residual is None or residual.dtype == x.dtype):
            return self._fused(x, real, residual)
        rows = None if real is None else self._rows_to_gather(real)
        if rows is None:
            return self._modules(x, residual)
        x_rows = x.flatten(0, -2).index_select(0, rows)
        residual_rows = None if residual is None else residual.flatten(0, -2).index_select(0, rows)
        out = self._modules(x_rows, residual_rows)
        padded = out.new_zeros(x.shape[:-1].numel(), out.shape[1]).index_copy_(0, rows, out)
        return padded.unflatten(0, x.shape[:-1])

    def fuses(self, x: Tensor) -> bool:
        """As on PyTorch's own fast path, not if a module was replaced, wrapped or hooked."""
        if not _is_cpu_float(x) or torch.is_autocast_enabled("cpu"):
            return False
        if type(self.linear) is not nn.Linear or not self._is_token_wise():
            return False
        parameters = [self.linear.weight, self.linear.bias]
        if self.norm is not None:
            if self.norm.weight is None:
                return False
            parameters += [self.norm.weight, self.norm.bias]
        plain = all(
            p is None or (type(p) in (Tensor, nn.Parameter) and _is_cpu_float(p))
            for p in parameters
        )
        return plain and 0 < self.linear.weight.numel() <= _LARGEST_FUSED_WEIGHT

    def _is_token_wise(self) -> bool:
        """Whether each module is known to take tokens one by one, and nobody watches it."""
        quantised = type(self.linear).__module__.startswith("torch.ao.nn.quantized.")
        return (
            _is_stock(self.linear, type(self.linear) if quantised else nn.Linear)
            and _is_stock(self.input_dropout, nn.Dropout)
            and _is_stock(self.dropout, nn.Dropout)
            and _is_stock(self.norm, nn.LayerNorm)
            and (self.norm is None or len(self.norm.normalized_shape) == 1)
            and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
            and not (every_module._global_backward_hooks or every_module._global_backward_pre_hooks)
        )

    def _fused(self, x: Tensor, real: Tensor | None, residual: Tensor | None) -> Tensor:
        norm = self.norm
        return fused_linear(
            x,
            self.linear.weight,
            self.linear.bias,
            input_dropout_p=_rate(self.input_dropout),
            relu=self.relu,
            dropout_p=_rate(self.dropout),
            residual=residual,
            norm_weight=None if norm is None else norm.weight,
            norm_bias=None if norm is None else norm.bias,
            eps=0.0 if norm is None else norm.eps,
            mask=real,
        )

    def _modules(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x = self.linear(x if self.input_dropout is None else self.input_dropout(x))
        if self.relu:  # in place saves the layer's largest allocation, if nobody else holds it
            x = x.relu_() if not torch.is_grad_enabled() and self._is_token_wise() else x.relu()
        x = x if self.dropout is None else self.dropout(x)
        x = x if residual is None else residual + x
        return x if self.norm is None else self.norm(x)

    def _rows_to_gather(self, real: Tensor) -> Tensor | None:
        # Reading values would stall a GPU, and tracing and vmap cannot do it.
        if real.is_cpu and not torch.compiler.is_compiling() and self._is_token_wise():
            with contextlib.suppress(RuntimeError):
                if 0 < int(real.sum()) <= _FULLEST_GATHERED * real.numel():
                    return real.flatten().nonzero()[:, 0]
        return None


def _is_cpu_float(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided


def _is_stock(module: Any, kind: Any) -> bool:
    if module is None:
        return True
    if not isinstance(module, kind) or type(module).forward is not kind.forward:
        return False
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return not (hooked or module._backward_hooks or module._backward_pre_hooks)


def _rate(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0
