"""Builds and launches the CUDA C++ kernels in csrc/<op>/cuda/."""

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

from bayes_kernels._runtime import build
from bayes_kernels._runtime.triton import why_no_card

_OLDEST_GPU = (8, 0)  # the first with warp reductions in hardware


def library(
    op: str, capabilities: set[tuple[int, int]], toolkit: Path | None = None
) -> build.Library:
    """The architectures are among the flags, and so in the cache's key."""
    codes = [f"{major}{minor}" for major, minor in sorted(capabilities)]
    flags = ("-O3", *(f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes))
    units = (f"{op}/cuda/bindings.cpp", f"{op}/cuda/kernels.cu")
    return build.Library(f"{op}_cuda", units, (f"{op}/cuda", "assignment/cuda"), flags, toolkit)


def why_missing(op: str) -> str | None:
    """The cause and the cure, if the kernels cannot run here. It may build."""
    return loaded if isinstance(loaded := _load(op), str) else None


@functools.cache
def is_built(op: str) -> bool:
    """Whether they can run without compiling."""
    found = _capabilities()
    cached = bool(found) and build.cached_path(library(op, found, _toolkit())).exists()
    return cached and why_missing(op) is None


@functools.cache
def _load(op: str) -> ModuleType | str:
    capabilities = _capabilities()
    if not capabilities:
        return why_no_card() or "PyTorch sees no NVIDIA GPU."
    if min(capabilities) < _OLDEST_GPU:
        return "a GPU here has compute capability {}.{}, and the CUDA kernels need {}.{}.".format(
            *min(capabilities), *_OLDEST_GPU
        )
    toolkit = _toolkit()
    wanted = library(op, capabilities, toolkit)
    if toolkit is None and not build.cached_path(wanted).exists():
        return (
            "nvcc was not found. Install the CUDA toolkit, or set CUDA_HOME, then run "
            "`python -m bayes_kernels build`."
        )
    # The library needs the toolkit's runtime, which may not be torch's or on the loader's path.
    for runtime in toolkit.glob("lib*/libcudart.so") if toolkit else ():
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(runtime))
    return build.why_missing(wanted) or build.load(wanted)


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


def launch(op: str, entry: str, matrices: Tensor, *arguments: Any) -> None:
    """Runs on the matrices' device and its current stream, which also own the workspace."""
    module = _load(op)
    assert not isinstance(module, str), module
    items, rows, columns = matrices.shape
    workspace = matrices.new_empty(module.workspace_bytes(items, columns), dtype=torch.uint8)
    with torch.cuda.device(matrices.device):
        stream = torch.cuda.current_stream().cuda_stream
        batch = module.Batch(items, rows, columns, workspace.data_ptr(), stream)
        getattr(module, entry)(batch, *arguments)
