"""Runs under torchrun, for test_distributed.py."""

import copy
import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from bayesian_transformer import BayesianEncoderLayer, parameter_groups


def same_on_both_ranks(x):
    both = [torch.empty_like(x) for _ in range(2)]
    dist.all_gather(both, x.contiguous())
    return torch.equal(*both)


def wrap(model, layers, engine):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, loss_of_batch):
    optimizer = torch.optim.Adam(parameter_groups(model, lr=0.01))
    data, losses = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(25):
        optimizer.zero_grad()
        loss = loss_of_batch(data)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5]), losses
    for name, weight in model.state_dict().items():
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        assert same_on_both_ranks(whole), name


def check_encoder(engine, learned):
    torch.manual_seed(0)  # on every rank, as most scripts do
    options = {"use_learned_permutations": learned, "n_positions": 16, "permutation_spread": 1.0}
    layer = BayesianEncoderLayer(16, 2, 32, 0.0, batch_first=True, **options)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model, probe = wrap(encoder, encoder.layers, engine), torch.randn(2, 32, 16)

    def loss_of_batch(data):
        x = torch.randn(8, 32, 16, generator=data)
        auxiliary = sum(
            layer.get_auxiliary_losses()["permutation_collapse"] for layer in encoder.layers
        )
        hidden = torch.cat([model(x[:3]), model(x[3:])])  # two forward passes, one backward
        return (hidden - x.roll(1, 1)).square().mean() + 0.05 * auxiliary

    train(model, loss_of_batch)
    with torch.no_grad():
        assert not same_on_both_ranks(model.train()(probe))
        assert same_on_both_ranks(model.eval()(probe))


def check_classifier(engine):
    from bayesian_transformer import hf

    torch.manual_seed(0)
    config = hf.BayesianTransformerConfig(vocab_size=20, d_model=16, n_heads=2, n_layers=2)
    config.adversarial_norm = 0.2
    classifier = hf.BayesianTransformerForSequenceClassification(config)
    classifier.fit_pairs(torch.randint(20, (30, 12)))
    model = wrap(classifier, classifier.layers, engine)

    def loss_of_batch(data):
        labels = torch.randint(2, (8,), generator=data)
        ids = torch.randint(10, (8, 12), generator=data) + 10 * labels[:, None]
        return model(ids, labels=labels).loss

    if engine == "fsdp":
        classifier.config.adversarial_norm = 0.0
    train(model, loss_of_batch)
    if engine == "fsdp":
        classifier.config.adversarial_norm = 0.2
        with pytest.raises(ValueError, match="FSDP cannot run"):
            loss_of_batch(None)


def check_moments():
    """DDP counts both ranks' rows as one batch. A model of one rank's own waits for no other."""
    torch.manual_seed(0)
    still = {"use_learned_permutations": False, "permutation_spread": 0.0}
    alone = BayesianEncoderLayer(16, 2, 32, 0.0, batch_first=True, **still)
    shared, rank = nn.parallel.DistributedDataParallel(copy.deepcopy(alone)), dist.get_rank()
    for rows in torch.randn(3, 25, 4, 16):
        shared(rows[:5] if rank else rows[5:]).sum().backward()
        if rank:
            alone(rows)
    if rank:
        torch.testing.assert_close(
            shared.module.moments.state, alone.moments.state, atol=0.01, rtol=0.01
        )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    check_moments()
    for engine in ("ddp", "fsdp"):
        for learned in (True, False):
            check_encoder(engine, learned)
        if importlib.util.find_spec("transformers"):
            check_classifier(engine)
        print(f"{engine} passed on rank {dist.get_rank()}", flush=True)
    dist.barrier()
    os._exit(0)  # A thread of gloo can abort an interpreter that is shutting down.
