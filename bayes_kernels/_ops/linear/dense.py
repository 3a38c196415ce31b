"""What `fused_linear` and `pooled_linear` share: which backend runs, and in which dtype."""

from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._runtime import backends
from bayes_kernels._runtime.op import Op, Optionals, P, Tensors

_HALVES = (torch.bfloat16, torch.float16)


class DenseOp(Op[P]):
    """Its problem starts with `input`, `weight` and `bias`."""

    def checked(self, p: P, mixed: bool = False) -> P:
        """With `mixed`, as under autocast, the tensors may be of several floating dtypes."""
        raise NotImplementedError

    def obstacle(self, p: P) -> str | None:
        return None if all(map(_is_ordinary, p[1:3])) else "a tensor subclass"

    def backward(
        self, kernels: Any, p: P, saved: Tensor, upstream: Optionals, grads: Tensors
    ) -> None:
        kernels.backward(p, saved, upstream[0], [grad if grad.numel() else None for grad in grads])

    def run(self, p: P, backend: str | None) -> Tensors:
        narrow, mixed = is_narrow(p[0]), _is_autocast(p[0])
        chosen = self.choose(p, backend, torch.float32 if narrow else p[0].dtype)
        if chosen in backends.IN_PYTORCH:
            return self.in_pytorch(self.checked(p, narrow and mixed), chosen, backend)
        return self.launch_narrow(p, chosen, mixed) if narrow else self.launch(p, chosen)

    def launch_narrow(self, p: P, backend: str, mixed: bool) -> Tensors:
        """For a product in 16 bits, which is `mixed` under autocast."""
        if mixed:
            dtype = torch.get_autocast_dtype(p[0].device.type)
            p = self.autocast(self.checked(p, mixed), dtype, backend)
        return self.launch(p, backend)

    def autocast(self, p: P, dtype: torch.dtype, backend: str) -> P:
        """The problem whose product is in this dtype."""
        return self.problem(*(None if x is None else x.to(dtype) for x in p[:3]), *p[3:])


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def is_narrow(x: Tensor) -> bool:
    return x.dtype in _HALVES or (x.dtype == torch.float32 and _is_autocast(x))


def _is_ordinary(x: Tensor | None) -> bool:
    """A quantised or sharded weight knows PyTorch's ops alone. Tracing's stand-ins know ours."""
    kind = type(x)
    return x is None or kind in (Tensor, nn.Parameter) or "torch._subclasses" in kind.__module__
