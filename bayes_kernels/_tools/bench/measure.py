"""Time and peak memory."""

import contextlib
import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

Work = Callable[[], object]
_SAMPLE_SECONDS = 0.02
_FEWEST_ROUNDS = 5
_SLOW_SECONDS = 2.0  # where every call on the CPU takes longer, one round is enough
_WARM_SECONDS = 1.0  # a call on the CPU that takes longer gains little from a warm-up
_WARM_UP_CALLS = 5  # on a GPU: compilation, the caching allocator and the clocks


@contextlib.contextmanager
def thread_count(threads: int | None) -> Iterator[None]:
    """Setting any count, even the present one, slows PyTorch's attention for good: do it last."""
    before = torch.get_num_threads()
    if threads is None or threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def synchronize(device: str) -> None:
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)


def seconds_per_call(work: Work, device: str, calls: int = 1) -> float:
    """By the wall clock, or between two CUDA events. Either includes the time to launch."""
    if not device.startswith("cuda"):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls
    first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream(device)
    synchronize(device)
    first.record(stream)
    for _ in range(calls):
        work()
    last.record(stream)
    last.synchronize()
    return first.elapsed_time(last) / 1e3 / calls


def fastest(ways: Mapping[str, Work], device: str) -> str:
    """The name of the best way to do a baseline's work."""

    def seconds(name: str) -> float:
        first = seconds_per_call(ways[name], device)
        if device == "cpu" and first > _WARM_SECONDS:
            return first
        return min(first, seconds_per_call(ways[name], device))

    return min(ways, key=seconds)


def spread(samples: Sequence[float]) -> float | None:
    """The interquartile range, which a stray round does not widen. None for a single round."""
    if len(samples) < 2:
        return None
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return high - low


def interleaved(
    works: Mapping[str, Work],
    device: str,
    seconds: float,
    probe: str | None = None,
    fewest_rounds: int = 0,
) -> dict[str, list[float]]:
    """Seconds a call, for each round. All take turns, so that they share the machine's noise.

    `probe` names a work that is always quick, and so has no say in whether the case is slow.
    """
    warm_up = _WARM_UP_CALLS if device.startswith("cuda") else 1
    first = {name: seconds_per_call(work, device, warm_up) for name, work in works.items()}
    slow = min(first[name] for name in works if name != probe) > _SLOW_SECONDS
    if slow and warm_up == 1 and fewest_rounds <= 1:
        return {name: [taken] for name, taken in first.items()}
    once = {name: seconds_per_call(work, device) for name, work in works.items()}
    calls = {name: max(1, round(_SAMPLE_SECONDS / once[name])) for name in works}
    times: dict[str, list[float]] = {name: [] for name in works}
    names, rounds, end = list(works), 0, time.perf_counter() + seconds
    while rounds < max(fewest_rounds, _FEWEST_ROUNDS) or time.perf_counter() < end:
        for name in names:
            times[name].append(seconds_per_call(works[name], device, calls[name]))
        names.append(names.pop(0))
        rounds += 1
    return times


def peak_bytes(work: Work, device: str) -> int | None:
    """The most memory that one call adds, its results included. None where it cannot be read.

    On the CPU this is resident memory, so that the kernels' own scratch counts too.
    """
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (AttributeError, OSError, TypeError):
        return None
    before = _status_bytes("VmRSS")
    results = work()
    peak = _status_bytes("VmHWM")
    del results
    return max(0, peak - before)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
