"""A stand-in for the CUDA driver: launches compile as they would for a GPU, and nothing runs.

Give the real launch wrappers meta tensors. A kernel that needs more shared memory than the card
has raises Triton's own OutOfResources.
"""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget

# Bytes of shared memory for one block, by architecture: A100, the RTX 30 series, H100.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclasses.dataclass
class Launch:
    name: str
    grid: tuple[int, int, int]
    warps: int
    shared: int
    cubin: bytes = dataclasses.field(repr=False)

    @property
    def registers(self):
        return int(re.search(r"REG:(\d+)", _dump(self.cubin, "-res-usage"))[1])

    @property
    def spilled(self):
        """Bytes of stack for each thread."""
        return int(re.search(r"STACK:(\d+)", _dump(self.cubin, "-res-usage"))[1])

    @property
    def spills_in_inner_loops(self):
        """Whether a loop that holds no other loop touches the stack."""
        code = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,})\*/(.*);", self.sass)]
        jumps = [(re.search(r"BRA\b.*0x(\w+)", text), at) for at, text in code]
        loops = [(int(to[1], 16), at) for to, at in jumps if to and int(to[1], 16) < at]
        inner = [(a, b) for a, b in loops if not any(a <= c and d < b for c, d in loops)]
        spills = [at for at, text in code if re.search(r"\b(LDL|STL)\b", text)]
        return any(a <= at <= b for a, b in inner for at in spills)

    @property
    def tensor_cores(self):
        """The instructions in use: HGMMA (sm_90's asynchronous ones), HMMA, both or neither."""
        return set(re.findall(r"\b(HG?MMA)\b", self.sass))

    @property
    def sass(self):
        return _dump(self.cubin, "-sass")


@functools.cache
def _dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class _Driver:
    """Triton caches kernels and limits by device, so each architecture is a device of its own."""

    def __init__(self):
        self.utils = self
        self.arch, self.launches = None, None

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[device]}

    def load_binary(self, name, cubin, shared, device):
        return name, cubin, 0, 0, 1024  # the second comes back to the launcher as its function

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, cubin, *_):
            grid = (x, y, z)
            if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
                raise RuntimeError(f"{metadata.name} has the grid {grid}, beyond {GRID_LIMITS}")
            self.launches.append(
                Launch(metadata.name, grid, metadata.num_warps, metadata.shared, cubin)
            )

        return launch


_DRIVER = _Driver()


@contextlib.contextmanager
def stand_in(arch):
    """Yields a list that receives each Launch. The driver stays active for the whole process."""
    triton.runtime.driver.set_active(_DRIVER)
    _DRIVER.arch, _DRIVER.launches = arch, []
    try:
        yield _DRIVER.launches
    finally:
        _DRIVER.arch, _DRIVER.launches = None, None
