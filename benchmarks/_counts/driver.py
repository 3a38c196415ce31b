"""A stand-in for the CUDA driver: launches compile as they would for a GPU, and nothing runs.

Give the real launch wrappers meta tensors. A kernel that needs more shared memory than the card
has raises Triton's own OutOfResources.
"""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from benchmarks._counts import sass

# Bytes of shared memory for one block, by architecture: A100, the RTX 30 series, H100, B200.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclasses.dataclass
class Launch:
    name: str
    grid: tuple[int, ...]
    warps: int
    shared: int
    cubin: bytes = dataclasses.field(repr=False)
    moved: int  # bytes, if it reads or writes once all of each tensor whose address it uses

    @property
    def registers(self) -> int:
        return self._usage("REG")

    @property
    def spilled(self) -> int:
        """Bytes of stack for each thread."""
        return self._usage("STACK")

    @property
    def spills_in_inner_loops(self) -> bool:
        return bool(self.spilled) and sass.read(self.cubin).spills_in_inner_loops()

    @property
    def tensor_cores(self) -> set[str]:
        """The instructions in use: HGMMA (sm_90's asynchronous ones), HMMA, both or neither."""
        return set(re.findall(r"\b(HG?MMA)\b", self.sass))

    @property
    def is_serialised(self) -> bool:
        """Whether ptxas has made each asynchronous product wait for the one before."""
        return self.sass.count("WARPGROUP.DEPBAR") >= self.sass.count("HGMMA") > 0

    @property
    def sass(self) -> str:
        return sass.dump(self.cubin, "nvdisasm", "-gi", "-c")

    def _usage(self, name: str) -> int:
        return int(
            re.findall(rf"{name}:(\d+)", sass.dump(self.cubin, "cuobjdump", "-res-usage"))[0]
        )


def stored_bytes(x: Tensor) -> int:
    sizes = (size for size, step in zip(x.shape, x.stride(), strict=True) if step)
    return math.prod(sizes) * x.element_size()


def _parameters(kinds: Any, values: Any) -> Iterator[Any]:
    if isinstance(kinds, tuple):
        for kind, value in zip(kinds, values, strict=True):
            yield from _parameters(kind, value)
    elif kinds != "constexpr":
        yield values


def _moved(source: Any, ptx: str, arguments: tuple[Any, ...]) -> int:
    """A tensor counts once for each argument that holds it, so twice if changed in place."""
    used = {int(index) for index in re.findall(r"\[\w+_param_(\d+)\]", ptx)}
    pairs = enumerate(zip(source.signature.values(), arguments, strict=True))
    flat = [(at, x) for at, pair in pairs for x in _parameters(*pair)]
    tensors = {(at, id(x)): x for index, (at, x) in enumerate(flat) if index in used}
    return sum(stored_bytes(x) for x in tensors.values() if isinstance(x, Tensor))


class _Driver:
    """Triton caches kernels and limits by device, so each architecture is a device of its own."""

    def __init__(self) -> None:
        self.utils, self.arch = self, 0
        self.launches: list[Launch] = []

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY[device]}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        return name, cubin, 0, 0, 1024  # the second comes back to the launcher as its function

    def unload_module(self, module: Any) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        def launch(x: int, y: int, z: int, stream: int, cubin: bytes, *rest: Any) -> None:
            grid, name = (x, y, z), metadata.name
            if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
                raise RuntimeError(f"{name} has the grid {grid}, beyond {GRID_LIMITS}")
            compiled = source.fn.device_caches[self.arch][0].values()
            ptx = next(one.asm["ptx"] for one in compiled if one.metadata is metadata)
            moved = _moved(source, ptx, rest[-len(source.signature) :])
            self.launches.append(
                Launch(name, grid, metadata.num_warps, metadata.shared, cubin, moved)
            )

        return launch


_DRIVER = _Driver()


def passing_for(arch: int) -> contextlib.AbstractContextManager[Any]:
    """The package then takes that card's tiles."""
    return mock.patch("bayes_kernels._runtime.triton.architecture", lambda x: arch)


@contextlib.contextmanager
def stand_in(arch: int) -> Iterator[list[Launch]]:
    """Yields a list that receives each Launch. The driver stays active for the whole process."""
    triton.runtime.driver.set_active(_DRIVER)
    _DRIVER.arch, _DRIVER.launches = arch, []
    try:
        with passing_for(arch):
            yield _DRIVER.launches
    finally:
        _DRIVER.arch, _DRIVER.launches = 0, []
