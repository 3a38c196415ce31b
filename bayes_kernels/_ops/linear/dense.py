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

    def suits_kernels(self, p: P) -> bool:
        return not (p[0].is_cpu and is_narrow(p[0]))

    def backward(
        self, kernels: Any, p: P, saved: Tensor, upstream: Optionals, grads: Tensors
    ) -> None:
        kernels.backward(p, saved, upstream[0], [grad if grad.numel() else None for grad in grads])

    def run(self, p: P, backend: str | None) -> Tensors:
        narrow, mixed = is_narrow(p[0]), _is_autocast(p[0])
        chosen = self.choose(p, backend, torch.float32 if narrow else p[0].dtype)
        if narrow or chosen in backends.IN_PYTORCH:
            p = self.checked(p, narrow and mixed)
        if chosen in backends.IN_PYTORCH:
            return self.in_pytorch(p, chosen, backend)
        if chosen != "cpu":
            dtype = torch.get_autocast_dtype(p[0].device.type) if narrow and mixed else None
            return self.launch(p if dtype is None else self.autocast(p, dtype), chosen)
        if not narrow:
            return (self.on_cpu(p),)
        # 16 bits are faster in PyTorch, so the CPU's kernel takes them only by name, in fp32.
        out = self.on_cpu(self.problem(*map(_widened, p)))
        return (out if mixed else out.to(p[0].dtype),)

    def autocast(self, p: P, dtype: torch.dtype) -> P:
        """The problem whose product is in this dtype."""
        return self.problem(*(None if x is None else x.to(dtype) for x in p[:3]), *p[3:])

    def on_cpu(self, p: P) -> Tensor:
        return self.launch(p, "cpu")[0]


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def is_narrow(x: Tensor) -> bool:
    return x.dtype in _HALVES or (x.dtype == torch.float32 and _is_autocast(x))


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.is_floating_point() else x


def _is_ordinary(x: Tensor | None) -> bool:
    """A quantised or sharded weight knows PyTorch's ops alone. Tracing's stand-ins know ours."""
    kind = type(x)
    return x is None or kind in (Tensor, nn.Parameter) or "torch._subclasses" in kind.__module__
