"""The attention op's real launches, compiled for an A100 and an H100 at the benchmark's shapes.

The tensors are on the meta device, so reading a value on the host would raise.
"""

import collections
import subprocess
import sys

import pytest
import torch
import triton

from bayes_kernels._ops.attention import triton as backend
from bayes_kernels._ops.attention.op import ATTENTION
from bayes_kernels._ops.attention.problem import Problem
from bayes_kernels._ops.attention.triton import layout
from tests.gpu_checks.driver import stand_in

FORWARD = ["prepare_tables", "attention_forward"]
BACKWARD = ["attention_statistics", "attention_gradients", "sum_parts"]
TENSOR_CORES = {80: "HMMA", 90: "HGMMA"}
SHORT, LONG = (32, 4, 128, 32), (4, 16, 4096, 64)


def problem(shape, dtype=torch.bfloat16, k=5, training=False):
    """`training` adds what a layer does: padding, dropout and learned permutations."""

    def empty(*size, dtype=torch.int64):
        return torch.empty(size, dtype=dtype, device="meta")

    batch, heads, n, _ = shape
    return Problem(
        *(empty(*shape, dtype=dtype) for _ in range(3)),
        bias=empty(heads, 17, dtype=torch.float32),
        relaxed=empty(k, 64, 64, dtype=torch.float32) if training else None,
        positions=empty(k, 1, n),
        ranks=empty(batch, n) if training else None,
        mask=empty(batch, 1, 1, n, dtype=torch.bool) if training else None,
        dropout_key=empty(2) if training else None,
        dropout_p=0.1 if training else 0.0,
        is_causal=False,
        scale=0.125,
        reduce="mean_var",
        query_mask=empty(batch, n, dtype=torch.bool) if training else None,
    )


def launched(p, arch=90, backward=True):
    results = [layout.empty(p.query) for layout in ATTENTION.results(p)]
    grads = [layout.empty(p.query) for layout in ATTENTION.gradients(p, [True] * 5)]
    saved = backend.saved_layout(p).empty(p.query)
    with stand_in(arch) as launches:
        ATTENTION.forward(backend, p, results, saved)
        if backward:
            ATTENTION.backward(backend, p, saved, results, grads)
    return launches


def assert_efficient(launches, arch, stack=0):
    assert [launch.name for launch in launches] in (FORWARD, FORWARD + BACKWARD), "launches"
    for launch in launches:
        if launch.name.startswith("attention"):
            assert TENSOR_CORES[arch] in launch.tensor_cores, f"no tensor cores in {launch}"
        assert launch.spilled <= stack, f"{launch.spilled} bytes spilled in {launch}"
        assert not (launch.spilled and launch.spills_in_inner_loops), launch


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("shape", [SHORT, LONG], ids=str)
def test_benchmark_shapes(shape, arch):
    launches = launched(problem(shape), arch)
    assert len(launches) == 5
    # An A100 holds a product's operands in registers, and parks a few values between loops.
    assert_efficient(launches, arch, stack=128 if (shape, arch) == (LONG, 80) else 0)


def test_a_training_step():
    assert_efficient(launched(problem(SHORT, training=True)), 90)


def test_a_causal_mask_of_pairs_and_one_unreduced_pass():
    """Triton makes k = 1 a constant, which the interpreter does not."""
    mask = torch.empty(2, 1, 1100, 1100, dtype=torch.bool, device="meta")
    p = problem((2, 2, 1100, 32), k=1)._replace(is_causal=True, mask=mask, reduce="none")
    launches = launched(p)
    assert [launch.name for launch in launches] == FORWARD + BACKWARD
    assert all(TENSOR_CORES[90] in launch.tensor_cores for launch in launches[1:4])


def variants(monkeypatch, lengths, training):
    """How many times each kernel would be compiled. Nothing is."""
    keys = collections.defaultdict(set)

    def skip(*, key, fn, **_):
        keys[fn.name].add(key)
        return True

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", skip)
    for n in lengths:
        for batch in (1, 13, 32):
            # No other test uses this card, so none of its kernels is cached.
            launched(problem((batch, 4, n, 32), training=training), arch=86)
    return [len(keys[name]) for name in FORWARD + BACKWARD]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "lengths",
    [[*range(2, 70), *range(70, 1024, 37), 1008], [*range(1024, 5000, 101), 1040, 2000, 4096]],
    ids=["short", "long"],
)
def test_varying_lengths_and_batches_compile_few_kernels(monkeypatch, lengths, training):
    counts = variants(monkeypatch, lengths, training)
    assert min(counts) >= 1 and max(counts) <= 3


def test_planted_bug_rows_as_long_as_the_sequence(monkeypatch):
    monkeypatch.setattr(layout, "aligned", lambda length: length)
    assert max(variants(monkeypatch, range(2, 20), training=True)) > 3


def test_launches_depend_on_neither_k_nor_the_batch():
    launches = launched(problem((70_000, *SHORT[1:]), k=63))
    assert [launch.name for launch in launches] == FORWARD + BACKWARD


@pytest.mark.parametrize("tf32", [False, True])
def test_fp32_follows_pytorchs_tf32_setting(tf32):
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    try:
        _, forward = launched(problem(SHORT, torch.float32), backward=False)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert bool(forward.tensor_cores) == tf32


def test_importing_the_package_does_not_import_triton():
    script = "import sys, bayes_kernels._ops.attention.triton; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def with_config(monkeypatch, **changes):
    configure = layout.configure
    monkeypatch.setattr(layout, "configure", lambda p: configure(p)._replace(**changes))
    return launched(problem(SHORT), backward=False)


def test_planted_bug_tiles_too_small_for_hopper(monkeypatch):
    with pytest.raises(AssertionError, match="no tensor cores"):
        assert_efficient(with_config(monkeypatch, rows=32), 90)


def test_planted_bug_tiles_too_large_for_the_registers(monkeypatch):
    with pytest.raises(AssertionError, match="bytes spilled"):
        assert_efficient(with_config(monkeypatch, rows=256, d=64, padded_d=64), 90)
