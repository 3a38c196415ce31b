"""The GPU's own cases: its target shapes, against FlexAttention, torch.compile and CUDA graphs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from bayes_kernels import gumbel_sinkhorn, linear_assignment, permuted_attention
from bayes_kernels._tools.bench import assignment, attention, sinkhorn
from bayes_kernels._tools.bench.case import Case, Settings, Workload, parity_error
from bayes_kernels._tools.bench.measure import Work

# B, H, n and d; then matrices and n.
SHORT, LONG = (32, 4, 128, 32), (4, 16, 4096, 64)
SINKHORN, ASSIGNMENT = (40, 64), (208, 300)
COMPILER = "inductor"


def cases(settings: Settings) -> Iterator[Case]:
    """The shapes and dtypes are fixed, so there are none when another shape is asked for."""
    if settings.device.startswith("cuda") and settings.batch is None and settings.n is None:
        yield from target_cases(settings.device)


def target_cases(device: str) -> Iterator[Case]:
    short, *long = (
        Case(
            "attention forward with variance, bfloat16, B={} H={} n={} d={}".format(*shape)
            + f", {'local' if local else 'uniform'} orders",
            functools.partial(_attention, device, shape, local),
        )
        for shape, local in ((SHORT, False), (LONG, True), (LONG, False))
    )
    sampling = Case(
        "gumbel_sinkhorn forward and backward, float32, {} x n={}".format(*SINKHORN),
        functools.partial(_sinkhorn, device),
    )
    matching = Case(
        "linear_assignment, float32, {} x n={}".format(*ASSIGNMENT),
        functools.partial(_assignment, device),
    )
    yield from (short, *long, sampling, matching)
    for case in (short, sampling):  # these are so small that launching is most of their time
        yield Case(f"{case.name}, all in CUDA graphs", functools.partial(_in_graphs, case, device))


def _attention(device: str, shape: tuple[int, int, int, int], local: bool) -> Workload:
    batch, heads, n, head_size = shape
    s = Settings(device, torch.bfloat16, heads=heads, head_size=head_size)
    torch.manual_seed(0)
    tensors = attention.inputs(s, batch, n, local)
    torch.manual_seed(0)  # so that the workload draws the same inputs
    work = attention.case(s, attention.FORWARD, batch, n, local).prepare()

    def compiled(way: Callable[..., list[Tensor]]) -> Work:
        run = functools.partial(_compile(way), *tensors)
        parity_error(run(), cast(list[Tensor], work.ours()), s.dtype)
        return run

    _offer(work, f"{s.passes} FlexAttention passes", lambda: compiled(_flex_passes))
    if shape == SHORT:  # the reference's memory is quadratic
        _offer(work, "compiled reference op", lambda: compiled(_reference_attention))
    else:
        work.baselines.pop("reference op", None)
    return work


def _flex_passes(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, bias: Tensor) -> list[Tensor]:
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
    squares = functools.reduce(torch.add, [(one - mean).square() for one in passes])
    return [mean.to(q.dtype), squares / len(passes)]


def _reference_attention(*tensors: Tensor) -> list[Tensor]:
    q, k, v, positions, bias = tensors
    return list(
        permuted_attention(q, k, v, positions, bias, reduce="mean_var", backend="reference")
    )


def _sinkhorn(device: str) -> Workload:
    count, n = SINKHORN
    scores = torch.randn(count, n, n, device=device, requires_grad=True)
    upstream = torch.randn_like(scores)

    def step(sample: sinkhorn.Sampler) -> Work:
        return lambda: torch.autograd.grad(sample(scores, True), scores, upstream)

    s = Settings(device, batch=count, n=n)
    baselines = {"reference op": _reference_sampler, **sinkhorn.BASELINES}
    (case,) = (case for case in sinkhorn.cases(s, baselines) if "backward" in case.name)
    work = case.prepare()
    _offer(work, "compiled reference op", lambda: step(_compile(_reference_sampler)))
    return work


def _reference_sampler(scores: Tensor, noisy: bool) -> Tensor:
    return gumbel_sinkhorn(scores, n_iters=sinkhorn.N_ITERS, backend="reference").squeeze(0)


def _assignment(device: str) -> Workload:
    count, n = ASSIGNMENT
    (case,) = assignment.cases(Settings(device, batch=count, n=n))
    torch.manual_seed(0)
    costs = torch.randn(count, n, n, device=device)
    torch.manual_seed(0)
    work = case.prepare()
    work.baselines["CPU kernel, with copies"] = lambda: linear_assignment(costs.cpu()).to(device)
    return work


def _compile(function: Callable[..., object]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, backend=COMPILER)


def _offer(work: Workload, name: str, make: Callable[[], Work]) -> None:
    """Adds a baseline if it runs. If not, the report says why, and the others are still timed."""
    try:
        baseline = make()
        baseline()
    except Exception as error:
        work.notes[name] = f"not timed, after {type(error).__name__}: {str(error)[:300]}"
    else:
        work.baselines[name] = baseline


def _in_graphs(case: Case, device: str) -> Workload:
    eager = case.prepare()
    work = dataclasses.replace(eager, ours=graphed(eager.ours, device), baselines={})
    for name, baseline in eager.baselines.items():
        _offer(work, name, functools.partial(graphed, baseline, device))
    return work


def graphed(work: Work, device: str) -> Work:
    """Replays the work as one CUDA graph. Each call returns the same tensors, filled in afresh."""
    with torch.cuda.device(device):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # compiling and tuning cannot be captured
                work()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            results = work()

    def replay(inputs_kept_alive: Work = work) -> object:
        graph.replay()
        return results

    return replay
