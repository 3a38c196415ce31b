"""What data-parallel training needs. Outside a process group, these do nothing."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_key(device: torch.device) -> Tensor | None:
    """A fresh noise key that differs between ranks, though scripts usually seed them alike.

    None on rank 0, which draws as a single process does.
    """
    if not _active() or dist.get_rank() == 0:
        return None
    return (torch.randint(2**32, (), device=device) + dist.get_rank() * 0x2545F491) % 2**32


def whole(parameter: Tensor) -> Tensor:
    """Gathers a parameter that FSDP keeps sharded outside `forward`. Every rank must call this."""
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


def tie(x: Tensor, module: nn.Module) -> Tensor:
    """x, with a zero gradient to the module's parameters in case the loss does not use them.

    DistributedDataParallel waits for a gradient to every parameter.
    """
    if not _active() or not torch.is_grad_enabled():
        return x
    return x + sum(p.flatten()[:0].sum() for p in module.parameters())
