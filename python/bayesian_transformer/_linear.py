"""A faster call of a wide `nn.Linear`, for inference on the CPU."""

import torch
from torch import Tensor, nn


def widen(linear: nn.Module, x: Tensor) -> Tensor:
    """`linear(x)`. Adding the bias afterwards is faster than addmm, which copies it out first.

    As on PyTorch's own fast path, a module that was replaced, wrapped or hooked is simply called.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return linear(x)
    if type(linear) is not nn.Linear or not x.is_cpu or x.dtype != torch.float32:
        return linear(x)
    hooked = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
    if hooked or type(linear.weight) is not nn.Parameter or type(linear.bias) is not nn.Parameter:
        return linear(x)
    return (x @ linear.weight.T).add_(linear.bias)
