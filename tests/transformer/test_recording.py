"""`record_uncertainty` beside threads and checkpoints, and the drop-in's masks."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from bayesian_transformer import BayesianEncoderLayer, record_uncertainty, uncertainty_loss


def make_layer():
    return BayesianEncoderLayer(16, 2, 32, batch_first=True)


def test_each_thread_records_its_own_calls():
    layer, together, sizes = make_layer().eval(), threading.Barrier(3), {}

    def work(batch):
        with record_uncertainty(layer) as records:
            together.wait()
            layer(torch.randn(batch, 5, 16))
            together.wait()
        sizes[batch] = [len(x["spread"]) for x in records]

    threads = [threading.Thread(target=work, args=(batch,)) for batch in (1, 2)]
    for thread in threads:
        thread.start()
    together.wait()
    layer(torch.randn(3, 5, 16))
    together.wait()
    for thread in threads:
        thread.join()
    assert sizes == {1: [1], 2: [2]}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_records_once_and_loses_no_gradient_in_silence(reentrant):
    layer, x = make_layer(), torch.randn(2, 5, 16, requires_grad=True)
    with record_uncertainty(layer) as records:
        hidden = checkpoint(layer, x, use_reentrant=reentrant)
    loss = hidden.sin().sum() + uncertainty_loss(records[0], losses=torch.ones(2))
    if reentrant:
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            loss.backward()
    else:
        loss.backward()
        assert layer.statistics.head.bias.grad.any()
    assert len(records) == 1


def test_attention_weights_take_quadratic_work():
    def flops(n):
        layer = make_layer().eval()
        with (
            FlopCounterMode(display=False) as counter,
            record_uncertainty(layer, attention_weights=True) as records,
        ):
            layer(torch.randn(1, n, 16))
        torch.testing.assert_close(records[0]["attention_weights"].sum(3), torch.ones(1, 2, n))
        return counter.get_total_flops()

    assert 2 < flops(400) / flops(200) <= 4


@pytest.mark.parametrize("name", ["src_mask", "src_key_padding_mask"])
def test_ones_and_zeros_as_floats_are_refused_and_other_floats_are_added(name):
    layer, x, mask = make_layer(), torch.randn(5, 5, 16), torch.ones(5, 5).tril()
    with pytest.raises(ValueError, match=f"{name} holds ones and zeros as floats"):
        layer(x, **{name: mask})
    assert layer(x, **{name: 1.5 * mask - 0.5}).isfinite().all()
