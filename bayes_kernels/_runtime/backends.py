"""Chooses the backend of a call.

An op's folder has `reference.py`, and a module for each fused backend that it lists in
`BACKENDS`, fastest first. Such a module imports without its toolchain, and defines:

- `DEVICE`: the type of device on which it is a default;
- `DTYPES`: the dtypes that it takes;
- `why_missing() -> str | None`: the cause and the cure if it cannot run here. It may build;
- `is_built() -> bool`, if an op may prefer it for some problems.

Where none of them fits, the op runs in plain PyTorch: on the first of its `IN_PYTORCH`, if it has
something faster than the reference.
"""

import functools
import importlib
import os
import threading
import warnings
from types import ModuleType

import torch

from bayes_kernels._runtime import proofs
from bayes_kernels._runtime.library import in_forward_mode
from bayes_kernels._runtime.triton import is_interpreted

# These run on any device and dtype, and autograd differentiates them.
IN_PYTORCH = ("pytorch", "reference")
NAMES = (*IN_PYTORCH, "cpu", "triton", "cuda")
# Each op's folder, by its name. Those from `pooled_linear` on are the layers' own: see `_private`.
OPS = {
    "permuted_attention": "attention",
    "sinkhorn": "sinkhorn",
    "gumbel_sinkhorn": "sinkhorn",
    "linear_assignment": "assignment",
    "fused_linear": "linear",
    "pooled_linear": "pooled",
    "pooled_passes": "pooled_passes",
    "draw_orders": "orders",
    "learned_orders": "learned",
    "pass_summary": "summary",
    "batch_moments": "scores",
    "merged_moments": "scores",
    "distance_scores": "scores",
}

_warned: set[str] = set()
_IMPORTING = threading.RLock()


def fused(op: str) -> tuple[str, ...]:
    """The op's fused backends, fastest first."""
    return _package(op).BACKENDS


def in_pytorch(op: str) -> tuple[str, ...]:
    """The op's other backends, fastest first."""
    return getattr(_package(op), "IN_PYTORCH", ("reference",))


@functools.cache
def _package(op: str) -> ModuleType:
    return importlib.import_module(f"bayes_kernels._ops.{OPS[op]}")


@functools.cache
def module(op: str, backend: str) -> ModuleType:
    with _IMPORTING:  # Python may hand one of two threads a module that is half imported.
        return importlib.import_module(f"bayes_kernels._ops.{OPS[op]}.{backend}")


def choose(
    op: str,
    backend: str | None,
    device: str,
    dtype: torch.dtype,
    obstacle: str | None = None,
    suited: bool = True,
    preferred: str | None = None,
) -> str:
    """The backend of a call. A fused one cannot take `obstacle`, and is slow unless `suited`."""
    if in_forward_mode():
        obstacle = "forward-mode differentiation"
    if torch.compiler.is_compiling():
        from bayes_kernels._runtime.backends_traced import resolve_while_tracing

        if torch._C._are_functorch_transforms_active():  # it has no public counterpart
            obstacle = "torch.func transforms inside torch.compile"
        return resolve_while_tracing(op, backend, device, dtype, obstacle, suited, preferred)
    return resolve(op, backend, device, dtype, obstacle, suited, preferred)


def resolve(
    op: str,
    backend: str | None,
    device: str,
    dtype: torch.dtype,
    obstacle: str | None = None,
    suited: bool = True,
    preferred: str | None = None,
) -> str:
    backend = _from_environment(op) if backend is None else backend
    if backend is None:
        names = fused(op) if suited else ()
        if (
            preferred
            and device == module(op, preferred).DEVICE
            and module(op, preferred).is_built()
        ):
            names = (preferred, *names)
        return _first_to_fit(op, () if obstacle else names, device, dtype)
    if backend in in_pytorch(op):
        return backend
    if backend not in fused(op):
        known = ", ".join(map(repr, (*in_pytorch(op), *fused(op))))
        raise ValueError(f"backend is {backend!r}; {op} has {known}, or None for the fastest")
    kernels = module(op, backend)
    interpreted = backend == "triton" and is_interpreted()
    if device != kernels.DEVICE and not interpreted:
        obstacle = f"tensors on {device}; it runs on {kernels.DEVICE}"
    elif dtype not in kernels.DTYPES:
        obstacle = f"{dtype}; it takes {', '.join(map(str, kernels.DTYPES))}"
    if obstacle:
        raise ValueError(
            f"backend {backend!r} of {op} does not support {obstacle}. "
            "Use backend=None or 'reference'."
        )
    if reason := why_unavailable(op, backend):
        raise RuntimeError(f"backend {backend!r} of {op} is unavailable: {reason}")
    return backend


def _from_environment(op: str) -> str | None:
    """BAYES_KERNELS_BACKEND names the backend of every op that has one of that name."""
    name = os.environ.get("BAYES_KERNELS_BACKEND")
    if name and name not in NAMES:
        raise ValueError(f"BAYES_KERNELS_BACKEND is {name!r}; expected one of {', '.join(NAMES)}")
    return name if name in (*in_pytorch(op), *fused(op)) else None


def why_unavailable(op: str, backend: str) -> str | None:
    """The cause and the cure. On a card that is new to it, the op first proves itself."""
    kernels = module(op, backend)
    return kernels.why_missing() or (
        proofs.failure(op, backend) if kernels.DEVICE == "cuda" else None
    )


def _first_to_fit(op: str, names: tuple[str, ...], device: str, dtype: torch.dtype) -> str:
    warned = False
    for name in names:
        kernels = module(op, name)
        if device != kernels.DEVICE or dtype not in kernels.DTYPES:
            continue
        reason = why_unavailable(op, name)
        if reason is None:
            return name
        if not warned and reason not in _warned:
            _warned.add(reason)
            warnings.warn(
                f"bayes_kernels is using a much slower backend than {name!r}, because {reason}",
                RuntimeWarning,
                stacklevel=8,
            )
        warned = True  # The later backends are only substitutes for this one.
    return in_pytorch(op)[0]
