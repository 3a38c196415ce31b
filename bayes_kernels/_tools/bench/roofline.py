"""The CPU's FMA peak and memory bandwidth, and how near a kernel comes to them."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from bayes_kernels._ops.assignment.cpu import LIBRARY
from bayes_kernels._runtime import build, native
from bayes_kernels._tools.bench import measure
from bayes_kernels._tools.bench.case import Workload

FMA, MEMORY = "FMA peak", "memory bandwidth"
UNITS = {FMA: "GFLOP/s", MEMORY: "GB/s"}
_FMA_ROUNDS = 1 << 15  # about a millisecond
_COPIED_BYTES = 1 << 27  # with its copy, more than most caches hold


class Probe(NamedTuple):
    """Work that runs at one of the limits, and how many operations or bytes one call is."""

    run: measure.Work
    amount: float


def _fma_probe() -> Probe:
    module = build.load(LIBRARY)
    isa, threads = native.isa(module), native.threads()
    run = functools.partial(module.multiply_add, _FMA_ROUNDS, isa, threads)
    return Probe(run, run())


def _memory_probe() -> Probe:
    source, target = torch.ones(2, _COPIED_BYTES // 4, dtype=torch.float32)
    return Probe(lambda: target.copy_(source), 2 * _COPIED_BYTES)


_PROBES: dict[str, Callable[[], Probe]] = {FMA: _fma_probe, MEMORY: _memory_probe}


def rates(device: str) -> dict[str, float]:
    """Operations and bytes a second on torch's threads. Empty on a GPU, or with no compiler."""
    if device != "cpu" or build.why_missing(LIBRARY):
        return {}
    return _best_rates(native.isa(build.load(LIBRARY)), native.threads())


@functools.cache
def _best_rates(isa: str, threads: int) -> dict[str, float]:
    probes = {name: make() for name, make in _PROBES.items()}
    times = measure.interleaved({name: probe.run for name, probe in probes.items()}, "cpu", 0)
    return {name: probe.amount / min(times[name]) for name, probe in probes.items()}


class Limit(NamedTuple):
    """What binds a workload. The machine's speed drifts, so its probe is timed beside it."""

    name: str
    needed: float
    probe: Probe

    def report(self, ours: Sequence[float], probed: Sequence[float]) -> dict[str, object]:
        """From each round's seconds for the workload, and for the probe."""
        speeds = [self.probe.amount / seconds for seconds in probed]
        shares = (self.needed / (speed * taken) for speed, taken in zip(speeds, ours, strict=True))
        return {
            "limit": self.name,
            "per_second": statistics.median(speeds),
            "share": statistics.median(shares),
        }


def limit_of(workload: Workload, device: str) -> Limit | None:
    """The limit that allows the workload the longer time, if it counts its work."""
    counts = {FMA: workload.flops, MEMORY: workload.bytes}
    needs = {name: count for name, count in counts.items() if count}
    if not needs or not (best := rates(device)):
        return None
    name = max(needs, key=lambda name: needs[name] / best[name])
    return Limit(name, needs[name], _PROBES[name]())


def describe(name: str, per_second: float) -> str:
    return f"{name} {per_second / 1e9:.1f} {UNITS[name]}"
