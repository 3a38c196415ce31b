"""`permuted_attention` against one plain attention call, and against k passes in PyTorch."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from bayes_kernels import permuted_attention
from bayes_kernels._ops.attention import cpu
from bayes_kernels._ops.attention.problem import Problem
from bayes_kernels._tools.bench.case import Case, Settings, Workload, backend_of, parity_error
from bayes_kernels._tools.bench.measure import fastest

Attention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], list[Tensor]]

# Each kind of work: its reduction, and whether it runs the backward pass.
FORWARD, TRAIN, TRAIN_VARIANCE = ("mean_var", False), ("mean", True), ("mean_var", True)
_TITLES = {
    FORWARD: "forward with variance",
    TRAIN: "forward and backward",
    TRAIN_VARIANCE: "forward and backward with variance",
}
_LONGEST_QUADRATIC = 4096  # beyond this n, whatever stores n x n matrices is left out
LOCAL_SPREAD = 0.5  # a new layer's, with sampled orders; its learned ones move fewer tokens


def cases(settings: Settings) -> Iterator[Case]:
    for kind in _TITLES:
        for batch, n in settings.token_shapes((32, 128), (8, 512)):
            for local in (False, True):
                yield case(settings, kind, batch, n, local)


def case(
    s: Settings,
    kind: tuple[str, bool],
    batch: int,
    n: int,
    local: bool,
    variant: str = "",
    every_baseline: bool = True,
) -> Case:
    """`variant` names what the suite has changed in the settings."""
    work = f"attention {_TITLES[kind]}" + (f", {variant}" if variant else "")
    orders = f"{'local' if local else 'uniform'} orders"
    return Case(
        f"{work}, B={batch} n={n}, {orders}",
        functools.partial(_prepare, s, kind, batch, n, local, every_baseline),
        title=f"{work}, {orders}",
        sizes=s.attention_sizes(batch, n),
    )


def inputs(s: Settings, batch: int, n: int, local: bool) -> tuple[Tensor, ...]:
    """query, key, value, positions and bias."""
    shape = (batch, s.heads, n, s.head_size)
    qkv = (torch.randn(shape, device=s.device, dtype=s.dtype) for _ in range(3))
    noise = torch.randn(s.passes, n, device=s.device)
    keys = torch.arange(n, device=s.device) + LOCAL_SPREAD * noise if local else noise
    bias = 2 * torch.randn(s.heads, 2 * s.radius + 1, device=s.device)
    return *qkv, keys.argsort().argsort(), bias


def against_one_call(
    s: Settings, kind: tuple[str, bool], batch: int, n: int, local: bool = False
) -> Workload:
    """Without the slow baselines."""
    return _prepare(s, kind, batch, n, local, every_baseline=False)


def _prepare(
    s: Settings,
    kind: tuple[str, bool],
    batch: int,
    n: int,
    local: bool,
    every_baseline: bool = True,
) -> Workload:
    reduce, backward = kind
    tensors = inputs(s, batch, n, local)
    query, key, value, positions, bias = tensors
    upstream = torch.randn_like(query)
    for leaf in (query, key, value, bias):
        leaf.requires_grad_(backward)

    def ours(backend: str | None) -> Attention:
        def attend(q: Tensor, k: Tensor, v: Tensor, slots: Tensor, b: Tensor) -> list[Tensor]:
            if reduce == "mean":
                return [permuted_attention(q, k, v, slots, b, backend=backend)]
            return list(permuted_attention(q, k, v, slots, b, reduce="mean_var", backend=backend))

        return attend

    def run(attend: Attention, given: tuple[Tensor, ...] = tensors) -> list[Tensor]:
        outputs = attend(*given)
        if not backward:
            return outputs
        leaves = [x for x in given if x.requires_grad]
        grads = [upstream[: len(x), :, : x.shape[2]].to(x.dtype) for x in outputs]
        results = torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
        return [*outputs, *(x for x in results if x is not None)]

    def check() -> float:
        size = min(n, 1024)  # the reference's memory is quadratic
        q, k, v = (x[:2, :, :size] for x in (query, key, value))
        sample = (q, k, v, positions[:, :size].argsort().argsort(), bias)
        return parity_error(run(ours(None), sample), run(ours("reference"), sample), s.dtype)

    backend = backend_of("permuted_attention", query)
    work = Workload(
        backend, lambda: run(ours(None)), {"one plain call": lambda: run(_plain)}, check
    )
    # One pass's matrix products: two forward, and five backward.
    work.flops = 2 * query.numel() * n * (7 if backward else 2)
    every_baseline &= n <= _LONGEST_QUADRATIC
    if every_baseline:
        ways = {way.__name__: functools.partial(run, _reduced(way, reduce)) for way in K_PASSES}
        best = fastest(ways, s.device)
        work.baselines[f"{s.passes} PyTorch passes"] = ways[best]
        work.notes["fastest PyTorch passes"] = best
    if every_baseline and not backward and not local:
        work.baselines["reference op"] = lambda: run(ours("reference"))
    if backend == "cpu":
        work.notes["share of direct rows"] = round(_direct_share(*tensors), 4)
    return work


def _direct_share(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, bias: Tensor) -> float:
    scale, slots = q.shape[3] ** -0.5, positions.unsqueeze(1)
    problem = Problem(q, k, v, bias, None, slots, None, None, None, None, 0.0, False, scale, "mean")
    return cpu.forward(problem, torch.empty_like(q), None, q.new_empty(0))


def _plain(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, bias: Tensor) -> list[Tensor]:
    return [scaled_dot_product_attention(q, k, v)]


def _mean(passes: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, passes) / len(passes)


def mean_and_variance(passes: Sequence[Tensor]) -> list[Tensor]:
    mean = _mean(passes)
    squares = torch.zeros_like(mean)  # several times faster than torch.var over a stack
    for one in passes:
        deviation = one - mean
        squares.addcmul_(deviation, deviation, value=1 / len(passes))
    return [mean, squares]


def _reduced(way: Attention, reduce: str) -> Attention:
    def attend(*tensors: Tensor) -> list[Tensor]:
        passes = way(*tensors)
        return [_mean(passes)] if reduce == "mean" else mean_and_variance(passes)

    return attend


def _toeplitz(bias: Tensor, like: Tensor) -> Tensor:
    """(1, H, n, n), where [0, h, s, t] is the bias of offset t - s."""
    n, radius = like.shape[2], bias.shape[1] // 2
    line = pad(bias.to(like.dtype), (n - 1 - radius, n - 1 - radius))
    return line.unfold(1, n, 1).flip(1).contiguous().unsqueeze(0)


def _pass_biases(bias: Tensor, positions: Tensor, like: Tensor) -> Iterator[Tensor]:
    table = _toeplitz(bias, like)
    for slots in positions:
        yield table.index_select(2, slots).gather(3, slots.expand(table.shape))


def reordered_tokens(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, b: Tensor) -> list[Tensor]:
    table, passes = _toeplitz(b, q), []
    for slots, order in zip(positions, positions.argsort(), strict=True):
        query, key, value = (x.index_select(2, order) for x in (q, k, v))
        passes.append(scaled_dot_product_attention(query, key, value, table).index_select(2, slots))
    return passes


def reordered_bias(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, b: Tensor) -> list[Tensor]:
    return [scaled_dot_product_attention(q, k, v, one) for one in _pass_biases(b, positions, q)]


def shared_scores(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, b: Tensor) -> list[Tensor]:
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    return [(scores + one).softmax(-1) @ v for one in _pass_biases(b, positions, q)]


# Which is fastest depends on the shape and the machine, so each case tries them all.
K_PASSES = (reordered_tokens, reordered_bias, shared_scores)
