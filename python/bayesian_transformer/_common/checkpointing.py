"""A reentrant checkpoint gives no gradient to tensors in a dict, and says nothing."""

from typing import Any

import torch
from torch import Tensor


def refusing_gradients(out: Any) -> Any:
    """Copies that raise in a backward pass, unless the checkpoint returns them as its own."""
    if isinstance(out, dict):
        return {name: refusing_gradients(x) for name, x in out.items()}
    source = out.detach().requires_grad_()
    source.register_hook(_refuse)
    with torch.enable_grad():
        return source.clone()


def _refuse(grad: Tensor) -> None:
    raise RuntimeError(
        "A reentrant checkpoint has cut this output off from its Bayesian layer, which would not "
        "train. Pass use_reentrant=False to torch.utils.checkpoint."
    )
