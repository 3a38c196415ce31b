"""What the Triton backends share on the host. It imports without Triton."""

import contextlib
import functools
import importlib
import os
import re
import shutil
import sysconfig
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

DEVICE = "cuda"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_OLDEST_TRITON = (3, 6)
_OLDEST_GPU = (8, 0)  # the first with bf16 tensor cores


def why_missing() -> str | None:
    """The cause and the cure if Triton kernels cannot run here."""
    if reason := _why_no_triton():
        return reason
    return (
        None if os.environ.get("TRITON_INTERPRET") == "1" else _why_no_gpu() or _why_no_compiler()
    )


@functools.cache
def _why_no_triton() -> str | None:
    cure = "Run `pip install 'triton>={}.{}'`.".format(*_OLDEST_TRITON)
    try:
        version = importlib.import_module("triton").__version__
    except ImportError as error:
        return f"Triton cannot be imported ({error}). {cure}"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON:
        return f"Triton {version} is too old. {cure}"
    return None


@functools.cache
def _why_no_gpu() -> str | None:
    if not torch.cuda.is_available() or torch.version.hip:
        return "PyTorch sees no NVIDIA GPU. TRITON_INTERPRET=1 runs the kernels slowly on the CPU."
    oldest = min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if oldest < _OLDEST_GPU:
        return (
            "a GPU here has compute capability {}.{}, and the kernels need {}.{}. "
            "If there is a newer one, hide the older with CUDA_VISIBLE_DEVICES."
        ).format(*oldest, *_OLDEST_GPU)
    return None


@functools.cache
def _why_no_compiler() -> str | None:
    """Triton builds its launcher from C, with the compilers that it looks for in this order."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        return f"Triton needs a C compiler, and {' or '.join(names)} is missing. Install gcc."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers, which were not found. Install python3-dev."
    return None


def on_device_of(x: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device's current stream, wherever its arguments are."""
    return torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()


def dot_precision(dtype: torch.dtype) -> str:
    """`input_precision` for tl.dot: fp32 uses tf32 only if PyTorch's own products may."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
