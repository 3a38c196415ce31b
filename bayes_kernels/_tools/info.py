"""The `info` and `build` commands."""

import importlib.util
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from bayes_kernels._runtime import backends, build, native
from bayes_kernels._runtime.triton import why_no_card


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return found[1] if found else platform.processor() or platform.machine()


def _instruction_set() -> str | None:
    kernels = backends.module("permuted_attention", "cpu")
    return None if kernels.why_missing() else native.isa(build.load(kernels.LIBRARY))


def _triton_version() -> str | None:
    return (
        importlib.import_module("triton").__version__
        if importlib.util.find_spec("triton")
        else None
    )


def package_version() -> str | None:
    project = Path(__file__).parents[2] / "pyproject.toml"  # a checkout need not be installed
    text = project.read_text(encoding="utf-8") if project.exists() else ""
    if found := re.search(r'name = "bayes-kernels"\nversion = "(.+)"', text):
        return found[1]
    try:
        return metadata.version("bayes-kernels")
    except metadata.PackageNotFoundError:
        return None


def machine(device: str) -> dict[str, object]:
    on_gpu = device.startswith("cuda")
    return {
        "CPU": _cpu_name(),
        "threads": torch.get_num_threads(),
        "instruction set": None if on_gpu else _instruction_set(),
        "GPU": torch.cuda.get_device_name(device) if on_gpu else None,
        "torch": torch.__version__,
        "Triton": _triton_version() if on_gpu else None,
        "Python": platform.python_version(),
    }


def _devices() -> list[str]:
    return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def _report_backends() -> int:
    """Builds, proves and prints each backend. Returns how many should run but do not."""
    failures = 0
    for op in backends.OPS:
        print(
            op,
            *(f"  {name:<10} available" for name in backends.in_pytorch(op)),
            sep="\n",
            flush=True,
        )
        for name in backends.fused(op):
            kernels = backends.module(op, name)
            wanted = kernels.DEVICE in _devices()
            reason = backends.why_unavailable(op, name) if wanted else "torch finds no CUDA device."
            failures += wanted and reason is not None and name != "cuda"  # Triton stands in for it
            print(f"  {name:<10} {f'missing: {reason}' if reason else 'available'}", flush=True)
    return failures


def info() -> int:
    facts = machine("cpu") | {"cache": build.cache_folder()}
    if torch.cuda.is_available():
        facts["GPU"] = torch.cuda.get_device_name()
    else:
        facts["GPU"] = f"none. {why_no_card()}"
    for variable in ("BAYES_KERNELS_BACKEND", "BAYES_KERNELS_ISA", "BAYES_KERNELS_CACHE"):
        facts[variable] = os.environ.get(variable) or "not set"
    for name, value in facts.items():
        print(f"{name}: {'none' if value is None else value}")
    _report_backends()
    for device in _devices():
        for op in backends.OPS:
            try:
                chosen = backends.resolve(op, None, device, torch.float32)
            except (ValueError, RuntimeError) as error:
                chosen = f"an error: {error}"
            print(f"{op} in float32 on {device} gets {chosen}")
    return 0


def build_all() -> int:
    return int(_report_backends() > 0)
