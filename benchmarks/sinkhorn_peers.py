"""The Sinkhorn and assignment cases of `bench`, against other libraries and `torch.compile`.

    python -m benchmarks.sinkhorn_peers [TEXT ...]

runs the cases whose names hold any TEXT, with the contenders taking turns. It needs the `peers`
extra. The first run spends minutes compiling.
"""

import argparse
import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bayes_kernels._tools import info
from bayes_kernels._tools.bench import assignment, command, sinkhorn, tables
from bayes_kernels._tools.bench.case import Case, Settings
from bayes_kernels._tools.bench.sinkhorn import N_ITERS, Sampler, sampler


def pygmtools_sinkhorn(scores: Tensor) -> Tensor:
    import pygmtools

    # It counts rows and columns as an iteration each.
    return pygmtools.sinkhorn(
        scores, max_iter=2 * N_ITERS, batched_operation=True, backend="pytorch"
    )


def pot_sinkhorn(scores: Tensor, method: str) -> Tensor:
    import ot

    ones = torch.ones_like(scores[..., 0])
    options = {"max_iter": N_ITERS, "tol": 0, "grad": "autodiff"}
    if method == "log":
        return ot.batch.bregman_log_projection_batch(scores, ones, ones, **options)["T"]
    return ot.batch.bregman_projection_batch(scores.exp(), ones, ones, **options)["T"]


def compiled(sample: Sampler) -> Sampler:
    """Compiled for each shape, however many there are."""
    function = torch.compile(sample, fullgraph=True, dynamic=False)

    def call(scores: Tensor, noisy: bool) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=64):
            return function(scores, noisy)

    return call


def lapx_batch(costs: np.ndarray, solver: str) -> np.ndarray:
    import lap

    return getattr(lap, solver)(costs, return_cost=False, n_threads=1)[1]


# What is compiled is the reference's loop, without its masks and its slower random stream.
SINKHORN_PEERS = {
    "pygmtools": sampler(pygmtools_sinkhorn),
    "POT, log domain": sampler(functools.partial(pot_sinkhorn, method="log")),
    "POT, scaling vectors": sampler(functools.partial(pot_sinkhorn, method="scaling")),
    "torch.compile, log_softmax": compiled(sampler(sinkhorn.log_softmax)),
}
ASSIGNMENT_PEERS = {
    f"lapx, {solver}": functools.partial(lapx_batch, solver=solver)
    for solver in ("lapjvr_batch", "lapjvh_batch")
}


def cases(settings: Settings) -> Iterator[Case]:
    yield from sinkhorn.cases(settings, SINKHORN_PEERS)
    yield from assignment.cases(settings, ASSIGNMENT_PEERS)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Sinkhorn and assignment against peers.")
    parser.add_argument("text", nargs="*", default=[""], help="part of a case's name")
    texts = parser.parse_args().text
    chosen = [case for case in cases(Settings()) if any(text in case.name for text in texts)]
    if not chosen:
        parser.error(f"no case's name holds any of {texts}; try 'n=64' or 'linear_assignment'")
    for case in chosen:
        result = command.run_case(case, "cpu", seconds=1.5)
        print(case.name, tables.block(result, info.machine("cpu")), sep="\n", flush=True)


if __name__ == "__main__":
    main()
