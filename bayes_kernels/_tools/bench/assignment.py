"""`linear_assignment` against SciPy in a loop, both on one thread, with Gaussian costs."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from bayes_kernels import linear_assignment
from bayes_kernels._tools.bench import matching
from bayes_kernels._tools.bench.case import Case, Settings, Workload, backend_of, parity_error
from bayes_kernels._tools.bench.sinkhorn import SHAPES, TINY

# (M, n, n) costs to each matrix's columns.
Solver = Callable[[np.ndarray], object]


def scipy_loop(costs: np.ndarray) -> list[np.ndarray]:
    from scipy.optimize import linear_sum_assignment

    return [linear_sum_assignment(cost)[1] for cost in costs]


def cases(settings: Settings, peers: Mapping[str, Solver] | None = None) -> Iterator[Case]:
    for count, n in settings.shapes(*SHAPES, TINY):
        yield case(settings, count, n, peers)
    if peers is None and settings.batch is None and settings.n is None:  # their sizes are fixed
        yield from matching.cases(settings.device)


def case(s: Settings, count: int, n: int, peers: Mapping[str, Solver] | None = None) -> Case:
    title = "linear_assignment, one thread"
    prepare = functools.partial(_prepare, s.device, count, n, peers or {})
    sizes = {"batch": count, "n": n}
    return Case(f"{title}, {count} x n={n}", prepare, threads=1, title=title, sizes=sizes)


def _prepare(device: str, count: int, n: int, peers: Mapping[str, Solver]) -> Workload:
    costs = torch.randn(count, n, n, device=device)
    backend = backend_of("linear_assignment", costs)
    work = Workload(backend, lambda: linear_assignment(costs), {}, lambda: _check(costs[:64]))
    work.bytes = costs.nbytes  # the only work that does not depend on the costs: reading them
    solvers = dict(peers)
    if _has_scipy():
        solvers = {"SciPy in a loop": scipy_loop} | solvers
    else:
        work.notes["SciPy"] = "not installed, so not timed"
    for name, solve in solvers.items():
        work.baselines[name] = functools.partial(solve, costs.cpu().numpy())
    return work


def _has_scipy() -> bool:
    return importlib.util.find_spec("scipy") is not None


def _check(costs: Tensor) -> float:
    """Compares the total costs, with SciPy's if it is there: the reference is slow."""
    if _has_scipy():
        best = torch.from_numpy(np.stack(scipy_loop(costs.cpu().numpy()))).to(costs.device)
    else:
        best = linear_assignment(costs, backend="reference")
    ours, wanted = (
        costs.double().gather(2, columns.unsqueeze(2)).sum((1, 2))
        for columns in (linear_assignment(costs), best)
    )
    return parity_error([ours], [wanted], costs.dtype)
