"""A faster call of a wide `nn.Linear`, for inference on the CPU."""

import torch
from torch import Tensor, nn


def is_plain(linear: nn.Module, x: Tensor) -> bool:
    """Whether `widen` may skip the module's own call, and nobody else sees its result.

    As on PyTorch's own fast path, a module that was replaced, wrapped or hooked is not.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if type(linear) is not nn.Linear or not x.is_cpu or x.dtype != torch.float32:
        return False
    hooked = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
    return not hooked and type(linear.weight) is type(linear.bias) is nn.Parameter


def widen(linear: nn.Linear, x: Tensor) -> Tensor:
    """`linear(x)`. Adding the bias afterwards is faster than addmm, which copies it out first."""
    return (x @ linear.weight.T).add_(linear.bias) if is_plain(linear, x) else linear(x)
