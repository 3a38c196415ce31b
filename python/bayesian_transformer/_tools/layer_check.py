"""The whole layer's cases for `python -m bayes_kernels check`."""

import functools

import torch
from torch import Tensor

from bayes_kernels._tools.check_cases import Case, Results
from bayes_kernels._tools.plugins import using
from bayesian_transformer._layers.layer import BayesianExpectationTransformerLayer


def _layer(training: bool, learned: bool, backend: str, device: str, dtype: torch.dtype) -> Results:
    """Values, then gradients, against the reference in float64."""

    def run(chosen: str, precision: torch.dtype) -> list[Tensor]:
        torch.manual_seed(0)
        sizes = {"d_model": 32, "n_heads": 2, "d_ff": 24, "k_permutations": 3, "n_positions": 16}
        layer = BayesianExpectationTransformerLayer(sizes | {"use_learned_permutations": learned})
        layer.dropout.p = 0.0  # attention keeps its own; PyTorch's masks are not the reference's
        layer.train(training).to(device, precision)
        x, upstream = torch.randn(2, 3, 40, 32).to(device, precision)
        real = (torch.arange(40) < torch.tensor([[40], [17], [0]])).to(device)
        leaves = [x.requires_grad_(), *layer.parameters()]
        with using(chosen):
            out = layer(x, real, return_uncertainty=True)
            values = [out["hidden_states"], out["uncertainty"]["total"]]
            loss = (values[0] * upstream).sum() + values[1].sum()
            return [*values, *torch.autograd.grad(loss, leaves, materialize_grads=True)]

    return run(backend, dtype), run("reference", torch.float64)


CASES = [
    Case(
        f"{'training' if training else 'eval'}, {'learned' if learned else 'sampled'}, padding",
        (torch.float32,),
        functools.partial(_layer, training, learned),
    )
    for training in (True, False)
    for learned in (True, False)
]
