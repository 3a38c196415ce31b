"""The stand-in driver reports a sound kernel as such, and each of these bugs."""

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from benchmarks._counts.driver import stand_in


@triton.jit
def product(source, target, steps, SIZE: tl.constexpr, BUG: tl.constexpr):
    index = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for step in range(steps):
        x = tl.load(source + step * SIZE * SIZE + index)
        total = tl.dot(x, x, total, input_precision="ieee")
        if BUG == "changing type":
            total = total.to(tl.float16)
    tl.store(target + index, total)


def launched(arch=90, dtype=torch.bfloat16, size=64, grid=(1,), bug="none", **options):
    x = torch.empty(1, dtype=dtype, device="meta")
    with stand_in(arch) as launches:
        product[grid](x, x, 32, size, bug, enable_fp_fusion=True, **options)
    (launch,) = launches
    return launch


@pytest.mark.parametrize(("arch", "instruction"), [(80, "HMMA"), (90, "HGMMA")])
def test_a_sound_kernel_passes(arch, instruction):
    launch = launched(arch, grid=(70_000, 2))
    assert (launch.name, launch.grid) == ("product", (70_000, 2, 1))
    assert launch.tensor_cores == {instruction}
    assert launch.shared > 0 and launch.registers > 0 and launch.spilled == 0


def test_a_product_without_tensor_cores_shows():
    assert not launched(dtype=torch.float32, size=16).tensor_cores


def test_spills_show():
    launch = launched(80, num_warps=2, maxnreg=64)
    assert launch.spilled > 0 and launch.spills_in_inner_loops


def test_too_much_shared_memory_fails():
    with pytest.raises(OutOfResources, match="shared memory"):
        launched(80, num_stages=24)


def test_a_grid_beyond_the_limits_fails():
    with pytest.raises(RuntimeError, match="grid"):
        launched(grid=(2, 70_000))


def test_code_that_only_the_interpreter_accepts_fails():
    with pytest.raises(CompilationError):
        launched(bug="changing type")
