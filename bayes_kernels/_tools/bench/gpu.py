"""The GPU's own cases, at the shapes of real models. The layer's suite has two more."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bayes_kernels import gumbel_sinkhorn, linear_assignment, permuted_attention
from bayes_kernels._private import attention_moments
from bayes_kernels._tools.bench import assignment, attention, graphs, sinkhorn
from bayes_kernels._tools.bench.case import Case, Settings, Workload, backend_of, parity_error
from bayes_kernels._tools.bench.measure import Work, seconds_per_call

# B, H, n and d; then matrices and n.
SHORT, LONG = (32, 12, 512, 64), (4, 16, 4096, 64)
SINKHORN, ASSIGNMENT = (40, 64), (208, 300)
_PLAIN_KERNELS = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")


def has_cases(settings: Settings) -> bool:
    """The shapes and dtypes are fixed, so there are none when another shape is asked for."""
    return settings.device.startswith("cuda") and settings.batch is None and settings.n is None


def cases(settings: Settings) -> Iterator[Case]:
    if has_cases(settings):
        yield from fixed_cases(settings.device)


def fixed_cases(device: str) -> Iterator[Case]:
    for shape, local in ((LONG, True), (SHORT, True), (LONG, False)):
        for backward in (True, False):
            name = "mean, forward and backward" if backward else "forward with pooled variance"
            name = f"attention {name}, bfloat16, " + "B={} H={} n={} d={}".format(*shape)
            prepare = functools.partial(_attention, device, shape, backward, local)
            yield (case := Case(f"{name}, {'local' if local else 'uniform'} orders", prepare))
            if shape == SHORT:  # launching is much of its time
                yield graphs.in_graphs(case, device)
    name = "hard gumbel_sinkhorn forward and backward, float32, {} x n={}".format(*SINKHORN)
    yield (case := Case(name, functools.partial(_sinkhorn, device)))
    yield graphs.in_graphs(case, device)
    name = "linear_assignment, float32, {} x n={}".format(*ASSIGNMENT)
    yield Case(name, functools.partial(_assignment, device))


def _attention(device: str, shape: tuple[int, ...], backward: bool, local: bool) -> Workload:
    batch, heads, n, head_size = shape
    s = Settings(device, torch.bfloat16, heads=heads, head_size=head_size)
    work = attention.against_one_call(
        s, attention.TRAIN if backward else attention.FORWARD, batch, n, local
    )
    *qkv, positions, bias = attention.inputs(s, batch, n, local)
    leaves, upstream = [x.requires_grad_(backward) for x in (*qkv, bias)], torch.randn_like(qkv[0])

    def step(attend: Callable[..., Any], *arguments: Any) -> Work:
        if not backward:
            return torch.no_grad()(lambda: attend(*qkv, *arguments))
        return lambda: torch.autograd.grad(
            attend(*qkv, *arguments)[0], leaves, upstream, allow_unused=True
        )

    def flex() -> Work:
        passes = graphs.compiled(_flex_passes)
        wanted = permuted_attention(*qkv, positions, bias)  # type: ignore[call-overload]
        parity_error(passes(*qkv, positions, bias, not backward)[:1], [wanted], s.dtype)
        return step(passes, positions, bias, not backward)

    if not backward:
        unused: Any = dict.fromkeys(("relaxed", "ranks", "query_mask"))
        work.ours = step(
            functools.partial(attention_moments, **unused), positions, bias, None, 0, False
        )
    for name in _PLAIN_KERNELS:
        graphs.offer(work, name, functools.partial(step, _plain_call, getattr(SDPBackend, name)))
    plain = {
        name: work.baselines.pop(name)
        for name in ("one plain call", *_PLAIN_KERNELS)
        if name in work.baselines
    }
    best = min(
        plain, key=lambda name: min(seconds_per_call(plain[name], device, 3) for _ in range(3))
    )
    work.baselines["one plain call"], work.notes["fastest plain call"] = plain[best], best
    graphs.offer(work, f"{s.passes} FlexAttention passes", flex)
    return work


def _plain_call(q: Tensor, k: Tensor, v: Tensor, kernel: SDPBackend) -> list[Tensor]:
    with sdpa_kernel(kernel):
        return [scaled_dot_product_attention(q, k, v)]


def _flex_passes(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, bias: Tensor, variance: bool
) -> list[Tensor]:
    """Reorders the tokens, so that a score's bias needs only its offset, and one small load."""
    from torch.nn.attention.flex_attention import flex_attention

    radius = bias.shape[1] // 2

    def add_bias(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        near = (j - i).clamp(-radius, radius)
        return torch.where(near == j - i, score + bias[h, near + radius], score)

    passes = []
    for slots, order in zip(positions, positions.argsort(), strict=True):
        query, key, value = (x.index_select(2, order) for x in (q, k, v))
        out = flex_attention(query, key, value, add_bias)
        assert isinstance(out, Tensor)
        passes.append(out.index_select(2, slots).float())
    mean = functools.reduce(torch.add, passes) / len(passes)
    if not variance:
        return [mean.to(q.dtype)]
    squares = functools.reduce(torch.add, [(one - mean).square() for one in passes])
    return [mean.to(q.dtype), squares / len(passes)]


def _sinkhorn(device: str) -> Workload:
    count, n = SINKHORN
    scores = torch.randn(count, n, n, device=device, requires_grad=True)
    upstream = torch.randn_like(scores)

    def step(sample: sinkhorn.Sampler) -> Callable[[], list[Tensor]]:
        return lambda: [out := sample(scores, True), *torch.autograd.grad(out, scores, upstream)]

    def hard(backend: str | None) -> sinkhorn.Sampler:
        return lambda x, _: gumbel_sinkhorn(x, hard=True, backend=backend).squeeze(0)

    def check() -> float:
        found = []
        for backend in (None, "reference"):
            torch.manual_seed(0)
            found.append(step(hard(backend))())
        return parity_error(found[0], found[1], scores.dtype)

    baselines: dict[str, Work] = {name: step(x) for name, x in sinkhorn.BASELINES.items()}
    notes: dict[str, object] = {"baselines": "soft samples, with no matching"}
    work = Workload(backend_of("sinkhorn", scores), step(hard(None)), baselines, check, notes)
    loop = sinkhorn.BASELINES["log domain, log_softmax"]
    graphs.offer(work, "compiled log_softmax", lambda: step(graphs.compiled(loop)))
    return work


def _assignment(device: str) -> Workload:
    count, n = ASSIGNMENT
    (case,) = assignment.cases(Settings(device, batch=count, n=n))
    torch.manual_seed(0)
    costs = torch.randn(count, n, n, device=device)
    torch.manual_seed(0)
    work = case.prepare()
    work.baselines["CPU kernel, with copies"] = lambda: linear_assignment(costs.cpu()).to(device)
    return work
