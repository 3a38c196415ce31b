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
from bayes_kernels._runtime import tuning
from benchmarks._counts.driver import SHARED_MEMORY, stand_in

FORWARD = ["prepare_tables", "attention_forward"]
BACKWARD = ["query_gradients", "key_gradients", "bias_parts", "summed_parts"]
TENSOR_CORES = {80: "HMMA", 90: "HGMMA"}
SHORT, LONG = (32, 12, 512, 64), (4, 16, 4096, 64)


def problem(shape, dtype=torch.bfloat16, k=5, training=False, reduce="mean"):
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
        reduce=reduce,
        query_mask=empty(batch, n, dtype=torch.bool) if training else None,
    )


def launched(p, arch=90, backward=True):
    results = [layout.empty(p.query) for layout in ATTENTION.results(p)]
    grads = [layout.empty(p.query) for layout in ATTENTION.gradients(p, [True] * 5)]
    saved = backend.saved_layout(p, backward).empty(p.query)
    with stand_in(arch) as launches:
        ATTENTION.forward(backend, p, results, saved)
        if backward:
            ATTENTION.backward(backend, p, saved, results, grads)
    return launches


def assert_efficient(launches, arch):
    for launch in launches:
        if launch.name in ("attention_forward", "query_gradients", "key_gradients"):
            assert TENSOR_CORES[arch] in launch.tensor_cores, f"no tensor cores in {launch}"
            assert not launch.is_serialised, f"serialised products in {launch}"
            assert "LDG.E.U16" not in launch.sass, f"rows are read element by element in {launch}"
        assert not launch.spills_in_inner_loops, f"spills in a loop of {launch}"
        assert launch.shared <= min(SHARED_MEMORY.values()), launch


def names(launches):
    return [launch.name for launch in launches]


OLDEST = triton.__version__.startswith("3.6")  # each kernel takes seconds, so it gets fewer
SHAPES = [(90, SHORT)] if OLDEST else [(90, SHORT), (90, LONG), (80, SHORT)]


@pytest.mark.parametrize(("arch", "shape"), SHAPES, ids=str)
def test_benchmark_shapes(arch, shape):
    launches = launched(problem(shape), arch)
    assert names(launches) == FORWARD + BACKWARD
    assert_efficient(launches + launched(problem(shape, reduce="pooled"), arch, False), arch)


@pytest.mark.skipif(OLDEST, reason="compiled_layer.py has the like")
def test_a_training_step():
    launches = launched(problem(SHORT, training=True))
    assert names(launches) == [*FORWARD, *BACKWARD[:3], "relaxed_parts", BACKWARD[3]]
    assert_efficient(launches, 90)


def test_a_causal_mask_of_pairs_and_one_unreduced_pass():
    """Triton makes k = 1 a constant, which the interpreter does not."""
    mask = torch.empty(2, 1, 1100, 1100, dtype=torch.bool, device="meta")
    p = problem((2, 2, 1100, 32), k=1, reduce="none")._replace(is_causal=True, mask=mask)
    assert names(launched(p, 86)) == FORWARD + BACKWARD


@pytest.mark.skipif(OLDEST, reason="one release is enough")
def test_the_largest_heads_fit_a_consumer_card():
    assert launched(problem((2, 2, 100, 256), torch.float32, training=True, reduce="mean_var"), 86)


@pytest.mark.skipif(OLDEST, reason="one release is enough")
def test_a_b200_compiles_it():
    assert names(launched(problem((2, 2, 300, 64)), 100)) == FORWARD + BACKWARD


@pytest.mark.parametrize("lookup", ["gather", "load"])
def test_the_other_lookups_compile(lookup):
    key = tuning.Key("attention_forward", 16)
    with tuning.trial({key: key.default()._replace(lookup=lookup)}):
        assert "SHFL.IDX" not in launched(problem((2, 2, 100, 16)), backward=False)[1].sass


def variants(monkeypatch, lengths, training):
    """How many times each kernel would be compiled. Nothing is."""
    keys = collections.defaultdict(set)

    def skip(*, key, fn, **_):
        keys[fn.name].add(key)
        return True

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", skip)
    for n in lengths:
        for batch in (1, 13, 32):
            # No other test has these heads, so none of their kernels is cached.
            launched(problem((batch, 5, n, 32), training=training), arch=86)
    assert set(FORWARD + BACKWARD[:3]) <= keys.keys()
    return [len(found) for found in keys.values()]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "lengths",
    [[*range(2, 70), *range(70, 1024, 37), 1008], [*range(1024, 5000, 101), 1040, 2000, 4096]],
    ids=["short", "long"],
)
def test_varying_lengths_and_batches_compile_few_kernels(monkeypatch, lengths, training):
    assert max(variants(monkeypatch, lengths, training)) <= 3


def test_planted_bug_rows_as_long_as_the_sequence(monkeypatch):
    monkeypatch.setattr(layout, "aligned", lambda length: length)
    assert max(variants(monkeypatch, range(2, 20), training=True)) > 3


def test_launches_depend_on_neither_k_nor_the_batch():
    assert names(launched(problem((70_000, *SHORT[1:]), k=63))) == FORWARD + BACKWARD


def test_fp32_takes_three_products_unless_pytorch_allows_tf32():
    counts = []
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        _, forward = launched(problem((2, 2, 100, 32), torch.float32), 80, backward=False)
        counts.append(forward.sass.count("HMMA"))
    assert counts[1] == 3 * counts[0] > 0


def test_importing_the_package_does_not_import_triton():
    script = "import sys, bayes_kernels._ops.attention.triton; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def with_config(monkeypatch, **changes):
    configure = layout.configure
    monkeypatch.setattr(layout, "configure", lambda *args: configure(*args)._replace(**changes))
    return launched(problem(SHORT), backward=False)


def test_planted_bug_tiles_too_small_for_hopper(monkeypatch):
    with pytest.raises(AssertionError, match="no tensor cores"):
        assert_efficient(with_config(monkeypatch, rows=32), 90)


def test_planted_bug_tiles_too_large_for_the_registers(monkeypatch):
    with pytest.raises(AssertionError, match="spills in a loop"):
        assert_efficient(with_config(monkeypatch, cols=256, held=256), 90)
