"""The full layer against `nn.TransformerEncoderLayer` of the same size."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayes_kernels._tools.bench import gpu, graphs, measure
from bayes_kernels._tools.bench.case import (
    Case,
    Settings,
    Workload,
    backend_of,
    parity_error,
    shares_dropout,
)
from bayes_kernels._tools.plugins import using
from bayesian_transformer._layers.averaging import BIAS_UNIT
from bayesian_transformer._layers.layer import BayesianExpectationTransformerLayer
from bayesian_transformer._tools import mc_dropout

Baselines = dict[str, Callable[[], object]]
_SORTED, _COMPILED = "standard, length-sorted", "standard, compiled"


class Batch(NamedTuple):
    x: Tensor
    upstream: Tensor  # the gradient of the layer's output
    real: Tensor | None  # padding is on the right

    def lengths(self) -> Tensor:
        size, n, _ = self.x.shape
        return torch.full((size,), n) if self.real is None else self.real.sum(1).cpu()

    def part(self, rows: Tensor, n: int) -> "Batch":
        x = self.x.detach()[rows, :n].requires_grad_(self.x.requires_grad)
        return Batch(x, self.upstream[rows, :n], None if self.real is None else self.real[rows, :n])

    def by_length(self) -> list["Batch"]:
        """The same samples in eight batches of like lengths, which leaves little padding."""
        lengths = self.lengths()
        return [self.part(rows, int(lengths[rows].max())) for rows in lengths.argsort().chunk(8)]


def cases(settings: Settings) -> Iterator[Case]:
    if gpu.has_cases(settings):
        yield from gpu_cases(settings.device)
    for batch, n in settings.token_shapes((32, 128), (8, 512), (1, 32)):
        yield inference_case(settings, batch, n)
    for batch, n in settings.token_shapes((32, 128)):
        for dropout in (0.2, 0.0):  # with dropout, PyTorch's CPU attention leaves its fast kernel
            yield training_case(settings, batch, n, dropout)


def inference_case(s: Settings, batch: int, n: int, variant: str = "") -> Case:
    """`variant` names what the suite has changed in the settings."""
    prepare = functools.partial(inference, s, batch, n)
    return _case("inference with uncertainty", variant, prepare, sizes_of(s, batch, n))


def training_case(s: Settings, batch: int, n: int, dropout: float, variant: str = "") -> Case:
    prepare = functools.partial(training, s, batch, n, dropout)
    return _case(f"training step, dropout {dropout}", variant, prepare, sizes_of(s, batch, n))


def _case(work: str, variant: str, prepare: Callable[[], Workload], sizes: dict[str, int]) -> Case:
    title = f"layer {work}" + (f", {variant}" if variant else "")
    return Case(f"{title}, B={sizes['batch']} n={sizes['n']}", prepare, title=title, sizes=sizes)


def sizes_of(s: Settings, batch: int, n: int) -> dict[str, int]:
    return s.attention_sizes(batch, n) | ({"d_ff": s.d_ff} if s.d_ff else {})


def gpu_cases(device: str) -> Iterator[Case]:
    """At the width of BERT, in bf16."""
    batch, heads, n, d = gpu.SHORT
    s, sizes = (
        Settings(device, torch.bfloat16, heads=heads, head_size=d),
        f"bfloat16, B={batch} n={n} d_model={heads * d}",
    )
    for name, prepare in (
        ("inference with uncertainty", functools.partial(inference, s, batch, n, compiles=True)),
        (
            "training step, dropout 0.1",
            functools.partial(training, s, batch, n, 0.1, compiles=True),
        ),
    ):
        yield (case := Case(f"layer {name}, {sizes}", prepare))
        yield graphs.in_graphs(case, device)


def _d_ff(s: Settings) -> int:
    return s.d_ff or 4 * s.heads * s.head_size


def _bayesian(s: Settings, dropout: float, learned: bool = True) -> nn.Module:
    config = {
        "d_model": s.heads * s.head_size,
        "n_heads": s.heads,
        "d_ff": _d_ff(s),
        "k_permutations": s.passes,
        "radius": s.radius,
        "dropout": dropout,
        "use_learned_permutations": learned,
    }
    layer = BayesianExpectationTransformerLayer(config)
    nn.init.normal_(layer.self_attn.averaging.position_bias, std=2 / BIAS_UNIT)
    return layer.to(s.device, s.dtype)


def _standard(s: Settings, dropout: float) -> nn.TransformerEncoderLayer:
    width = s.heads * s.head_size
    layer = nn.TransformerEncoderLayer(width, s.heads, _d_ff(s), dropout, batch_first=True)
    return layer.to(s.device, s.dtype)


def _tokens(s: Settings, batch: int, n: int) -> Tensor:
    return torch.randn(batch, n, s.heads * s.head_size, device=s.device, dtype=s.dtype)


def _workload(
    layer: Any,
    run: Callable[[Batch], list[Tensor]],
    batch: Batch,
    baselines: Baselines,
    products: int,
) -> Workload:
    """`products` is how often each of the forward pass's matrix products is paid for."""
    x, real = batch.x, batch.real

    def check() -> float:
        # The reference's memory is quadratic.
        sample = batch.part(torch.arange(min(2, len(x))), 1024)
        rate = layer.dropout.p
        stages = layer.self_attn.out_proj, layer.linear1, layer.linear2
        if not all(shares_dropout(linear.weight) for linear in stages):
            layer.dropout.p = 0.0
        torch.manual_seed(0)
        actual = run(sample)
        torch.manual_seed(0)
        with using("reference"):
            expected = run(sample)
        layer.dropout.p = rate
        return parity_error(actual, expected, x.dtype)

    lengths, width = batch.lengths().double(), x.shape[2]
    weights = 4 * width**2 + 2 * layer.linear1.weight.numel()
    flops = products * float((2 * lengths * weights + 4 * lengths**2 * width).sum())
    notes: dict[str, object] = {} if real is None else {"padding": f"{1 - real.float().mean():.0%}"}
    backend = backend_of("permuted_attention", x)
    return Workload(backend, lambda: run(batch), baselines, check, notes, flops, 2 * x.nbytes)


