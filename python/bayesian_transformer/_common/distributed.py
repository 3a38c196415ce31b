"""What data-parallel training needs. Outside a process group, these do nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bayes_kernels._private import draw_key


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_key(device: torch.device) -> Tensor:
    """A fresh key for noise. It differs between ranks, which scripts usually seed alike."""
    key = draw_key(device)
    return key ^ dist.get_rank() if _active() else key


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages the module. Inside `forward`, its parameters do not show it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def whole(parameter: Tensor) -> Tensor:
    """Gathers a parameter that FSDP keeps sharded outside `forward`. Every rank must call this."""
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


@torch.no_grad()
def assign(parameter: Tensor, value: Tensor) -> None:
    """Sets a parameter to a value that broadcasts to it, even if FSDP has sharded it."""
    value = value.to(parameter.device, parameter.dtype).expand(parameter.shape)
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        sharded: Any = parameter
        value = distribute_tensor(value.contiguous(), sharded.device_mesh, sharded.placements)
    parameter.copy_(value)


def tie(x: Tensor, *modules: nn.Module) -> Tensor:
    """x, with a zero gradient to the modules' parameters in case the loss does not use them.

    DistributedDataParallel waits for a gradient to every parameter.
    """
    if not _active() or not torch.is_grad_enabled():
        return x
    return x + sum(p.flatten()[:0].sum() for module in modules for p in module.parameters())
