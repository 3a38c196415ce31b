"""Max pooling over tokens."""

import torch
from torch import Tensor, nn

_TOKENS_AT_ONCE = 1024  # so that their features are still in cache when they are pooled
_FEWEST_TOKENS = 64  # below this, the dense backward pass is the faster


def token_peaks(x: Tensor, real: Tensor | None) -> Tensor:
    """(B, n, c) to (B, c): each feature's maximum over real tokens, and at least 0."""
    if x.shape[1] == 0:
        return x.sum(1)
    if real is not None:
        x = torch.where(real.unsqueeze(2), x, 0)
    # amax is the faster forward, max the faster backward.
    return (x.max(1).values if x.requires_grad else x.amax(1)).relu()


def linear_peaks(linear: nn.Module, x: Tensor, real: Tensor | None) -> Tensor:
    """`token_peaks(linear(x), real)`, without keeping the features.

    One token wins each feature, so only those products are differentiated.
    """
    if not _may_open(linear, x) or x.shape[1] < _FEWEST_TOKENS or not len(x):
        return token_peaks(linear(x), real)
    assert isinstance(linear, nn.Linear)
    batch, n, _ = x.shape
    rows = torch.arange(batch)
    if real is not None:  # Copies of a real token change no maximum, and are narrower to make.
        x = torch.where(real.unsqueeze(2), x, x[rows, real.byte().argmax(1)].unsqueeze(1))
    pieces, weight = x.detach().split(max(_TOKENS_AT_ONCE // n, 1)), linear.weight.detach().T
    if torch.is_grad_enabled():
        winners = torch.cat([(piece @ weight).max(1).indices for piece in pieces])
        chosen = x.flatten(0, 1).index_select(0, (winners + n * rows.unsqueeze(1)).flatten())
        peaks = (chosen.unflatten(0, winners.shape) * linear.weight).sum(2)
    else:
        peaks = torch.cat([(piece @ weight).amax(1) for piece in pieces])
    peaks = (peaks if linear.bias is None else peaks + linear.bias).relu()
    return peaks if real is None else torch.where(real.any(1, keepdim=True), peaks, 0)


def _may_open(linear: nn.Module, x: Tensor) -> bool:
    """Whether to use the module's weights. One that was replaced, wrapped or hooked is called."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if type(linear) is not nn.Linear or not x.is_cpu or x.dtype.itemsize < 4:
        return False
    hooks = (
        linear._forward_hooks,
        linear._forward_pre_hooks,
        linear._backward_hooks,
        linear._backward_pre_hooks,
    )
    return not any(hooks) and "forward" not in vars(linear) and type(linear.weight) is nn.Parameter
