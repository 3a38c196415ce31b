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
    return None if is_interpreted() else _why_no_gpu() or _why_no_compiler()


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_no_card() -> str | None:
    if torch.version.hip:
        return "PyTorch sees no NVIDIA GPU: this build of it is for AMD's."
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return (
            f"PyTorch sees no NVIDIA GPU: torch {torch.__version__} is a CPU-only build. "
            "If there is a card, install a CUDA build of torch."
        )
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        f"PyTorch sees no NVIDIA GPU: it is built for CUDA {torch.version.cuda}, but finds no card"
        + ("" if hidden is None else f" with CUDA_VISIBLE_DEVICES={hidden!r}")
        + ". If `nvidia-smi` shows one, its driver may be too old."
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
    if reason := why_no_card():
        return f"{reason} TRITON_INTERPRET=1 runs the kernels slowly on the CPU."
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


def architecture(x: Tensor) -> int:
    """Of the card that holds x, such as 80. The interpreter passes for an H100."""
    return 10 * _capability(x.device.index)[0] if x.is_cuda else 90


@functools.cache
def _capability(index: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(index)


def holds_operands(x: Tensor) -> bool:
    """Whether products take both operands from registers, as on all but the H100 and its heirs."""
    return architecture(x) not in (90, 100)


def dot_precision(dtype: torch.dtype) -> str:
    """`input_precision` for tl.dot: three tf32 products keep fp32's accuracy.

    One is enough if PyTorch's own products may use tf32.
    """
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "tf32x3"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
