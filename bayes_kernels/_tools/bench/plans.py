"""`sinkhorn` on rectangles, as feature matching and clustering use it, against PyTorch loops."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bayes_kernels import sinkhorn
from bayes_kernels._tools.bench.case import Case, Settings, Workload, backend_of, parity_error

MATCHING, MATCHING_ITERS = (8, 513, 641), 50
CLUSTERING, CLUSTERING_ITERS, CLUSTERING_TAU = (4096, 256), 3, 0.05


def cases(s: Settings) -> Iterator[Case]:
    if s.batch is not None or s.n is not None:  # their shapes are fixed
        return
    title = "log plans with given sums, forward and backward, {} x {} x {}".format(*MATCHING)
    yield Case(title, functools.partial(_matching, s, 1.0))
    yield Case(f"{title}, scores times 20", functools.partial(_matching, s, 20.0))
    title = "balanced clustering, {} x {}".format(*CLUSTERING)
    yield Case(title, functools.partial(_clustering, s, False))
    yield Case(f"{title}, transposed", functools.partial(_clustering, s, True))


def logsumexp(scores: Tensor, a: Tensor, b: Tensor) -> Tensor:
    log_a, log_b = a.log().unsqueeze(1), b.log()
    g = torch.zeros_like(log_b)
    for _ in range(MATCHING_ITERS):
        f = log_a - (scores + g).logsumexp(-1, keepdim=True)
        g = log_b - (scores + f).logsumexp(-2, keepdim=True)
    return scores + f + g


def log_of_scaling_vectors(scores: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """It underflows on large scores."""
    matrix, v = scores.exp(), torch.ones_like(scores[:, :1])
    for _ in range(MATCHING_ITERS):
        u = a / (v @ matrix.mT)
        v = b / (u @ matrix)
    return scores + u.log().mT + v.log()


def scaling_vectors(scores: Tensor) -> Tensor:
    matrix = (scores * (1 / CLUSTERING_TAU)).exp_()
    v = matrix.new_ones(matrix.shape[1])
    for _ in range(CLUSTERING_ITERS):
        u = (matrix @ v).reciprocal_()
        v = (u @ matrix).reciprocal_()
    return matrix.mul_(u.unsqueeze(1)).mul_(v)


def _matching(s: Settings, deviation: float) -> Workload:
    """The last row and column take what is unmatched."""
    _, r, c = MATCHING
    scores = deviation * torch.randn(MATCHING, device=s.device, dtype=s.dtype)
    upstream = torch.randn_like(scores)
    a, b = scores.new_ones(r), scores.new_ones(c)
    a[-1], b[-1] = c - 1, r - 1

    def ours(x: Tensor, a: Tensor, b: Tensor, backend: str | None = None) -> Tensor:
        return sinkhorn(
            x, row_sums=a, col_sums=b, log=True, n_iters=MATCHING_ITERS, backend=backend
        )

    def run(solve: Callable[..., Tensor], count: int = len(scores)) -> list[Tensor]:
        x = scores[:count].requires_grad_()
        out = solve(x, a, b)
        return [out, *torch.autograd.grad(out, x, upstream[:count])]

    def check() -> float:
        wanted = run(lambda *inputs: logsumexp(*(x.double() for x in inputs)), 1)
        return parity_error(run(ours, 1), wanted, s.dtype)

    loops = {"log domain, logsumexp": logsumexp}
    if deviation == 1:
        loops["scaling vectors"] = log_of_scaling_vectors
    baselines: dict[str, Callable[[], object]] = {
        name: functools.partial(run, loop) for name, loop in loops.items()
    }
    work = Workload(backend_of("sinkhorn", scores), lambda: run(ours), baselines, check)
    work.flops, work.bytes = scores.numel() * MATCHING_ITERS * 12, scores.nbytes * 5
    return work


def _clustering(s: Settings, transposed: bool) -> Workload:
    """Cosines of samples and prototypes. Transposed, it is the samples' sums that are exact."""
    samples, prototypes = (
        torch.nn.functional.normalize(torch.randn(n, 128, device=s.device)) for n in CLUSTERING
    )
    scores = (samples @ prototypes.T).to(s.dtype)
    scores = scores.T if transposed else scores

    def ours() -> Tensor:
        return sinkhorn(scores, tau=CLUSTERING_TAU, n_iters=CLUSTERING_ITERS)

    def check() -> float:
        return parity_error([ours()], [scaling_vectors(scores.double())], s.dtype)

    baselines: dict[str, Callable[[], object]] = {
        "scaling vectors": lambda: scaling_vectors(scores)
    }
    work = Workload(backend_of("sinkhorn", scores), ours, baselines, check)
    work.flops, work.bytes = scores.numel() * CLUSTERING_ITERS * 4, scores.nbytes * 2
    return work
