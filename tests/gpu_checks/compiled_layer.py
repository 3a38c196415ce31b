"""Whole layers and the small ops under the stand-in driver, on meta tensors.

Those have no values, so this also shows that nothing waits for the GPU.
"""

import pytest
import torch
import triton

from bayes_kernels import fused_linear, linear_assignment
from bayes_kernels._private import jittered_orders, pooled_linear, repeated_orders
from bayesian_transformer import BayesianEncoderLayer, record_uncertainty
from benchmarks._counts import calls, works
from benchmarks._counts.driver import SHARED_MEMORY

SHAPE = (32, 12, 512, 64)


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setenv("BAYES_KERNELS_BACKEND", "triton")


def launched(work, arch=90):
    found = calls.launches(work, arch)
    assert all(getattr(x, "shared", 0) <= min(SHARED_MEMORY.values()) for x in found)
    return found


def kernels(launches):
    return sum(getattr(x, "kernels", 1) for x in launches)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def test_a_training_step_launches_and_moves_no_more_than_pytorchs():
    ours, theirs = (launched(x(SHAPE, "meta", True)) for x in (works.layer, works.standard_layer))
    assert kernels(ours) <= kernels(theirs)
    assert sum(x.moved for x in ours) <= sum(x.moved for x in theirs)


def test_inference_draws_its_orders_in_one_launch_and_never_writes_the_variance():
    found = launched(works.layer(SHAPE, "meta", False))
    assert [x.name for x in found[:5]] == [
        "addmm",
        "draw_orders",
        "mul",
        "prepare_tables",
        "attention_forward",
    ]
    assert found[4].moved < 4.5 * 2 * torch.Size(SHAPE).numel()


def test_hard_samples_take_three_launches():
    assert kernels(launched(works.hard_samples((40, 64, 64), "meta"))) == 3


@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="one release is enough")
def test_a_padded_pre_norm_layer_that_trains_its_heads():
    layer = BayesianEncoderLayer(32, 2, 48, activation="gelu", batch_first=True, norm_first=True)
    layer.to("meta", torch.float16)
    x, padding = meta(3, 20, 32, dtype=torch.float16), meta(3, 20, dtype=torch.bool)

    def step():
        with record_uncertainty(layer) as records:
            out = layer(x, None, padding)
        (out.sum() + records[0]["aleatoric_uncertainty"].sum()).backward()

    assert {"summary_backward", "batch_statistics"} <= {x.name for x in launched(step, 86)}


@pytest.mark.parametrize("size", [1, 20_000])
def test_the_other_paths_compile(size):
    """Triton makes a size of 1 a constant, which the interpreter does not."""
    mask, side = meta(1, size, dtype=torch.bool), min(size, 5008)

    def work():
        x, weight, scale = meta(1, size, size), meta(size, size), meta(size)
        steps = {"input_norm_weight": scale, "norm_weight": scale, "dropout_p": 0.1}
        fused_linear(fused_linear(x, weight, mask=mask), weight, **steps).sum().backward()
        pooled_linear(x, weight, scale, mask).sum().backward()
        linear_assignment(meta(1, side, side, dtype=torch.float64), check=False)
        for key in (meta(2, dtype=torch.int64), meta(4).detach()):
            jittered_orders(key, 1, 0.5, size, mask)
        repeated_orders(meta(1, side, dtype=torch.int64), size, None)

    names = {x.name for x in launched(work, 86)}
    assert {"zero_rows", "pooled_gradients", "assignment", "draw_orders"} <= names