def inference(
    s: Settings, size: int, n: int, real: Tensor | None = None, compiles: bool = False
) -> Workload:
    layer, standard = _bayesian(s, 0.1), _standard(s, 0.1).eval()
    layer(_tokens(s, 256, 4))  # so that it has moments to score by
    layer.eval()
    batch = Batch(_tokens(s, size, n), _tokens(s, size, n), real)

    @torch.inference_mode()
    def run(one: Batch) -> list[Tensor]:
        out = layer(one.x, one.real, return_uncertainty=True)
        return [out["hidden_states"], out["uncertainty"]["total"]]

    @torch.inference_mode()
    def run_standard(module: nn.Module, *batches: Batch) -> list[Tensor]:
        return [_hidden(module, one) for one in batches]

    baselines: Baselines = {"standard layer": functools.partial(run_standard, standard, batch)}
    if real is not None:
        encoder = nn.TransformerEncoder(standard, 1).eval()  # which drops the padding by itself
        baselines["standard, nested tensors"] = functools.partial(run_standard, encoder, batch)
        baselines[_SORTED] = functools.partial(run_standard, standard, *batch.by_length())
    work = _workload(layer, run, batch, baselines, products=1)
    ways = mc_dropout.ways(standard, s.passes, [(batch.x, real)])
    if real is not None:
        pieces = [(one.x, one.real) for one in batch.by_length()]
        for name, way in mc_dropout.ways(standard, s.passes, pieces).items():
            ways[f"{name}, length-sorted"] = way
    work.notes["fastest MC dropout"] = best = measure.fastest(ways, s.device)
    work.baselines[f"{s.passes} MC dropout passes"] = ways[best]
    if compiles:
        graphs.offer(
            work,
            _COMPILED,
            lambda: functools.partial(run_standard, graphs.compiled(standard), batch),
        )
    return work


def training(
    s: Settings,
    size: int,
    n: int,
    dropout: float,
    real: Tensor | None = None,
    compiles: bool = False,
) -> Workload:
    upstream = _tokens(s, size, n) * (1 if real is None else real.unsqueeze(2))
    batch = Batch(_tokens(s, size, n).requires_grad_(), upstream, real)

    def stepper(layer: nn.Module) -> Callable[..., list[Tensor]]:
        # A rate of zero does an update's work, and leaves the weights alone for the parity check.
        optimizer = torch.optim.Adam(
            layer.parameters(), lr=0.0, eps=1e-4, fused=True, capturable=s.device != "cpu"
        )

        def step(*batches: Batch) -> list[Tensor]:
            optimizer.zero_grad()
            for one in batches:
                one.x.grad = None
                hidden = _hidden(layer, one)
                hidden.backward(one.upstream)
            optimizer.step()
            return [hidden]

        return step

    standard = stepper(_standard(s, dropout))
    baselines: Baselines = {"standard layer": functools.partial(standard, batch)}
    if real is not None:
        baselines[_SORTED] = functools.partial(standard, *batch.by_length())
    elif dropout:
        sampled = stepper(_bayesian(s, dropout, learned=False))
        baselines["sampled permutations"] = functools.partial(sampled, batch)
    layer = _bayesian(s, dropout)
    work = _workload(layer, stepper(layer), batch, baselines, products=3)
    if compiles:
        graphs.offer(
            work,
            _COMPILED,
            lambda: functools.partial(stepper(graphs.compiled(_standard(s, dropout))), batch),
        )
    return work


def _hidden(layer: nn.Module, batch: Batch) -> Tensor:
    if isinstance(layer, BayesianExpectationTransformerLayer):
        return layer(batch.x, batch.real)["hidden_states"]
    return layer(batch.x, src_key_padding_mask=None if batch.real is None else ~batch.real)
