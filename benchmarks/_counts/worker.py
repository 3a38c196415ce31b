"""A process that serves one version of the package, with Triton compiling or interpreting.

Triton chooses between those when it is imported, so the two need a process each.
"""

import concurrent.futures
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple


class Job(NamedTuple):
    work: str  # a function in works.py
    shape: tuple[int, ...]
    options: dict[str, Any]

    def prepared(self, device: str) -> Any:
        from benchmarks._counts import works

        return getattr(works, self.work)(self.shape, device, **self.options)


def start(checkout: Path, interpreted: bool) -> concurrent.futures.ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, _set_up, (checkout, interpreted))


def _set_up(checkout: Path, interpreted: bool) -> None:
    sys.path[:0] = [str(checkout), str(checkout / "python")]
    os.environ.update(TRITON_INTERPRET=str(int(interpreted)), BAYES_KERNELS_BACKEND="triton")


def compiled(job: Job, arch: int) -> list[Any]:
    """Its launches. There are none if a kernel does not fit the card."""
    from triton.runtime.errors import OutOfResources

    from benchmarks._counts import calls

    try:
        return calls.launches(job.prepared("meta"), arch)
    except OutOfResources:
        return []


def interpreted(job: Job, arch: int, programs: int) -> list[Any]:
    """The lines that some programs of each Triton launch run."""
    from benchmarks._counts import driver, trips

    work = job.prepared("cpu")
    with driver.passing_for(arch), trips.traced(programs) as found:
        work()
    return found
