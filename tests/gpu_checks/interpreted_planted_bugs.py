"""The strict interpreter passes a sound kernel, and fails each of these bugs."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError


@triton.jit
def reverse(source, scratch, target, n, BUG: tl.constexpr):
    row = tl.program_id(0) * n
    index = tl.arange(0, 16)
    inside = index < n
    x = tl.load(source + row + index, mask=index <= n if BUG == "load" else inside)
    if BUG == "no other":
        x += 0 * tl.sum(x)
    if BUG == "shared scratch":
        tl.store(scratch + index, x, mask=inside)
    else:
        tl.store(scratch + row + index, x, mask=inside)
    if BUG != "no barrier":
        tl.debug_barrier()
    x = tl.load(scratch + row + n - 1 - index, mask=inside, other=0)
    tl.store(target + row + index + (1 if BUG == "store" else 0), x, mask=inside)
    if BUG == "atomic":
        tl.atomic_add(target - 1, 1.0)


def reverses(bug):
    source = torch.randn(2, 10)
    scratch, target = torch.zeros_like(source), torch.zeros_like(source)
    reverse[(2,)](source, scratch, target, 10, bug)
    return torch.equal(target, source.flip(1))


def test_a_sound_kernel_passes():
    assert reverses("none")


@pytest.mark.parametrize("bug", ["load", "store", "atomic"])
def test_an_access_out_of_bounds_fails(bug):
    with pytest.raises(InterpreterError, match="OutOfBounds"):
        reverses(bug)


@pytest.mark.parametrize("bug", ["shared scratch", "no barrier"])
def test_a_race_fails(bug):
    with pytest.raises(InterpreterError, match="Race"):
        reverses(bug)


def test_using_a_masked_lane_without_other_fails():
    assert not reverses("no other")


@triton.jit
def square_and_double(source, target):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(source + index)
    tl.store(target + index, tl.dot(x, x + x).to(tl.bfloat16))


def test_bf16_is_computed_and_rounded_as_on_a_gpu():
    x = torch.randint(-20, 20, (16, 16)).bfloat16()
    result = torch.empty_like(x)
    square_and_double[(1,)](x, result)
    assert torch.equal(result, (2 * x.float() @ x.float()).bfloat16())
