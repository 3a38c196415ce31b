"""What a call into a compiled library needs: tensors, an instruction set and a thread count."""

import os
from types import ModuleType

import torch
from torch import Tensor

# In the order of Dtype in csrc/common/tensor.h.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.int64)
_IMPORTING_PROCESS = os.getpid()


def view(tensor: Tensor | None) -> tuple[int, int, tuple[int, ...]] | None:
    """A tensor as csrc/common/binding.h reads it. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    return tensor.data_ptr(), _DTYPES.index(tensor.dtype), tensor.stride()


def isa(module: ModuleType) -> str:
    """The instruction set named by BAYES_KERNELS_ISA, or else this CPU's fastest."""
    supported: list[str] = module.isas()
    chosen = os.environ.get("BAYES_KERNELS_ISA") or supported[0]
    if chosen not in supported:
        raise ValueError(f"BAYES_KERNELS_ISA is {chosen!r}; this CPU runs {', '.join(supported)}")
    return chosen


def threads() -> int:
    """torch's thread count, but one after a fork: OpenMP would wait for the parent's threads."""
    return torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1
