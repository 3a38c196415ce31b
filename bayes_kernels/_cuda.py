"""The CUDA C++ kernels in csrc/cuda/: how they are built, and their launches."""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from bayes_kernels import _build
from bayes_kernels._native import view

_OLDEST_GPU = (8, 0)  # the first with warp reductions in hardware
_FALLBACK = (
    "Meanwhile, matchings on the GPU are solved on the CPU, with the same results: each call "
    "waits for the GPU and copies its matrices both ways, and cannot be part of a CUDA graph."
)


def library(capabilities: set[tuple[int, int]]) -> _build.Library:
    """The architectures are among the flags, and so in the cache's key."""
    codes = [f"{major}{minor}" for major, minor in sorted(capabilities)]
    flags = ("-O3", *(f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes))
    return _build.Library("cuda", ("cuda/bindings.cpp", "cuda/kernels.cu"), ("cuda",), flags)


def why_missing() -> str | None:
    """The cause, the cure and the fallback, if the kernels cannot run here. It may build."""
    loaded = _load()
    return f"{loaded.rstrip()} {_FALLBACK}" if isinstance(loaded, str) else None


@functools.cache
def _load() -> ModuleType | str:
    capabilities = _capabilities()
    if not capabilities:
        return "PyTorch sees no NVIDIA GPU."
    if min(capabilities) < _OLDEST_GPU:
        return "a GPU here has compute capability {}.{}, and the CUDA kernels need {}.{}.".format(
            *min(capabilities), *_OLDEST_GPU
        )
    wanted, toolkit = library(capabilities), _toolkit()
    cached = _build.cached_path(wanted).exists()
    if toolkit is None and not cached:
        return (
            "nvcc was not found. Install the CUDA toolkit, or set CUDA_HOME, then run "
            "`python -m bayes_kernels build`."
        )
    # The library needs the toolkit's runtime, which may not be torch's or on the loader's path.
    for runtime in toolkit.glob("lib*/libcudart.so") if toolkit else ():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(runtime))
    with contextlib.nullcontext() if cached else _building_with(toolkit):
        return _build.why_missing(wanted) or _build.load(wanted)


def _capabilities() -> set[tuple[int, int]]:
    if not torch.cuda.is_available() or torch.version.hip:
        return set()
    return set(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))


def _toolkit() -> Path | None:
    """The toolkit's folder. nvcc is asked for it, since the one on PATH may be a wrapper script."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    usual = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/cuda/bin"])
    nvcc = shutil.which("nvcc", path=os.path.join(home, "bin") if home else usual)
    if nvcc is None:
        return None
    steps = subprocess.run([nvcc, "--dryrun", "-E", "x.cu"], capture_output=True, text=True)
    top = re.search(r"^#\$ TOP=(.+)$", steps.stderr, re.MULTILINE)
    return Path(top[1]).resolve() if top else Path(nvcc).parents[1]


def _building_with(toolkit: Path | None) -> contextlib.AbstractContextManager[object]:
    from unittest import mock

    from torch.utils import cpp_extension

    return mock.patch.object(cpp_extension, "CUDA_HOME", str(toolkit))


def solve(cost: Tensor, maximize: bool, out: Tensor) -> None:
    """Fills in (M, r) columns for (M, r, c) costs."""
    # Threads read a row side by side, many times over.
    cost = cost if cost.stride(2) == 1 else cost.contiguous()
    _launch("solve", cost, view(cost), maximize, view(out))


def sample_hard(scores: Tensor, key: Tensor | None, noise_scale: float, out: Tensor) -> None:
    """Fills in contiguous (n_samples, M, n, n) matchings for (M, n, n) scores."""
    # The kernel keeps the noisy scores in its result, which therefore has to be fp32.
    scores = scores.float()
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    key = None if key is None else key.contiguous()
    arguments = view(scores), len(scores), view(key), noise_scale, view(wide)
    _launch("sample_hard", wide.flatten(0, 1), *arguments)
    if wide is not out:
        out.copy_(wide)


def _launch(entry: str, matrices: Tensor, *arguments: Any) -> None:
    """Runs on the matrices' device and its current stream, which also own the workspace."""
    module = _load()
    assert not isinstance(module, str), module
    items, rows, columns = matrices.shape
    workspace = matrices.new_empty(module.workspace_bytes(items, columns), dtype=torch.uint8)
    with torch.cuda.device(matrices.device):
        stream = torch.cuda.current_stream().cuda_stream
        batch = module.Batch(items, rows, columns, workspace.data_ptr(), stream)
        getattr(module, entry)(batch, *arguments)
