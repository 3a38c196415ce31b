"""The full layer against `nn.TransformerEncoderLayer` of the same size."""

import functools
import os
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor, nn

from bayes_kernels import _backends
from bayes_kernels._bench.case import Case, Settings, Workload, parity_error
from bayesian_transformer import BayesianExpectationTransformerLayer


def cases(settings: Settings) -> Iterator[Case]:
    for batch, n in settings.shapes((32, 128), (8, 512)):
        prepare = functools.partial(_inference, settings, batch, n)
        yield Case(f"layer inference with uncertainty, B={batch} n={n}", prepare)
    for batch, n in settings.shapes((32, 128)):
        for dropout in (0.2, 0.0):  # with dropout, PyTorch's CPU attention leaves its fast kernel
            prepare = functools.partial(_training, settings, batch, n, dropout)
            yield Case(f"layer training step, dropout {dropout}, B={batch} n={n}", prepare)


def _bayesian(s: Settings, dropout: float, learned: bool = True) -> nn.Module:
    config = {
        "d_model": s.heads * s.head_size,
        "n_heads": s.heads,
        "k_permutations": s.passes,
        "radius": s.radius,
        "dropout": dropout,
        "use_learned_permutations": learned,
    }
    layer = BayesianExpectationTransformerLayer(config)
    nn.init.normal_(layer.self_attn.averaging.position_bias, std=2)
    return layer.to(s.device, s.dtype)


def _standard(s: Settings, dropout: float) -> nn.Module:
    width = s.heads * s.head_size
    layer = nn.TransformerEncoderLayer(width, s.heads, 4 * width, dropout, batch_first=True)
    return layer.to(s.device, s.dtype)


def _tokens(s: Settings, batch: int, n: int) -> Tensor:
    return torch.randn(batch, n, s.heads * s.head_size, device=s.device, dtype=s.dtype)


def _workload(
    run: Callable[[Tensor], list[Tensor]], x: Tensor, baselines: dict[str, Callable[[], object]]
) -> Workload:
    def check() -> float:
        sample = x[:2, :1024]  # the reference's memory is quadratic
        torch.manual_seed(0)
        actual = run(sample)
        torch.manual_seed(0)
        with mock.patch.dict(os.environ, BAYES_KERNELS_BACKEND="reference"):
            return parity_error(actual, run(sample), x.dtype)

    backend = _backends.choose("permuted_attention", None, x)
    return Workload(backend, lambda: run(x), baselines, check)


def _inference(s: Settings, batch: int, n: int) -> Workload:
    layer, standard, x = _bayesian(s, 0.1).eval(), _standard(s, 0.1).eval(), _tokens(s, batch, n)

    @torch.inference_mode()
    def run(tokens: Tensor) -> list[Tensor]:
        out = layer(tokens, return_uncertainty=True)
        return [out["hidden_states"], out["uncertainty"]["total"]]

    return _workload(run, x, {"standard layer": torch.inference_mode()(lambda: standard(x))})


def _training(s: Settings, batch: int, n: int, dropout: float) -> Workload:
    x, upstream = _tokens(s, batch, n).requires_grad_(), _tokens(s, batch, n)

    def stepper(layer: nn.Module) -> Callable[[Tensor], list[Tensor]]:
        # A rate of zero does an update's work, and leaves the weights alone for the parity check.
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.0, eps=1e-4, fused=True)

        def step(tokens: Tensor) -> list[Tensor]:
            optimizer.zero_grad()
            x.grad = None
            out = layer(tokens)
            hidden = out if isinstance(out, Tensor) else out["hidden_states"]
            hidden.backward(upstream[: len(tokens), : tokens.shape[1]])
            optimizer.step()
            return [hidden]

        return step

    others = {"standard layer": _standard(s, dropout)}
    if dropout:
        others["sampled permutations"] = _bayesian(s, dropout, learned=False)
    steps: dict[str, Callable[[], object]] = {
        name: functools.partial(stepper(layer), x) for name, layer in others.items()
    }
    return _workload(stepper(_bayesian(s, dropout)), x, steps)
