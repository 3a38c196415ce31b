"""The whole layer's cases for `python -m bayes_kernels check`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bayes_kernels._tools.parity.case import FP32, Case, Comparison, Shape, case, exact_noise, seed
from bayes_kernels._tools.parity.shapes import MOST_WEIGHTS
from bayes_kernels._tools.plugins import using
from bayesian_transformer._layers.encoder_layer import BayesianEncoderLayer, record_uncertainty
from bayesian_transformer._layers.layer import BayesianExpectationTransformerLayer

_SLACK = 4.0  # a layer rounds many times over


def _compared(
    layer: nn.Module, x: Tensor, results: Callable[[nn.Module, Tensor], list[Tensor]], backend: str
) -> Comparison:
    """Against the reference in float64, from the same rounded weights."""

    def run(chosen: str, dtype: torch.dtype) -> list[Tensor]:
        twin = copy.deepcopy(layer).to(dtype)
        with using(chosen):
            return results(twin, x.detach().to(dtype).requires_grad_())

    seed()
    return Comparison(lambda: run(backend, x.dtype), run("reference", torch.float64))


def _gradients(layer: nn.Module, x: Tensor, hidden: Tensor, more: Tensor | int = 0) -> list[Tensor]:
    loss = (hidden * exact_noise(x.shape).to(hidden)).sum() + more
    return list(torch.autograd.grad(loss, [x, *layer.parameters()], materialize_grads=True))


def _small(
    training: bool, learned: bool, backend: str, device: str, dtype: torch.dtype
) -> Comparison:
    sizes = {"d_model": 32, "n_heads": 2, "d_ff": 24, "k_permutations": 3, "n_positions": 16}
    layer = BayesianExpectationTransformerLayer(sizes | {"use_learned_permutations": learned})
    layer.dropout.p = 0.0  # attention keeps its own; PyTorch's masks are not the reference's
    nn.init.normal_(layer.statistics.head.weight)
    _fill_moments(layer, 32)
    real = (torch.arange(40) < torch.tensor([[40], [17], [0]])).to(device)

    def results(twin: nn.Module, x: Tensor) -> list[Tensor]:
        out = twin(x, real, return_uncertainty=True)
        hidden, scores = out["hidden_states"], out["uncertainty"]
        return [hidden, scores["total"], *_gradients(twin, x, hidden, scores["aleatoric"].sum())]

    x = torch.randn(3, 40, 32).to(device, dtype)
    return _compared(layer.train(training).to(device, dtype), x, results, backend)


@torch.no_grad()
def _fill_moments(layer: nn.Module, width: int) -> None:
    with using("reference"):
        for _ in range(3):
            layer(torch.randn(64, 4, width))


def _at_shape(
    shape: Shape, training: bool, passes: int, radius: int,
    backend: str, device: str, dtype: torch.dtype,
) -> Comparison:  # fmt: skip
    """With GELU: among so many activations, rounding would take some across a ReLU's kink."""
    batch, heads, n, d = shape
    width = heads * d
    own: Any = {"k_permutations": passes, "radius": radius}
    layer = BayesianEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, **own)
    _fill_moments(layer, width)

    def results(twin: nn.Module, x: Tensor) -> list[Tensor]:
        if training:
            hidden = twin(x)
            return [hidden, *_gradients(twin, x, hidden)]
        with torch.no_grad(), record_uncertainty(twin) as records:
            return [twin(x), records[0]["uncertainty"]["total"], records[0]["token_spread"]]

    x = torch.randn(batch, n, width).to(device, dtype)
    return _compared(layer.train(training).to(device, dtype), x, results, backend)


def cases(shape: Shape, dtype: torch.dtype, passes: int, radius: int) -> list[Case]:
    """At a shape of the user's. Training takes as many samples as the reference has room for."""
    batch, heads, n, d = shape
    batches = {False: batch, True: min(batch, MOST_WEIGHTS // (passes * heads * n * n))}
    return [
        case(
            f"B={size} H={heads} n={n} d={d}, {'training' if training else 'eval'}", (dtype,),
            _at_shape, (size, heads, n, d), training, passes, radius,
        )._replace(slack=_SLACK)
        for training, size in batches.items()
        if size
    ]  # fmt: skip


CASES = [
    case(
        f"{'training' if training else 'eval'}, {'learned' if learned else 'sampled'}, padding",
        (FP32,), _small, training, learned,
    )
    for training in (True, False)
    for learned in (True, False)
]  # fmt: skip
