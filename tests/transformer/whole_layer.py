"""The whole layer on one backend, against the reference in float64 on the same device."""

import copy
import math

import pytest
import torch

from bayesian_transformer import (
    BayesianEncoderLayer,
    BayesianExpectationTransformerLayer,
    record_uncertainty,
)
from tests.backends import assert_close_to_oracle
from tests.transformer.test_layer import set_random_bias, used

SMALL = {"k_permutations": 2, "radius": 2, "n_positions": 8, "permutation_spread": 2.0}
# Whether it trains, whether its orders are learned, and what else is asked for or set.
CASES = {
    "learned-training": (True, True, {}),
    "learned-eval-passes": (False, True, {"return_passes": True, "return_features": True}),
    "sampled-training-pre-norm-causal": (True, False, {"norm_first": True, "activation": "gelu"}),
    "sampled-eval": (False, False, {}),
}


def results(layer, x, real, options):
    """Every output, and every gradient of a seeded loss on them all."""
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    if isinstance(layer, BayesianEncoderLayer):
        with record_uncertainty(layer) as records:
            out = {"hidden_states": layer(x, None, ~real, is_causal=True)} | records[0]
    else:
        out = layer(x, real, return_uncertainty=True, **options)
    out["total"] = out.pop("uncertainty")["total"]  # the other two are there under other names
    weights = torch.Generator().manual_seed(2)
    loss = sum(
        (y * torch.randn(y.shape, generator=weights).bfloat16().to(y)).sum() for y in out.values()
    )
    leaves = {"x": x, **dict(layer.named_parameters())}
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return {name: y.detach().cpu() for name, y in (*out.items(), *zip(leaves, grads, strict=True))}


def check_layer(target, case, n, dtype=torch.float32):
    training, learned, options = CASES[case]
    settings = SMALL | {"use_learned_permutations": learned, "dropout": 0.2}
    if "norm_first" in options:
        layer = BayesianEncoderLayer(16, 2, 24, batch_first=True, **settings, **options)
    else:
        layer = BayesianExpectationTransformerLayer({"d_model": 16, "n_heads": 2} | settings)
    if target.backend == "cpu" and dtype != torch.float32:
        layer.dropout.p = 0.0  # PyTorch draws it there, with other masks than the reference's
    set_random_bias(layer.self_attn.averaging)
    used(layer).train(training).to(target.device, dtype)
    real = torch.rand(3, n) < torch.tensor([[2], [0.6], [0]])
    x = torch.randn(3, n, 16).masked_fill(~real[..., None], math.nan).to(target.device, dtype)
    real = real.to(target.device)

    def run(backend, dtype):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BAYES_KERNELS_BACKEND", backend)
            return results(copy.deepcopy(layer).to(dtype), x.to(dtype), real, options)

    actual, plain = run(target.backend, dtype), run("reference", dtype)
    exact = run("reference", torch.float64)
    for name in exact:
        floor = (
            64
            if dtype == torch.float32
            else 8 * torch.finfo(dtype).eps / torch.finfo(actual[name].dtype).eps
        )
        assert_close_to_oracle(actual[name], exact[name], plain[name], name, floor)
    for name in ("hidden_states", "token_uncertainty", "x"):
        assert not actual[name][~real.cpu()].any(), name
    logits = actual.get("self_attn.averaging.generator.logits", torch.zeros(1))
    assert logits.any() == (learned and training)
