"""For buffers that 16 bits cannot hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class WideBuffers(nn.Module):
    """Its own floating buffers follow the model to a device and to float64, but not below fp32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            if _is_narrow(new := getattr(self, name)):
                setattr(self, name, (new if old.is_meta else old).to(new.device, torch.float32))
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, _ in self.named_buffers(prefix=prefix.rstrip("."), recurse=False):
            if name in state and _is_narrow(state[name]):
                state[name] = state[name].float()
        super()._load_from_state_dict(state, prefix, *rest)


def wide_scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32))


def _is_narrow(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype.itemsize < 4
