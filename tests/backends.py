"""The backends that a test runs on."""

import dataclasses
import os
import platform

import pytest
import torch

from bayes_kernels._runtime import backends

ARM = platform.machine() in ("aarch64", "arm64")
ISAS = ("neon", "baseline") if ARM else ("avx512", "avx2", "baseline")
# The one that this CPU runs by default. The others are tested in the slow tier.
_WIDEST = torch.backends.cpu.get_cpu_capability().lower()
USUAL_ISA = "neon" if ARM else _WIDEST if _WIDEST in ISAS else "baseline"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    isa: str | None = None

    def __str__(self):
        return f"{self.backend}-{self.isa or self.device}"

    def marks(self):
        if self.device == "cuda":
            return [pytest.mark.gpu]
        return [] if self.isa in (None, USUAL_ISA) else [pytest.mark.slow]


def targets(op, *, every_isa=True, reference=True):
    """Parameters for the indirect fixture `target`: each backend of the op, on each device."""
    plain = backends.in_pytorch(op) if reference else ()
    found = [Target(backend, device) for backend in plain for device in ("cpu", "cuda")]
    for backend in backends.fused(op):
        if backend == "cpu":
            found += [Target("cpu", isa=isa) for isa in (ISAS if every_isa else [None])]
        else:
            found.append(Target(backend, "cuda"))
        if backend == "triton" and INTERPRETED:
            found.append(Target("triton"))
    return [pytest.param((op, t), id=str(t), marks=t.marks()) for t in found]


def opcheck(op, backend, *arguments):
    """PyTorch's checks of a registration, on one backend's kernel."""
    kernel = getattr(getattr(torch.ops, f"bayes_kernels_{backend}"), op).default
    assert set(torch.library.opcheck(kernel, (*arguments, True)).values()) == {"SUCCESS"}


def on(op, **options):
    """Decorates a test that takes `target`."""
    return pytest.mark.parametrize("target", targets(op, **options), indirect=True)


def assert_close_to_oracle(actual, exact, plain, name="", floor=None):
    """The error may be twice that of plain PyTorch in the same dtype, plus a floor.

    The floor is a multiple of the dtype's epsilon at the size of the exact result (at least 1).
    """
    assert actual.shape == exact.shape, name
    if not exact.numel():
        return
    if floor is None:
        floor = 32 if actual.dtype.itemsize >= 4 else 0.5
    slack = floor * torch.finfo(actual.dtype).eps * max(exact.abs().max().item(), 1.0)
    error, allowed = (
        (x.detach().cpu().double() - exact).abs().max().item() for x in (actual, plain)
    )
    assert error <= 2 * allowed + slack, f"{name}: error {error:.3g}, PyTorch's {allowed:.3g}"
