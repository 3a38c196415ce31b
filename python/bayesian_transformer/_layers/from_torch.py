"""What a copy of an `nn.TransformerEncoderLayer` can keep, and what it cannot."""

import copy
from typing import Any

from torch import Tensor, nn

_OF_LAYER = ("forward", "_sa_block", "_ff_block")


def check_copyable(layer: Any) -> None:
    if not isinstance(layer, nn.TransformerEncoderLayer):
        raise TypeError(f"layer is a {type(layer).__name__}; expected a TransformerEncoderLayer")
    attention = layer.self_attn
    _check_stock(layer, nn.TransformerEncoderLayer, _OF_LAYER)
    _check_stock(attention, nn.MultiheadAttention, ("forward",))
    if attention.bias_k is not None or attention.add_zero_attn:
        raise ValueError("layer's attention has add_bias_kv or add_zero_attn; expected neither")
    for name in ("in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"):
        owner, _, leaf = name.rpartition(".")
        if not isinstance(getattr(attention.get_submodule(owner), leaf), nn.Parameter | None):
            raise ValueError(
                f"layer's self_attn.{name} is pruned or parametrised, which a copy cannot keep; "
                "make that permanent first, as torch.nn.utils.prune.remove does"
            )


def _check_stock(module: nn.Module, stock: type, methods: tuple[str, ...]) -> None:
    kind = type(module)
    for name in methods:
        if name in vars(module) or getattr(kind, name, None) is not getattr(stock, name):
            raise TypeError(
                f"{kind.__name__} replaces {stock.__name__}.{name}, which a copy cannot keep"
            )
    hooks = (module._forward_hooks, module._forward_pre_hooks)
    if any((*hooks, module._backward_hooks, module._backward_pre_hooks)):
        raise ValueError(
            f"{kind.__name__} has a hook or is pruned, which a copy cannot keep; set that up on "
            "the copy instead"
        )


def copy_of(layer: nn.TransformerEncoderLayer) -> nn.TransformerEncoderLayer:
    """Pruning leaves a computed tensor on its module, which `deepcopy` would refuse."""
    held = (x for module in layer.modules() for x in vars(module).values())
    computed = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and x.grad_fn}
    return copy.deepcopy(layer, computed)
