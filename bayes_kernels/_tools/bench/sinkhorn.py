"""`gumbel_sinkhorn` and `sinkhorn` against three ways to write them in PyTorch."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_kernels import gumbel_sinkhorn, sinkhorn
from bayes_kernels._tools.bench.case import Case, Settings, Workload, backend_of, parity_error

# Scores, and whether to add noise, to the normalised matrices.
Sampler = Callable[[Tensor, bool], Tensor]

N_ITERS = 20
SHAPES = ((40, 64), (40, 128), (5, 512))
TINY = (65536, 4)


def logsumexp(logs: Tensor) -> Tensor:
    for _ in range(N_ITERS):
        logs = logs - logs.logsumexp(-1, keepdim=True)
        logs = logs - logs.logsumexp(-2, keepdim=True)
    return logs.exp()


def log_softmax(logs: Tensor) -> Tensor:
    for _ in range(N_ITERS):
        logs = logs.log_softmax(-1).log_softmax(-2)
    return logs.exp()


def scaling_vectors(logs: Tensor) -> Tensor:
    """Exponentiates once, and so underflows at small temperatures."""
    matrix = (logs - logs.detach().amax(-1, keepdim=True)).exp()
    v = torch.ones_like(matrix[:, :1])
    for _ in range(N_ITERS):
        u = (v @ matrix.mT).reciprocal()
        v = (u @ matrix).reciprocal()
    return u.mT * matrix * v


def sampler(normalise: Callable[[Tensor], Tensor]) -> Sampler:
    def sample(scores: Tensor, noisy: bool) -> Tensor:
        if noisy:
            scores = scores - torch.rand_like(scores).clamp_(min=1e-20).log_().neg_().log_()
        return normalise(scores)

    return sample


BASELINES = {
    "log domain, logsumexp": sampler(logsumexp),
    "log domain, log_softmax": sampler(log_softmax),
    "scaling vectors": sampler(scaling_vectors),
}


class Job(NamedTuple):
    matrices: int
    n: int
    noisy: bool
    backward: bool


def cases(settings: Settings, baselines: Mapping[str, Sampler] = BASELINES) -> Iterator[Case]:
    shapes = settings.shapes(*SHAPES)
    jobs = [Job(*shape, True, backward) for backward in (False, True) for shape in shapes]
    last = settings.shapes(*SHAPES, TINY)[-1]  # TINY's count would fill the memory at another n
    for job in (*jobs, Job(*last, False, False)):
        yield case(settings, job, baselines)


def case(settings: Settings, job: Job, baselines: Mapping[str, Sampler]) -> Case:
    op = "gumbel_sinkhorn" if job.noisy else "sinkhorn"
    title = f"{op} forward{' and backward' * job.backward}"
    return Case(
        f"{title}, {job.matrices} x n={job.n}",
        functools.partial(_prepare, settings, job, baselines),
        title=title,
        sizes={"batch": job.matrices, "n": job.n},
    )


def _ours(scores: Tensor, noisy: bool, backend: str | None = None) -> Tensor:
    if noisy:
        return gumbel_sinkhorn(scores, n_iters=N_ITERS, backend=backend).squeeze(0)
    return sinkhorn(scores, n_iters=N_ITERS, backend=backend)


def _prepare(s: Settings, job: Job, baselines: Mapping[str, Sampler]) -> Workload:
    scores = torch.randn(job.matrices, job.n, job.n, device=s.device, dtype=s.dtype)
    upstream = torch.randn_like(scores)
    scores.requires_grad_(job.backward)

    @torch.set_grad_enabled(job.backward)
    def run(sample: Sampler, given: Tensor = scores) -> list[Tensor]:
        out = sample(given, job.noisy)
        if not job.backward:
            return [out]
        return [out, *torch.autograd.grad(out, given, upstream[: len(given)])]

    def check() -> float:
        some, results = scores.detach()[:64].requires_grad_(job.backward), []
        for backend in (None, "reference"):
            torch.manual_seed(0)
            results.append(run(functools.partial(_ours, backend=backend), some))
        return parity_error(results[0], results[1], s.dtype)

    works: dict[str, Callable[[], object]] = {
        name: functools.partial(run, sample) for name, sample in baselines.items()
    }
    work = Workload(backend_of("sinkhorn", scores), lambda: run(_ours), works, check)
    # An iteration is two matrix-vector products, and going back through one is two more and two
    # outer products. The noise, the exponentials and the repeated iterations do not count.
    work.flops = scores.numel() * N_ITERS * (12 if job.backward else 4)
    work.bytes = scores.nbytes * (5 if job.backward else 2)
    return work
