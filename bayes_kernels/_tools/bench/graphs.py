"""Baselines that may not run on every machine: compiled ones, and replays of CUDA graphs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from bayes_kernels._tools.bench.case import Case, Workload
from bayes_kernels._tools.bench.measure import Work

COMPILER = "inductor"


def compiled(function: Callable[..., object]) -> Any:
    return torch.compile(function, fullgraph=True, dynamic=False, backend=COMPILER)


def offer(work: Workload, name: str, make: Callable[[], Work]) -> None:
    """Adds a baseline if it runs. If not, the report says why, and the others are still timed."""
    try:
        baseline = make()
        baseline()
    except Exception as error:
        work.notes[name] = f"not timed, after {type(error).__name__}: {str(error)[:300]}"
    else:
        work.baselines[name] = baseline


def in_graphs(case: Case, device: str) -> Case:
    return Case(f"{case.name}, all in CUDA graphs", functools.partial(_in_graphs, case, device))


def _in_graphs(case: Case, device: str) -> Workload:
    eager = case.prepare()
    work = dataclasses.replace(eager, ours=graphed(eager.ours, device), baselines={})
    for name, baseline in eager.baselines.items():
        offer(work, name, functools.partial(graphed, baseline, device))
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
