"""What a call into a compiled library needs: tensors, an instruction set and a thread count."""

import functools
import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# In the order of Dtype in csrc/common/tensor.h.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.int64)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_IMPORTING_PROCESS = os.getpid()


def view(tensor: Tensor | None) -> tuple[int, int, tuple[int, ...]] | None:
    """A tensor as csrc/common/binding.h reads it. The caller keeps the tensor alive."""
    if tensor is None:
        return None
    return tensor.data_ptr(), _CODES[tensor.dtype], tensor.stride()


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    """The caller holds the list while native code runs, since it may own copies."""
    return [None if x is None else x.contiguous() for x in tensors]


def in_fp32(x: Tensor | None) -> Tensor | None:
    """A mask stays as it is."""
    return x if x is None or x.dtype is torch.float32 or not x.is_floating_point() else x.float()


def addresses(*tensors: Tensor | None) -> tuple[int, ...]:
    """Contiguous tensors as csrc/common/module.h reads them."""
    return tuple([0 if x is None else x.data_ptr() for x in tensors])


def call(module: ModuleType, entry: str, *arguments: Any) -> Any:
    """Every entry point ends with the instruction set and the number of threads."""
    return getattr(module, entry)(*arguments, isa(module), threads())


def isa(module: ModuleType) -> str:
    """The instruction set named by BAYES_KERNELS_ISA, or else this CPU's fastest."""
    supported = _isas(module)
    chosen = os.environ.get("BAYES_KERNELS_ISA") or supported[0]
    if chosen not in supported:
        raise ValueError(f"BAYES_KERNELS_ISA is {chosen!r}; this CPU runs {', '.join(supported)}")
    return chosen


@functools.cache
def _isas(module: ModuleType) -> list[str]:
    return module.isas()


def threads() -> int:
    """torch's thread count, but one after a fork: OpenMP would wait for the parent's threads."""
    return torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1


def words(key: Tensor | None) -> tuple[int, ...]:
    """A Philox key as native code takes it."""
    return (0, 0) if key is None else tuple(word & 0xFFFFFFFF for word in key.tolist())
